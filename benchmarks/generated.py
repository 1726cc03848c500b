"""Random weights at true shapes, written a tensor at a time. It takes no network and no model library."""

import json
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from processes import WORK

Shapes = Iterator[tuple[str, tuple[int, ...]]]
_BLOCK = 2**20  # values that one thread draws


def checkpoint(name: str, shapes: Shapes, seed: int = 0) -> Path:
    """A folder with a float16 safetensors file, which is kept for the next run."""
    path = WORK / f"random-{name}" / "model.safetensors"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        header, end = {}, 0
        for key, shape in shapes:
            header[key] = {
                "dtype": "F16",
                "shape": shape,
                "data_offsets": [end, end := end + 2 * math.prod(shape)],
            }
        text, count = json.dumps(header).encode(), end // 2

        def block(start: int) -> np.ndarray:
            rng = np.random.default_rng([seed, start])
            return (0.02 * rng.standard_normal(min(_BLOCK, count - start), np.float32)).astype("<f2")

        with open(draft := path.with_suffix(".partial"), "wb") as file, ThreadPoolExecutor() as threads:
            file.write(len(text).to_bytes(8, "little") + text)
            for first in range(0, count, 64 * _BLOCK):
                file.writelines(threads.map(block, range(first, count, _BLOCK)[:64]))
        draft.rename(path)
    return path.parent


def t5(layers: int, width: int, hidden: int, heads: int, vocabulary: int = 0) -> Shapes:
    """T5 1.1, with `layers` in each of its two stacks."""
    if vocabulary:
        yield from (("shared.weight", (vocabulary, width)), ("lm_head.weight", (vocabulary, width)))
    for stack, blocks in (("encoder", ["SelfAttention"]), ("decoder", ["SelfAttention", "EncDecAttention"])):
        yield f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight", (32, heads)
        for layer in range(layers):
            prefix = f"{stack}.block.{layer}.layer"
            for number, block in enumerate(blocks):
                yield from ((f"{prefix}.{number}.{block}.{role}.weight", (width, width)) for role in "qkvo")
            for role, shape in {
                "wi_0": (hidden, width),
                "wi_1": (hidden, width),
                "wo": (width, hidden),
            }.items():
                yield f"{prefix}.{len(blocks)}.DenseReluDense.{role}.weight", shape


def llama(layers: int, width: int, hidden: int, keys: int, experts: int = 0) -> Shapes:
    """Its layers alone. With `experts`, each has that many MLPs."""
    for layer in range(layers):
        prefix = f"model.layers.{layer}"
        for role, rows in {"q": width, "k": keys, "v": keys, "o": width}.items():
            yield f"{prefix}.self_attn.{role}_proj.weight", (rows, width)
        for norm in ("input_layernorm", "post_attention_layernorm"):
            yield f"{prefix}.{norm}.weight", (width,)
        for mlp in [f"mlp.experts.{expert}" for expert in range(experts)] or ["mlp"]:
            for role, shape in {
                "gate": (hidden, width),
                "up": (hidden, width),
                "down": (width, hidden),
            }.items():
                yield f"{prefix}.{mlp}.{role}_proj.weight", shape


def sdxl_unet() -> Shapes:
    """Its matrices and convolutions, without the biases and norms."""
    for name, shape in _sdxl_modules():
        yield f"{name}.weight", shape


def _sdxl_modules() -> Shapes:
    yield from (("conv_in", (320, 4, 3, 3)), ("conv_out", (4, 320, 3, 3)))
    for name, inputs in (("time", 320), ("add", 2816)):
        yield from (
            (f"{name}_embedding.linear_1", (1280, inputs)),
            (f"{name}_embedding.linear_2", (1280, 1280)),
        )
    levels = {
        "down_blocks.0": (320, [320, 320]),
        "down_blocks.1": (640, [320, 640]),
        "down_blocks.2": (1280, [640, 1280]),
        "mid_block": (1280, [1280, 1280]),
        "up_blocks.0": (1280, [2560, 2560, 1920]),
        "up_blocks.1": (640, [1920, 1280, 960]),
        "up_blocks.2": (320, [960, 640, 640]),
    }
    for level, (width, widths_in) in levels.items():
        for number, inputs in enumerate(widths_in):
            yield from _resnet(f"{level}.resnets.{number}", width, inputs)
            if width > 320 and (level != "mid_block" or not number):
                yield from _transformer(f"{level}.attentions.{number}", width, 2 if width == 640 else 10)
        if level.endswith(("0", "1")):
            yield f"{level}.{level.partition('_')[0]}samplers.0.conv", (width, width, 3, 3)


def _resnet(name: str, width: int, inputs: int) -> Shapes:
    yield from ((f"{name}.conv1", (width, inputs, 3, 3)), (f"{name}.conv2", (width, width, 3, 3)))
    yield f"{name}.time_emb_proj", (width, 1280)
    if inputs != width:
        yield f"{name}.conv_shortcut", (width, inputs, 1, 1)


def _transformer(name: str, width: int, depth: int) -> Shapes:
    yield from ((f"{name}.proj_in", (width, width)), (f"{name}.proj_out", (width, width)))
    for block in (f"{name}.transformer_blocks.{number}" for number in range(depth)):
        for attention, context in (("attn1", width), ("attn2", 2048)):
            for role, inputs in {"to_q": width, "to_k": context, "to_v": context, "to_out.0": width}.items():
                yield f"{block}.{attention}.{role}", (width, inputs)
        yield from ((f"{block}.ff.net.0.proj", (8 * width, width)), (f"{block}.ff.net.2", (width, 4 * width)))
