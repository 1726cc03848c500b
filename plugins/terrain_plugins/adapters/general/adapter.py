"""Describe a transformer by the usual names of its parts, if its type is one that the sweep has verified."""

import re
from collections.abc import Iterator
from itertools import count

from terrain import Node, Site, Space, adapter
from terrain_plugins.adapters.general import blocks, names, norms, verified
from terrain_plugins.adapters.general.settings import head_count, section
from terrain_plugins.adapters.general.stacks import Stack, blocks_of, stacks

# The section that a stack has, if its path names none.
_SECTIONS = {"vision": "vision", "encoder": "text", "decoder": "text", "text": "text"}


@adapter(general=True)
def general(model: Node) -> Iterator[Site]:
    if model.path or model.partial or not model.setting("model_type|_class_name"):
        return
    for stack in stacks(model):
        tower, kind = section(model, f"{stack.path}.{_SECTIONS.get(stack.name, '')}")
        # Older files keep the text's settings at the top, and give each tower the whole model's type.
        if kind not in verified.TYPES and (own := f"{kind}_{_SECTIONS.get(stack.name)}") in verified.TYPES:
            kind = own
        if kind in verified.TYPES or (tower.config is not model.config and kind in verified.PARTS):
            style = norms.style(tower, kind, stack)
            for layer, stage in _layers(tower, stack):
                yield from _layer(layer, stage, kind, style, stack)
            yield from norms.ends(tower, stack, style)


def _layers(tower: Node, stack: Stack) -> Iterator[tuple[Node, int | None]]:
    """Each layer with its stage. Layers are counted through all stages, and each stage has its own stream."""
    if ".N" not in stack.path:
        for layer in tower.layers(stack.name, stack.path, heads="", width="", depth=""):
            yield layer, None
        return
    numbers = count()
    for layers in stack.lists:
        stage = int(re.findall(r"\.(\d+)\b", layers.path)[0])
        for layer in tower[layers.path]:
            stream = Space("residual", stack.name, name=f"stage {stage}")
            yield layer.at(stack.name, next(numbers)).on(stream), stage


def _layer(layer: Node, stage: int | None, kind: str, style: norms.Style, stack: Stack) -> Iterator[Site]:
    sites: list[Site] = []
    seen = set()
    for block, parent in sorted(blocks_of(layer), key=lambda pair: len(pair[0].path)):
        cross = blocks.is_cross(block)
        heads = block.heads or head_count(block, stage, cross)
        excluded = kind in verified.NO_BLOCK and re.search(verified.NO_BLOCK[kind], block.path)
        trusted = names.NOT_SOFTMAX not in block and not excluded
        if cross in seen:  # a further attention in one layer is a stack of its own
            block = block.at(f"{stack.name}.{block.path.removeprefix(layer.path).strip('.')}", layer.layer)
            yield from blocks.attention(block, parent, heads, kind in verified.BY_HEAD, trusted)
            continue
        seen.add(cross)
        sites += blocks.attention(block, parent, heads, kind in verified.BY_HEAD, trusted)
        yield block.skip("a constant, not a weight", *names.CONSTANTS)
        if "add_q_proj" in block and not cross:
            yield from _text_stream(layer, block, heads, trusted)
    if kind not in verified.NO_MLP:
        sites += blocks.mlp(layer[names.MLP], layer)
    yield from norms.layer(layer, sites, style, stack)


def _text_stream(layer: Node, block: Node, heads: int | None, trusted: bool) -> Iterator[Site]:
    """In a diffusion transformer, the text may have weights of its own under the image's softmax."""
    stack = "text" if layer.stack == "image" else f"{layer.stack}.text"
    layer, block = layer.at(stack, layer.layer), block.at(stack, layer.layer)
    q, k, v, o = (block[name].weight for name in ("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"))
    yield from blocks.whole(block, q, k, v, o, heads) if trusted else blocks.apart(block, q=q, k=k, v=v, o=o)
    yield block.other(q_norm="norm_added_q", k_norm="norm_added_k")
    yield from blocks.mlp(layer[names.TEXT_MLP], layer[names.TEXT_MLP])
    yield layer.other(modulation="norm1_context.linear|txt_mod.1")
