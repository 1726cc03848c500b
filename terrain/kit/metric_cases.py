"""Made-up weights of each scope, and a metric's rows for them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from terrain.algebra.backend import backend
from terrain.algebra.network import Network
from terrain.aliases import Json
from terrain.checkpoint.tensors import Floats
from terrain.kit.metric_sites import Made, changed, made_of, model_shapes
from terrain.measure import SCOPES, Metric, Symmetry
from terrain.run.rows import as_row, metric_values

_SCALE = 0.1


@dataclass
class Case:
    """The arrays that a metric receives, in the order of its arguments; for attention, q, k, v and o.

    Single matrices have the `role` up or down. `wired` is false for an adapter that names no norms.
    """

    name: str
    arrays: Sequence[Floats]
    heads: int | None = None
    seed: int = 0
    role: str = "up"
    wired: bool = True
    change: Symmetry | None = None

    def rows(self, metric: Metric, device: str = "cpu") -> list[Json]:
        """As a run would store them."""
        models: Made = made_of(metric.on, self.arrays, self.role, self.heads, self.wired)
        if self.change:
            models = [changed(sites, self.change, seed) for seed, sites in enumerate(models)]
        on = backend(device)
        networks = [Network(sites, sites, on, self.seed, {"hidden_act": "gelu"}) for sites in models]
        matrices = [model[at] for model in networks for site in model.sites for at, _ in site.items()]
        arguments: list[object] = list(matrices)
        if metric.on == "model":
            arguments = [*networks]
        elif metric.on == "attention":
            arguments = [networks[0].attention(models[0][0])]
        elif metric.on == "layers":
            previous = matrices.pop() if len(matrices) > 1 else None
            arguments = [matrices[0], previous]
        with on.working():
            values = metric_values(metric, arguments, matrices, metric.settings)
            rows = [as_row(value, metric.statistics) | {"role": value.role} for value in values]
        return json.loads(json.dumps(rows, allow_nan=False))


def _count(scope: str) -> int:
    """How many arrays a scope's function is given."""
    return {"attention": 4, "layers": 2}.get(scope, SCOPES[scope].models)


def _gaussian(shapes: Sequence[tuple[int, ...]], seed: int = 0) -> list[Floats]:
    rng = np.random.default_rng(seed)
    return [(_SCALE * rng.standard_normal(shape)).astype(np.float32) for shape in shapes]


def random(scope: str, seed: int) -> Case:
    """What chance means: independent Gaussian weights; for a merge, independent changes to one base."""
    if scope == "model":
        return Case("a Gaussian model of two layers", _gaussian(model_shapes(2, 48), seed), 3, seed)
    if scope == "attention":
        return Case("Gaussian 64×64 attention", _gaussian([(64, 64)] * 4, seed), 4, seed)
    arrays = _gaussian([(96, 64)] * _count(scope), seed)
    if scope == "merge":
        arrays = [arrays[2] + arrays[0] / 8, arrays[2] + arrays[1] / 8, arrays[2]]
    return Case("Gaussian 96×64 weights", arrays, seed=seed)


def ordinary(scope: str) -> Iterator[Case]:
    yield random(scope, 0)
    if scope == "model":
        yield Case("a model with grouped queries", _gaussian(model_shapes(3, 24, 12)), 4)
        return
    if scope == "attention":
        yield Case("grouped-query attention", _gaussian([(32, 24), (16, 24), (16, 24), (24, 32)]), 4)
        yield Case("cross-attention", _gaussian([(32, 32), (32, 20), (32, 20), (32, 32)]), 2)
        return
    count = _count(scope)
    yield Case("wide 24×40 weights", _gaussian([(24, 40)] * count))
    yield Case("24×40 weights that write the stream", _gaussian([(24, 40)] * count, 1), role="down")
    yield Case("a 16×8×3×3 convolution", _gaussian([(16, 8, 3, 3)] * count))
    if count > 1:
        base, *changes = _gaussian([(40, 24)] * (count + 1))
        yield Case("related 40×24 weights", [base + change / 16 for change in changes])


def awkward(scope: str) -> Iterator[Case]:
    if scope == "model":
        yield from _awkward_models()
        return
    count, heads = _count(scope), 1 if scope == "attention" else None
    square = [(8, 8)] * count
    yield Case("all zeros", [0 * array for array in _gaussian(square)], heads)
    if count > 1:
        for index in range(count):
            arrays = _gaussian(square)
            arrays[index][:] = 0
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
        yield Case("unknown norms (`foldable` is false)", _gaussian(square), 2, wired=False)
    elif count > 1:
        yield Case("weights of different shapes", _gaussian([(8, 6), (5, 7), (8, 6)][:count]))
    if scope == "layers":
        yield Case("the first layer (the one before is None)", _gaussian([(8, 8)]))
    if SCOPES[scope].vectors:
        yield Case("a vector", _gaussian([(8,)] * count))


def _awkward_models() -> Iterator[Case]:
    whole = Case("", _gaussian(model_shapes(2, 8)), 2)
    yield replace(whole, name="all zeros", arrays=[0 * array for array in whole.arrays])
    for index in range(len(model_shapes(1, 8))):
        for name, factor in (("zeros", 0), ("NaN", np.nan)):
            arrays = [array * factor if at == index else array for at, array in enumerate(whole.arrays)]
            yield replace(whole, name=f"{name} in weight {index + 1}", arrays=arrays)
    yield replace(whole, name="an unknown head count (`heads` is None)", heads=None)
    yield replace(whole, name="unknown norms (`foldable` is false)", wired=False)
    yield replace(whole, name="a model without layers", arrays=whole.arrays[:2])
    yield Case("a model of width 1", _gaussian(model_shapes(2, 1)), 1)
