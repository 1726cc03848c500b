"""What is measured is the weight that the model computes with, with a row for each output."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import terrain
from checkpoints.plain import assert_measured, convnet, measured, mlp


def save(state, metadata=None):
    save_file({key: t.detach().clone().contiguous() for key, t in state.items()}, "m.safetensors", metadata)
    return "m.safetensors"


class Mask(nn.Module):
    def __init__(self, like):
        super().__init__()
        self.register_buffer("mask", torch.rand_like(like) > 0.8)

    def forward(self, weight):
        return weight * self.mask


def pruned(layer):
    prune.l1_unstructured(layer, "weight", 0.8)
    prune.l1_unstructured(layer, "bias", 0.5)


def masked(layer):
    parametrize.register_parametrization(layer, "weight", Mask(layer.weight))


WRAPPERS = {
    "prune": pruned,
    "mask": masked,
    "spectral norm": nn.utils.spectral_norm,
    "parametrised spectral norm": parametrizations.spectral_norm,
    "weight norm": nn.utils.weight_norm,
    "parametrised weight norm": parametrizations.weight_norm,
    "mask, then spectral norm": lambda layer: (masked(layer), parametrizations.spectral_norm(layer)),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_reparametrised_weight_is_what_torch_computes(wrapper):
    torch.manual_seed(0)
    model = nn.Sequential(nn.ConvTranspose2d(3, 4, 2), *convnet())
    layers = [layer for layer in model if hasattr(layer, "weight")]
    for layer in layers:
        WRAPPERS[wrapper](layer)
    for parameter in model.parameters():
        parameter.data *= 1 + torch.rand_like(parameter)
    for mode in (True, True, False):
        model.train(mode)(torch.randn(1, 3, 4, 4))
    expected = [layers[0].weight.transpose(0, 1), *(layer.weight for layer in layers[1:])]
    torch.save(model.state_dict(), "m.pt")
    for source in ("m.pt", model):
        assert_measured(source, expected + [layer.bias for layer in layers], rtol=1e-5)


def test_a_square_transposed_convolution_is_normalised_along_its_own_axis():
    torch.manual_seed(0)
    layer = parametrizations.spectral_norm(nn.ConvTranspose2d(6, 6, 2, bias=False)).eval()
    assert_measured(save(layer.state_dict()), [layer.weight], rtol=1e-5)


def test_an_unknown_parametrisation_is_not_measured_as_the_weight(command):
    model = mlp()
    parametrizations.orthogonal(model[0])
    assert_measured(save(model.state_dict()), [model[0].bias, *model[2:].parameters()])
    assert "0.parametrizations.weight.original" in terrain.inspect("m.safetensors").layout.unread
    assert "remove_parametrizations" in command("profile", save(model[0].state_dict())).complaint


@pytest.mark.parametrize("separator", [".", "/"])
def test_flax_kernels(separator):
    model, state = convnet(), {}
    for name, layer in zip(("Conv_0", "ConvTranspose_0", "Dense_0"), model[::2], strict=True):
        weight = layer.weight
        state[f"params.{name}.kernel"] = weight.permute(2, 3, 1, 0) if weight.ndim == 4 else weight.T
        state[f"params.{name}.bias"] = layer.bias
    query, out = torch.randn(8, 10), torch.randn(10, 8)
    state["params.attention.query.kernel"] = query.T.reshape(10, 2, 4)
    state["params.attention.out.kernel"] = out.T.reshape(2, 4, 10)
    path = save({key.replace(".", separator): t for key, t in state.items()})
    assert_measured(path, [*model.parameters(), query, out])


def test_mlx_kernels_and_their_dead_channel():
    state = convnet().state_dict()
    state["2.weight"][:, 7] = 0
    path = save({k: t.permute(0, 2, 3, 1) if t.ndim == 4 else t for k, t in state.items()}, {"format": "mlx"})
    assert_measured(path, state.values())
    assert not measured(path)["2.weight"][:, 7].any()


def test_per_head_tensors_are_matrices_and_a_masks_value_is_no_fault():
    torch.manual_seed(0)
    weights = {name: torch.randn(32, 32) / 6 for name in "QKVO"} | {"in": torch.randn(48, 32) / 6}
    state = {f"blocks.0.attn.W_{n}": weights[n].reshape(4, 8, 32).transpose(1, 2) for n in "QKV"}
    state |= {"blocks.0.attn.W_O": weights["O"].T.reshape(4, 8, 32), "blocks.0.mlp.W_in": weights["in"].T}
    state |= {
        "blocks.0.attn.mask": torch.ones(9, 9).tril().bool(),
        "blocks.0.attn.IGNORE": torch.tensor(-np.inf),
    }
    assert_measured(save(state), weights.values())
    assert not terrain.check("m.safetensors").findings


@pytest.mark.parametrize(
    ("name", "shape", "is_weight"),
    [
        ("attn.attn_mask", (4, 9, 9), False),
        ("attn.mask_value", (), False),
        ("attn.bias", (1, 1, 9, 9), False),
        ("head.tril", (9, 9), False),
        ("mask_token", (1, 1, 9), True),
        ("mask_head.weight", (9, 9), True),
    ],
)
def test_constants_are_not_weights(name, shape, is_weight):
    path = save({"x.weight": torch.randn(9, 9), name: torch.full(shape, -np.inf)})
    assert (name in measured(path)) == bool(terrain.check(path).findings) == is_weight


def up(*channels):
    return nn.ConvTranspose2d(*channels, 4, bias=False)


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [up(10, 8), nn.BatchNorm2d(8), up(8, 6), nn.BatchNorm2d(6), nn.ReLU(), up(6, 3)],
        lambda: [up(10, 8), nn.BatchNorm2d(8), up(8, 1)],
        lambda: [nn.Conv2d(3, 8, 4, bias=False), nn.BatchNorm2d(8), nn.ConvTranspose2d(8, 5, 4)],
        lambda: [nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, groups=8, bias=False), nn.Conv2d(8, 4, 3, bias=False)],
        lambda: [nn.Conv2d(4, 16, 3, bias=False), nn.PixelShuffle(2), nn.BatchNorm2d(4)],
        lambda: [up(10, 8), nn.ReLU(), up(8, 6), nn.Tanh(), up(6, 3)],
        lambda: [nn.Conv2d(3, 8, 3), nn.ConvTranspose2d(8, 6, 3, bias=False), nn.Conv2d(6, 2, 1)],
        lambda: [nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=2, bias=False)],
        lambda: [nn.Conv2d(3, 8, 3), nn.Conv2d(8, 32, 3, bias=False), nn.PixelShuffle(2), nn.Conv2d(8, 3, 3)],
    ],
)
def test_neighbours_show_which_convolutions_are_transposed(layers):
    model = nn.Sequential(*layers())
    found = measured(save(model.state_dict()))
    for number, layer in enumerate(model):
        if hasattr(layer, "transposed"):
            expected = layer.weight.detach().transpose(0, int(layer.transposed))
            np.testing.assert_array_equal(found[f"{number}.weight"], expected)


def test_the_rows_of_a_convolution_that_may_be_transposed_say_so():
    layers = {
        "a": nn.ConvTranspose2d(6, 6, 3),
        "b": up(6, 4),
        "c": nn.Conv2d(6, 4, 3),
        "d": nn.Conv2d(6, 6, 1),
    }
    model = nn.ModuleDict(layers)
    for source, doubtful in ((save(model.state_dict()), {"a.weight", "b.weight"}), (model, set())):
        rows = terrain.profile(source, metrics="spectrum").rows("spectrum", "effective_rank")
        assert {row.tensor for row in rows if "transposed" in (row.note or "")} == doubtful


def test_names_show_which_square_convolutions_are_transposed():
    layers = {"upsample": up(6, 6), "conv_t1": up(6, 6), "up": nn.Conv2d(6, 6, 3), "down": nn.Conv2d(6, 6, 2)}
    model = nn.ModuleDict(layers | {"deconv": nn.ConvTranspose2d(6, 6, 4, groups=6)})
    for source in (save(model.state_dict()), model):
        found = measured(source)
        for name, layer in model.items():
            expected = layer.weight.detach().transpose(0, int(layer.transposed and layer.groups == 1))
            np.testing.assert_array_equal(found[f"{name}.weight"], expected)


@pytest.mark.parametrize(
    ("state", "key"),
    [
        (lambda: nn.Sequential(up(10, 8), nn.BatchNorm2d(8), up(8, 8)).state_dict(), "2.weight"),
        (lambda: nn.Sequential(nn.ConvTranspose2d(8, 12, 2, groups=2)).state_dict(), "0.weight"),
        (lambda: {"conv.weight": torch.randn(8, 3, 3, 40)}, "conv.weight"),
        (
            lambda: {"scan.Dense.kernel": torch.randn(3, 8, 9), "scan.Dense.bias": torch.randn(3, 9)},
            "scan.Dense.kernel",
        ),
    ],
)
def test_where_nothing_shows_the_axes_the_result_says_so(state, key):
    result = terrain.profile(save(state()), metrics="health,spectrum")
    assert {row.metric for row in result.rows("spectrum", "rank") if row.tensor == key} == set()
    assert key in result.frame()["tensor"].tolist()
    assert key in result.metadata["models"][0]["warnings"][0]
