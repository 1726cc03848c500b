"""Stored names, in-memory names and LoRA names lead to the same addresses."""

import json
import statistics
from pathlib import Path

import pytest
import torch

from adapters.small_models import SMALL_MODELS
from adapters.support import assert_same, heads, layout_of, prefixed, renamed, small, values, written
from terrain_plugins import adapters

SERVED_BY = {
    **dict.fromkeys(["mistral", "qwen2", "qwen3", "gemma", "gemma3", "smollm3", "phi3", "mixtral"], "llama"),
    "roberta": "bert",
    "whisper": "bart",
    "sd3.5": "sd3",
}


def adapter_of(name):
    family = name.partition("-")[0]
    return SERVED_BY.get(family, family)


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_stored_and_in_memory_names_agree(name, hub_folder, tmp_path):
    stored = layout_of(hub_folder(name))
    config = json.loads((hub_folder(name) / "config.json").read_text())
    assert list(stored.adapters) == [adapter_of(name)]
    in_memory = layout_of(small(name))
    assert_same(in_memory, stored)
    assert heads(in_memory) == heads(stored)
    # A copy of the state dict repeats each tied tensor.
    copied = layout_of(written(tmp_path, small(name).state_dict(), config))
    assert heads(copied) == heads(stored)
    assert_same(copied, stored)


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_each_stored_number_is_measured_once(name, hub_folder):
    layout = layout_of(hub_folder(name))
    tensors = {weight.key: weight.stored for _, weight in layout.items()}
    for key, tensor in tensors.items():
        views = [torch.from_numpy(w.read()).flatten() for _, w in layout.items() if w.key == key]
        assert torch.equal(torch.cat(views).sort()[0], torch.from_numpy(tensor.read()).flatten().sort()[0]), (
            key
        )
    parameters = sum(parameter.numel() for parameter in small(name).parameters())
    buffers = [
        t.size for key, t in tensors.items() if key.endswith(("_mean", "_var", "logits_bias", "pos_embed"))
    ]
    assert layout.parameters - sum(buffers) == parameters


@pytest.mark.parametrize("name", SMALL_MODELS)
def test_a_wrapped_state_dict_without_a_config_finds_its_adapter(name):
    layout, reference = layout_of(prefixed("module.net.", small(name).state_dict())), layout_of(small(name))
    assert list(layout.adapters) == [adapter_of(name)]
    assert_same(layout, reference)
    # Head counts are either read off the tensors, or unknown.
    assert all(count in (None, heads(reference)[block]) for block, count in heads(layout).items())


def lora(layout, kinds, spell):
    """A rank-2 update of each matrix of these kinds, and the addresses that it should have."""
    targets = {at: w for at, w in layout.items() if at.kind in kinds and w.key.endswith(".weight")}
    tensors = {}
    for weight in targets.values():
        rows, *rest = weight.stored.shape
        down, up = spell(weight.key.removesuffix(".weight"))
        tensors[down], tensors[up] = torch.randn(2, *rest), torch.randn(rows, 2, *[1] * (len(rest) - 1))
    return tensors, targets.keys()


@pytest.mark.parametrize("name", [n for n in SMALL_MODELS if not n.startswith(("resnet", "vae"))])
def test_a_lora_has_the_addresses_of_its_base(name):
    kinds = ("attention", "cross_attention", "mlp")
    tensors, addresses = lora(
        layout_of(small(name)), kinds, lambda m: (f"{m}.lora_A.weight", f"{m}.lora_B.weight")
    )
    found = values(layout_of(tensors)).keys()
    if name == "qwen3_5":  # an update does not show the head size, which it takes to separate the gate
        addresses = {
            at._replace(role="q_and_gate")
            if at.kind != "mlp" and at.stack == "decoder" and at.role in ("q", "gate")
            else at
            for at in addresses
        }
    if name in ("clip-text", "clip-vision"):  # in memory, the two towers have the same names
        addresses = {at._replace(stack="encoder") for at in addresses}
    assert found == addresses


@pytest.mark.parametrize(
    ("name", "part"), [("unet-sd15", "unet"), ("unet-sdxl", "unet"), ("clip-text", "te")]
)
def test_a_kohya_lora_has_the_addresses_of_its_base(name, part, hub_folder):
    def spell(module):
        return (f"lora_{part}_{module.replace('.', '_')}.lora_{half}.weight" for half in ("down", "up"))

    tensors, addresses = lora(
        layout_of(hub_folder(name)), ("attention", "cross_attention", "mlp", "conv"), spell
    )
    assert values(layout_of(tensors)).keys() == addresses


@pytest.mark.parametrize("name", ["llama", "bert", "vit", "clip", "whisper", "t5", "t5gemma2", "flux", "sd3"])
def test_a_lora_of_queries_and_values_alone_keeps_its_stacks(name):
    base = layout_of(small(name))
    wanted = {at: weight for at, weight in base.items() if at.role in ("q", "v")}
    tensors = {f"{w.key}.lora_A": torch.randn(2, w.shape[1]) for w in wanted.values()}
    tensors |= {f"{w.key}.lora_B": torch.randn(w.shape[0], 2) for w in wanted.values()}
    assert values(layout_of(renamed(tensors, (r"weight\.(lora_.)", r"\1.weight")))).keys() == wanted.keys()


def test_a_pipeline_says_which_tower_its_lora_is_for():
    module = "text_encoder.encoder.layers.0.self_attn.q_proj"
    [address] = values(
        layout_of({f"{module}.lora_A.weight": torch.ones(2, 8), f"{module}.lora_B.weight": torch.ones(8, 2)})
    )
    assert str(address) == "text 0 attention q"


def test_bert_and_distilbert_share_their_addresses():
    bert, distilled = ({at for at in values(layout_of(small(n))) if at.stack} for n in ("bert", "distilbert"))
    assert {at.role for at in bert ^ distilled} == {"type", "pooler", "pooler.bias"}


def test_the_median_adapter_is_at_most_50_lines():
    files = Path(adapters.__file__).parent.glob("[a-z]*.py")
    assert statistics.median(len(file.read_text().splitlines()) for file in files) <= 50
