"""Each adapter's weights, read from a file, reproduce what the library computes. No tensor name is consulted."""

import sys
from itertools import groupby

import pytest
import torch
from torch.nn import functional

import terrain
from adapters.recording import Recording, plain_copy, recorded, run
from adapters.small_models import SMALL_MODELS
from adapters.support import layout_of, values
from terrain.algebra.backend import Backend

ACTIVATIONS = (
    functional.relu,
    functional.gelu,
    functional.silu,
    lambda x: functional.gelu(x, approximate="tanh"),
    lambda x: x * torch.sigmoid(1.702 * x),
)
# The stacks with attention, in the order in which they first run. Any other model has a decoder alone.
STACKS = {
    "encoder": ["bert", "roberta", "distilbert"],
    "encoder decoder": ["t5", "t5-gated", "bart", "whisper", "vae", "vae-flux1", "vae-flux2"],
    "encoder decoder vision": ["t5gemma2"],
    "vision": ["clip-vision", "dinov2", "dinov2-swiglu", "vit"],
    "text": ["clip-text"],
    "vision text": ["clip"],
    "decoder vision": ["qwen3_5"],
    "down mid up": ["unet-sd15", "unet-sdxl"],
    "text image single": ["flux"],
    "image text": ["sd3"],
    "image text dual": ["sd3.5"],
}
WITH_ATTENTION = [name for name in SMALL_MODELS if not name.startswith("resnet")]
WITH_MLP = [name for name in WITH_ATTENTION if not name.startswith("vae")]


def close(a, b):
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-5)


def ends(tokens, count):
    """Where `count` tokens can lie: joint attention puts two streams end to end."""
    return [slice(0, count), slice(tokens - count, tokens)] if count <= tokens else []


class Weights:
    """A layout's numbers as torch tensors."""

    def __init__(self, folder):
        self.layout = layout_of(folder)
        self.arrays = {at[1:]: torch.from_numpy(array) for at, array in values(self.layout).items()}

    def get(self, site, role, kind=None):
        return self.arrays.get((site.stack, kind or site.kind, site.layer, role, site.expert))

    def bias(self, site, role):
        bias = self.get(site, f"{site.kind}.{role}.bias", "other")
        return torch.zeros(len(self.get(site, role))) if bias is None else bias

    def apply(self, site, role, x):
        return x @ self.get(site, role).T + self.bias(site, role)

    def by_head(self, site, role):
        """As metrics get it."""
        matrices = {at.role: terrain.Matrix(weight, at, Backend()) for at, weight in site.items()}
        return torch.from_numpy(terrain.Attention(site, matrices).by_head(role).copy()).float()

    def source(self, site, role, operand, products, scales=(1,)):
        """The input that this role turns into the library's operand, and its tokens' place there."""
        matrix = self.by_head(site, role)
        bias = self.bias(site, role).reshape(-1, 1, matrix.shape[1])
        for x in (p.x for p in products if p.x.shape[1] == matrix.shape[2]):
            made = x @ matrix.mT + bias.repeat_interleave(len(matrix) // len(bias), dim=0)
            for place in ends(operand.shape[1], len(x)):
                if any(close(made * scale, operand[:, place]) for scale in scales):
                    return x, place
        return None, None


def single_stream_mlp(weights, site, x):
    """What Flux's single blocks add to the attention's output, in the same product."""
    hidden = x @ weights.get(site, "up", "mlp").T + weights.get(site, "mlp.up.bias", "other")
    activated = functional.gelu(hidden, approximate="tanh")
    return activated @ weights.get(site, "down", "mlp").T + weights.get(site, "output.bias", "other")


def assert_in_order(sites):
    """Within each stack and kind, layers are numbered as they run."""
    for _, group in groupby(sorted(sites, key=lambda s: (s.stack, s.kind)), lambda s: (s.stack, s.kind)):
        layers = [site.layer for site in group]
        assert layers == sorted(layers)


@pytest.mark.parametrize("name", WITH_ATTENTION)
def test_attention_is_what_the_library_computes(name, hub_folder):
    weights, recording = Weights(hub_folder(name)), recorded(name)
    blocks = [site for site in weights.layout.sites if site.is_block]
    seen = []
    for call in recording.softmaxes:
        before, after = recording.products[: call.time][-8:], recording.products[call.time :][:2]
        found = []
        for site in blocks:
            x, place = weights.source(
                site, "q", call.q, before, (1, site.head_size**-0.5)
            )  # Whisper scales Q
            if x is None:
                continue
            memory, memory_place = weights.source(site, "k", call.k, before)
            assert memory is not None, site.address("k")
            assert weights.source(site, "v", call.v, [p for p in before if p.x is memory])[1] == memory_place
            assert (site.kind == "attention") == close(x, memory)
            mixed = call.out[:, place]
            if (gate := weights.get(site, "gate")) is not None:
                mixed = mixed * torch.sigmoid(x @ gate.reshape(site.heads, site.head_size, -1).mT)
            output = (mixed @ weights.by_head(site, "o")).sum(0) + weights.bias(site, "o")
            if site.stack == "single":
                output += single_stream_mlp(weights, site, x)
            assert any(close(output, p.y) for p in after), site.address("o")
            found.append((place.start, site))
        assert found, "the library attends where the adapter has no block"
        seen += [site for _, site in sorted(found, key=lambda pair: pair[0])]
    assert sorted(map(id, seen)) == sorted(map(id, blocks))
    assert_in_order(seen)
    expected = next((stacks for stacks, names in STACKS.items() if name in names), "decoder")
    assert list(dict.fromkeys(site.stack for site in seen)) == expected.split()


def mlp_time(weights, site, prefix, products):
    """When the library computes this MLP's output; None if it never does."""
    up, gate, down = (prefix + role for role in ("up", "gate", "down"))
    width, hidden = weights.get(site, down).shape
    for time, last in enumerate(products):
        if last.x.shape[1] != hidden or not close(weights.apply(site, down, last.x), last.y):
            continue
        for x in (p.x for p in products[:time][-2:] if p.x.shape[1] == width):
            raised = weights.apply(site, up, x)
            for act in ACTIVATIONS:
                made = act(weights.apply(site, gate, x)) * raised if gate in site.weights else act(raised)
                if close(made, last.x):
                    return time
    return None


@pytest.mark.parametrize("name", WITH_MLP)
def test_mlps_are_what_the_library_computes(name, hub_folder):
    weights, products = Weights(hub_folder(name)), recorded(name).products
    times = []
    for site in weights.layout.sites:
        if site.kind != "mlp" or site.stack == "single":  # those are proved with their attention
            continue
        if "router" in site.weights:
            fitting = (p for p in products if p.x.shape[1] == site.weights["router"].shape[1])
            assert any(close(weights.apply(site, "router", p.x), p.y) for p in fitting)
            continue
        time = mlp_time(weights, site, "shared_" if "shared_up" in site.weights else "", products)
        assert time is not None, site
        times.append((time, site))
    assert_in_order([site for _, site in sorted(times, key=lambda pair: pair[0])])
    attending = {(s.stack, s.layer) for s in weights.layout.sites if s.is_block} - {("dual", 0)}
    assert attending <= {(s.stack, s.layer) for s in weights.layout.sites if s.kind == "mlp"}


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_convolutions_and_tables_are_those_that_the_library_uses(name, hub_folder):
    weights, recording = Weights(hub_folder(name)), recorded(name)
    kernels = [
        (s, weights.get(s, role)) for s in weights.layout.sites if s.kind == "conv" for role in s.weights
    ]
    tables = [array for at, array in weights.arrays.items() if at[1] == "embedding"]
    projections = [a for at, a in weights.arrays.items() if at[3] in ("proj_in", "proj_out")]
    seen = []
    for kernel in recording.kernels:
        if not any(close(kernel.flatten(1), projection) for projection in projections):
            [site] = [site for site, array in kernels if close(array, kernel)]
            seen.append(site)
    assert len(seen) == len(kernels)
    assert_in_order([site for site in seen if site.layer is not None])
    assert all(any(close(table, used) for table in tables) for used in recording.tables)


def test_linear_attention_is_what_the_library_computes(hub_folder, monkeypatch):
    weights, model = Weights(hub_folder("qwen3_5")), plain_copy("qwen3_5")
    block = model.model.language_model.layers[0].linear_attn
    block.conv1d.weight.zero_()[..., -1] = 1  # passes each token through
    library = sys.modules[type(block).__module__]
    rule, seen = library.torch_chunk_gated_delta_rule, {}

    def spy(q, k, v, **options):
        seen.update(q=q[0], k=k[0], v=v[0], beta=options["beta"][0], decay=options["g"][0])
        return rule(q, k, v, **options)

    monkeypatch.setattr(library, "torch_chunk_gated_delta_rule", spy)
    block.norm.register_forward_hook(lambda _, inputs, output: seen.update(gate=inputs[1], mixed=output))
    block.register_forward_hook(lambda _, inputs, output: seen.update(output=output[0]))
    with Recording() as recording:
        run("qwen3_5", model)
    x = recording.products[0].x

    def made(role, kind="attention", x=x):
        return x @ weights.arrays["decoder", kind, 0, f"linear_{role}", None].T

    for role in "qkv":
        operand = seen[role][:, :: 1 if role == "v" else len(seen[role][0]) // 2]  # key heads may be repeated
        assert close(functional.silu(made(role)), operand.flatten(1))
    assert close(made("gate"), seen["gate"].reshape(len(x), -1))
    assert close(made("beta", "other").sigmoid(), seen["beta"])
    assert close(
        -block.A_log.exp() * functional.softplus(made("decay", "other") + block.dt_bias), seen["decay"]
    )
    assert close(made("o", x=seen["mixed"].reshape(len(x), -1)), seen["output"])


def test_the_last_text_stream_of_sd3_has_no_output(hub_folder):
    weights, recording = Weights(hub_folder("sd3")), recorded("sd3")
    [site] = [s for s in weights.layout.sites if (s.stack, s.kind, s.layer) == ("text", "attention", 2)]
    call = recording.softmaxes[-1]
    x = recording.products[call.time - 1].x
    assert list(site.weights) == ["q", "k", "v"]
    for role in site.weights:
        assert close(
            weights.apply(site, role, x), getattr(call, role)[:, -len(x) :].transpose(0, 1).flatten(1)
        )
