"""Read one attention or one MLP, whatever its names."""

import re
from collections.abc import Iterator
from contextlib import suppress

from terrain import Mismatch, Node, Site, Weight
from terrain_plugins.adapters._decoders import feed_forward, fused_qkv
from terrain_plugins.adapters._latent import latent_attention
from terrain_plugins.adapters.general import names
from terrain_plugins.adapters.general.settings import describes


def attention(block: Node, parent: Node, heads: int | None, by_head: bool, trusted: bool) -> list[Site]:
    """A block if it is `trusted` to be one and its shapes fit, and else its projections one by one."""
    o = _matrix(block[names.O]) or _matrix(parent[names.O_BESIDE])
    if names.LATENT in block:
        return list(latent_attention(block, o, heads if trusted else None))
    q, k, v = (_matrix(block[name]) for name in (names.Q, names.K, names.V))
    try:
        if not q:
            fused = _matrix(block[names.QKV])
            if not trusted or not o or (by_head and not heads):
                return apart(block, qkv=fused, o=o)
            q, k, v = _by_head(fused, o, heads) if by_head and heads else fused_qkv(fused, o)
        elif not k and trusted:
            k, v = _matrix(block[names.KV]).split(2)
        return whole(block, q, k, v, o, heads) if trusted else apart(block, q=q, k=k, v=v, o=o)
    except Mismatch:
        return []


def whole(block: Node, q: Weight, k: Weight, v: Weight, o: Weight, heads: int | None) -> list[Site]:
    """The block, unless one of the four is missing or they do not fit together."""
    with suppress(Mismatch):
        if not describes(block, o.shape[0]):
            heads = None
        if not heads or _divides(heads, q, k, o):
            return [block.attention(q, k, v, o, heads=heads, cross=is_cross(block))]
    return apart(block, q=q, k=k, v=v, o=o)


def _divides(heads: int, q: Weight, k: Weight, o: Weight) -> bool:
    """Whether Q and O are that many heads, and K a whole number of heads of the same size."""
    return q.shape[0] % heads == 0 and k.shape[0] * heads % q.shape[0] == 0 and o.shape[1] % heads == 0


def apart(block: Node, **roles: Weight) -> list[Site]:
    """A site for each weight, so that they form no block."""
    prefix = "cross_" if is_cross(block) else ""
    return [block.projections(**{prefix + role: weight}) for role, weight in roles.items()]


def is_cross(block: Node) -> bool:
    within_layer = re.split(r"\.\d+\.", block.path)[-1]
    return bool(re.search(names.CROSS, within_layer))


def _by_head(fused: Weight, o: Weight, heads: int) -> list[Weight]:
    """For each KV head in turn, the rows are the queries that share it, then its keys, then its values."""
    (rows, width), size = fused.shape, o.shape[1] // heads
    if not size or (groups := (rows - o.shape[1]) // (2 * size)) < 1:
        raise Mismatch(f"{fused.key} has no {heads} heads")
    grouped = fused.reshape(groups, -1, size, width)
    parts = grouped[:, :-2], grouped[:, -2], grouped[:, -1]
    return [part.reshape(part.size // width, -1) for part in parts]


def _matrix(node: Node) -> Weight:
    weight = node.weight.squeeze()
    return weight if weight and len(weight.shape) == 2 else Weight(node.path)


def mlp(module: Node, layer: Node) -> Iterator[Site]:
    """The MLP in `module`, or else the one whose matrices belong to the layer itself."""
    if "experts|gate_up_proj" in module:
        with suppress(Mismatch):
            yield from list(feed_forward(module))
        return
    for node in (module, layer):
        for roles in names.FEED_FORWARD:
            up, gate, down = (_matrix(node[name]) if name else Weight("") for name in roles)
            if not (up and down):
                continue
            if not gate and up.shape[0] == 2 * down.shape[1]:
                first, second = up.split(2)
                gate, up = (second, first) if names.GATE_LAST in node else (first, second)
            if up.shape[::-1] == down.shape:
                yield node.mlp(up=up, gate=gate, down=down)
                return
