"""Every preset at its true shapes, on the meta device."""

import json
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch

import terrain
from adapters import original_names
from adapters.support import heads, layout_of, prefixed
from terrain.checkpoint.opening import open_memory
from terrain.model.adapter import Adapter
from terrain.model.building import build
from terrain.model.layout import describe
from terrain.registry import plugins

ZOO = json.loads(Path(__file__).with_name("zoo.json").read_text())
VAE = {("encoder", "attention", 1): 1, ("decoder", "attention", 1): 1}


def seq2seq(count, depth):
    kinds = ("encoder", "attention"), ("decoder", "attention"), ("decoder", "cross_attention")
    return {(*kind, count): depth for kind in kinds}


def gemma(count, depth):
    return {(stack, "attention", count): depth for stack in ("encoder", "decoder")} | {
        ("vision", "attention", 16): 27
    }


def unet(*groups):
    return {
        (stack, kind, count): n for stack, count, n in groups for kind in ("attention", "cross_attention")
    }


# The number of blocks for each stack, kind and head count.
BLOCKS = {
    "t5-small": seq2seq(8, 6),
    "t5-base": seq2seq(12, 12),
    "t5-v1.1-xxl": seq2seq(64, 24),
    "bert-large": {("encoder", "attention", 16): 24},
    "clip-vit-b16": {("vision", "attention", 12): 12, ("text", "attention", 8): 12},
    "clip-vit-bigg14": {("vision", "attention", 16): 48, ("text", "attention", 20): 32},
    "dinov2-large": {("vision", "attention", 16): 24},
    "t5gemma2-1b-1b": gemma(4, 26),
    "t5gemma2-4b-4b": gemma(8, 34),
    "sd15-unet": unet(("down", 8, 6), ("mid", 8, 1), ("up", 8, 9)),
    "sdxl-unet": unet(("down", 10, 4), ("down", 20, 20), ("mid", 20, 10), ("up", 20, 30), ("up", 10, 6)),
    **dict.fromkeys(["sd15-vae", "sdxl-vae", "flux1-vae", "flux2-vae"], VAE),
}


@cache
def module(name):
    return build(ZOO[name]["config"], device="meta")


def stored(name):
    """The parameters as a safetensors file has them: each tied one once."""
    return dict(module(name).named_parameters())


@cache
def described(name):
    checkpoint = replace(open_memory(stored(name)), config=ZOO[name]["config"])
    return describe(checkpoint, list(plugins(Adapter).working.values()), {})


def shapes(layout):
    return {address: weight.shape for address, weight in layout.items()}


def test_the_presets_are_the_zoo_and_qwen3_5():
    expected = {name: terrain.Preset(entry["repo"], entry["subfolder"]) for name, entry in ZOO.items()}
    expected |= {f"qwen3.5-{size.lower()}": terrain.Preset(f"Qwen/Qwen3.5-{size}") for size in ("0.8B", "4B")}
    assert len(ZOO) == 15
    assert terrain.presets() == expected


@pytest.mark.parametrize("name", ZOO)
def test_every_tensor_is_accounted_for(name):
    layout = described(name)
    assert not layout.failures and not layout.skipped and len(layout.adapters) == 1
    assert {weight.key for _, weight in layout.items()} == stored(name).keys()
    assert layout.parameters == sum(weight.size for _, weight in layout.items()) == ZOO[name]["parameters"]
    assert len(shapes(layout)) == len(list(layout.items()))
    unnamed = {at.role for at, weight in layout.items() if weight.is_matrix and "." in at.role}
    assert unnamed <= {"cls.predictions.transform.dense", "cls.seq_relationship"}


@pytest.mark.parametrize("name", ZOO)
def test_blocks_and_heads_with_and_without_a_config(name):
    layout, bare = described(name), layout_of(stored(name))
    assert Counter((stack, kind, count) for (stack, kind, _), count in heads(layout).items()) == BLOCKS[name]
    assert heads(bare) == heads(layout)
    assert shapes(bare) == shapes(layout)


@pytest.mark.parametrize("name", [name for name in ZOO if name.endswith(("unet", "vae"))])
def test_every_convolution_is_found(name):
    convolutions = {
        f"{path}.weight" for path, m in module(name).named_modules() if isinstance(m, torch.nn.Conv2d)
    }
    found = {weight.key for at, weight in described(name).items() if at.kind == "conv"}
    assert found == {key for key in convolutions if ".proj_" not in key}


def test_sdxl_has_70_blocks_of_each_kind_numbered_as_they_run():
    for kind in ("attention", "cross_attention", "mlp"):
        places = [(site.stack, site.layer) for site in described("sdxl-unet").sites if site.kind == kind]
        assert places == [
            (stack, n) for stack, depth in (("down", 24), ("mid", 10), ("up", 36)) for n in range(depth)
        ]
        assert len(places) == 70


@pytest.mark.parametrize(
    "name", ["sd15-unet", "sdxl-unet", "sdxl-vae", "clip-vit-b16", "clip-vit-bigg14", "dinov2-large"]
)
def test_original_layouts_without_a_config(name):
    if name.startswith("clip"):
        tensors = original_names.open_clip(stored(name))
    elif name.endswith("unet"):
        tensors = prefixed("model.diffusion_model.", original_names.ldm_unet(module(name)))
    else:
        tensors = (original_names.ldm_vae if name.endswith("vae") else original_names.timm_vit)(module(name))
    layout = layout_of(tensors)
    assert shapes(layout) == shapes(described(name))
    assert heads(layout) == heads(described(name))


def test_t5_xxl_with_its_own_head():
    tensors = stored("t5-v1.1-xxl")
    layout = layout_of(tensors | {"lm_head.weight": torch.empty_like(tensors["shared.weight"])})
    assert layout.parameters == 11_135_332_352
