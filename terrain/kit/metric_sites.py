"""Wired sites for made-up arrays, and the changes to them that leave a model's function alone."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from terrain.checkpoint.opening import open_memory
from terrain.checkpoint.tensors import Floats
from terrain.measure import SCOPES, Symmetry
from terrain.model.node import Context, Node
from terrain.model.sites import Site, Weight
from terrain.model.spaces import Norm, Space
from terrain.model.views import Scale

Made = list[list[Site]]  # the sites of each model
_ROOT = Node({}, {}, Context({})).at("stack")


def model_shapes(layers: int, width: int, keys: int | None = None) -> list[tuple[int, ...]]:
    """The token table and the head, then each layer's q, k, v, o, up and down."""
    shared = (keys or width, width)
    layer = [(width, width), shared, shared, (width, width), (2 * width, width), (width, 2 * width)]
    return [(4 * width, width), (4 * width, width), *layer * layers]


def made_of(scope: str, arrays: Sequence[Floats], role: str, heads: int | None, wired: bool) -> Made:
    """As an adapter would describe them, behind RMSNorms whose gains are 1."""
    weights = [_weight(f"weight{index}", array) for index, array in enumerate(arrays)]
    if scope == "model":
        return [_model(weights, heads, wired)]
    if scope == "attention":
        cross = weights[0].shape[1] != weights[1].shape[1]
        return [[_normed(_ROOT.at("stack", 0).attention(*weights, heads=heads, cross=cross), wired)]]
    layers = (1, 0) if scope == "layers" else (0,) * len(weights)
    sites = [_single(_ROOT.at("stack", n), role, w) for n, w in zip(layers, weights, strict=False)]
    return [[site] for site in sites] if SCOPES[scope].models > 1 else [sites]


def changed(sites: Sequence[Site], symmetry: Symmetry, seed: int) -> list[Site]:
    """The same model in other coordinates."""
    rng = np.random.default_rng(seed)
    changes: dict[Space, np.ndarray] = {}

    def change_of(size: int, head_size: int | None) -> np.ndarray:
        if symmetry == "rotation":
            return np.linalg.qr(rng.standard_normal((size, size)))[0]
        run = head_size or size  # every head is reordered alike, so that shared keys still fit
        return rng.permutation(run)

    def moved(weight: Weight | None, head_size: int | None = None) -> Weight | None:
        if weight is None or not weight.is_matrix:
            return weight
        if symmetry == "rescaling":
            return _rescaled(weight, seed)
        kinds = ("residual",) if symmetry == "rotation" else ("neurons", "head")
        for size, space in zip(weight.shape, weight.wiring.axes, strict=False):
            if space and space.kind in kinds:
                change = changes.setdefault(space, change_of(size, head_size))
                if change.ndim == 1:
                    change = np.arange(size).reshape(-1, len(change))[:, change].ravel()
                weight = weight.moved(space, change)
        return weight

    return [
        replace(
            site,
            weights={role: moved(weight, site.head_size) or weight for role, weight in site.weights.items()},
            table=moved(site.table),
            unembedding=moved(site.unembedding),
        )
        for site in sites
    ]


def _rescaled(weight: Weight, seed: int) -> Weight:
    """With an uneven gain in the norm that it reads, and the inverse in its own columns."""
    norm = weight.wiring.before
    if not (norm and norm.divides):
        return weight
    gain = np.random.default_rng(seed).uniform(0.5, 2, weight.shape[1])
    scaled = replace(weight, views=(*weight.views, Scale(_weight("inverse", 1 / gain), 1)))
    return scaled.wired(before=replace(norm, gain=_weight("gain", gain)))


def _weight(key: str, array: Floats) -> Weight:
    return Weight(key, open_memory({key: array}).tensors[key])


def _normed(site: Site, wired: bool = True) -> Site:
    if not wired:
        return site
    for role, weight in site.weights.items():
        site = site.wire(role, before=Norm(divides=weight.wiring.reads == _ROOT.stream))
    return site


def _single(layer: Node, role: str, weight: Weight) -> Site:
    site = _normed(layer.mlp(None, prefix="", **{role: weight}))
    return replace(site, kind="conv") if len(weight.shape) > 2 else site


def _model(weights: Sequence[Weight], heads: int | None, wired: bool) -> list[Site]:
    ends = _normed(_ROOT.embedding(token=weights[0], head=weights[1]), wired)
    sites = [replace(ends, table=ends.weights["token"], unembedding=ends.weights["head"])]
    for number, start in enumerate(range(2, len(weights), 6)):
        layer, (q, k, v, o, up, down) = _ROOT.at("stack", number), weights[start : start + 6]
        sites.append(_normed(layer.attention(q, k, v, o, heads=heads), wired))
        sites.append(_normed(layer.mlp(up=up, down=down), wired))
    return sites
