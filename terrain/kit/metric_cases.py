"""Made-up weights of each scope, and a metric's rows for them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from terrain.algebra.attention import Attention
from terrain.algebra.backend import backend
from terrain.algebra.matrix import Matrix
from terrain.checkpoint.pytorch import MemoryTensor
from terrain.checkpoint.tensors import Floats
from terrain.measure import Metric, Scope
from terrain.model.sites import Address, Site, Weight
from terrain.run.rows import as_row, metric_values

Row = dict[str, Any]
_OPERANDS = {"matrix": 1, "tensor": 1, "layers": 2, "pair": 2, "tensor_pair": 2, "merge": 3, "attention": 4}
_SCALE = 0.1


@dataclass
class Case:
    """The arrays that a metric receives, in the order of its arguments; for attention, q, k, v and o."""

    name: str
    arrays: Sequence[Floats]
    heads: int | None = None
    seed: int = 0

    def rows(self, metric: Metric, device: str = "cpu") -> list[Row]:
        """As a run would store them."""
        on, block = backend(device), metric.on == "attention"
        kind = "attention" if block else "conv" if self.arrays[0].ndim > 2 else "mlp"
        matrices = []
        for index, array in enumerate(self.arrays):
            role, layer = "qkvo"[index] if block else "up", 1 - index if metric.on == "layers" else 0
            weight = Weight(f"weight{index}", MemoryTensor(array.shape, "float32", torch.from_numpy(array)))
            matrices.append(Matrix(weight, Address(None, "stack", kind, layer, role), on, self.seed))
        arguments: list[Any] = list(matrices)
        if block:
            roles = dict(zip("qkvo", matrices, strict=True))
            kind = kind if self.arrays[0].shape[1] == self.arrays[1].shape[1] else "cross_attention"
            site = Site("stack", kind, 0, {role: m.weight for role, m in roles.items()}, heads=self.heads)
            arguments = [Attention(site, roles)]
        elif metric.on == "layers":
            arguments, matrices = [*matrices, None][:2], matrices[:1]
        with on.working():
            values = metric_values(metric, arguments, matrices, metric.settings)
            rows = [as_row(value, metric.statistics) | {"role": value.role} for value in values]
        return json.loads(json.dumps(rows, allow_nan=False))


def _gaussian(shapes: Sequence[tuple[int, ...]], seed: int = 0) -> list[Floats]:
    rng = np.random.default_rng(seed)
    return [(_SCALE * rng.standard_normal(shape)).astype(np.float32) for shape in shapes]


def random(scope: Scope, seed: int) -> Case:
    """What chance means: independent Gaussian weights; for a merge, independent changes to one base."""
    if scope == "attention":
        return Case("Gaussian 64×64 attention", _gaussian([(64, 64)] * 4, seed), 4, seed)
    arrays = _gaussian([(96, 64)] * _OPERANDS[scope], seed)
    if scope == "merge":
        arrays = [arrays[2] + arrays[0] / 8, arrays[2] + arrays[1] / 8, arrays[2]]
    return Case("Gaussian 96×64 weights", arrays, seed=seed)


def ordinary(scope: Scope) -> Iterator[Case]:
    yield random(scope, 0)
    if scope == "attention":
        yield Case("grouped-query attention", _gaussian([(32, 24), (16, 24), (16, 24), (24, 32)]), 4)
        yield Case("cross-attention", _gaussian([(32, 32), (32, 20), (32, 20), (32, 32)]), 2)
        return
    count = _OPERANDS[scope]
    yield Case("wide 24×40 weights", _gaussian([(24, 40)] * count))
    yield Case("a 16×8×3×3 convolution", _gaussian([(16, 8, 3, 3)] * count))
    if count > 1:
        base, *changes = _gaussian([(40, 24)] * (count + 1))
        yield Case("related 40×24 weights", [base + change / 16 for change in changes])


def awkward(scope: Scope) -> Iterator[Case]:
    count, heads = _OPERANDS[scope], 1 if scope == "attention" else None
    square = [(8, 8)] * count
    yield Case("all zeros", [0 * array for array in _gaussian(square)], heads)
    for index in range(count if count > 1 else 0):
        arrays = [array * (at != index) for at, array in enumerate(_gaussian(square))]
        yield Case(f"zeros in weight {index + 1} of {count}", arrays, heads)
    yield Case("equal values throughout", [np.ones(shape, np.float32) for shape in square], heads)
    for rows, columns in ((1, 1), (1, 5), (5, 1), (2, 2)):
        shapes = [(rows, columns)] * 3 + [(columns, rows)] if heads else [(rows, columns)] * count
        yield Case(f"a {rows}×{columns} matrix", _gaussian(shapes), heads)
    first, *others = _gaussian(square)
    first[0, 0] = np.nan
    yield Case("a NaN", [first, *others], heads)
    if scope == "attention":
        yield Case("an unknown head count (`heads` is None)", _gaussian(square))
    elif count > 1:
        yield Case("weights of different shapes", _gaussian([(8, 6), (5, 7), (8, 6)][:count]))
    if scope == "layers":
        yield Case("the first layer (the one before is None)", _gaussian([(8, 8)]))
    if scope in ("tensor", "tensor_pair", "merge"):
        yield Case("a vector", _gaussian([(8,)] * count))
