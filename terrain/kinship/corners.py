"""The leading rows and columns of a weight, as stored: enough to see a change, its rank, or a rounding."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from terrain.checkpoint.tensors import Floats
from terrain.kinship.sampling import Indices, finite
from terrain.model.sites import Address, Weight
from terrain.sources.ahead import reading_ahead

SIDE = 48
BFLOAT_GRID = 0.0016  # the `collisions` that bfloat16 itself gives


@dataclass(frozen=True)
class Corner:
    """`shape` is the whole weight's. `gain` is that of the norm which the columns read, if one is known."""

    shape: tuple[int, ...]
    dtype: str
    roundoff: float | None
    values: Floats
    energy: float  # the sum of squares of these rows, to their ends
    gain: Floats | None = None

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) > 1

    @property
    def coded(self) -> bool:
        """It is stored in a quantised type."""
        return self.dtype not in ("float64", "float32", "float16", "bfloat16")

    @cached_property
    def grid(self) -> float:
        return collisions(self.values)

    @property
    def folded(self) -> Floats:
        return self.values if self.gain is None else self.values * self.gain


@dataclass(frozen=True)
class Flat:
    """The corners of a model's matrices, end to end. Two models with equal `shapes` line up value by value."""

    shapes: int
    values: Floats
    starts: Indices
    energies: Floats
    varied: bool  # most matrices are not near a constant, which any other model could be near too
    roundoff: float

    @classmethod
    def of(cls, matrices: Mapping[Address, Corner]) -> Flat:
        ordered = sorted(matrices.items(), key=lambda entry: str(entry[0][1:]))
        parts = [each.values.ravel() for _, each in ordered] or [np.zeros(1, np.float32)]
        sizes = np.array([len(part) for part in parts])
        values, starts = np.concatenate(parts), np.cumsum(sizes) - sizes
        energies = np.add.reduceat(values * values, starts)
        varied = np.mean(np.add.reduceat(values, starts) ** 2 / sizes < energies / 4) > 0.5
        shapes = hash(tuple((at[1:], each.shape) for at, each in ordered))
        roundoff = max((each.roundoff or 0.0 for each in matrices.values()), default=0.0)
        return cls(shapes, values, starts, energies, bool(varied), roundoff)

    def changes(self, other: Flat) -> Floats:
        """Each matrix's relative change."""
        squares = np.add.reduceat(np.square(self.values - other.values), self.starts)
        return np.sqrt(squares / np.maximum(np.maximum(self.energies, other.energies), 1e-30))


def corner(weight: Weight) -> Corner:
    return _corner(weight, _leading_gain(weight))


def _corner(weight: Weight, gain: Floats | None) -> Corner:
    values = weight.read(slice(SIDE) if weight.is_matrix else slice(None))
    if values.dtype != np.float32 or not (energy := float(np.vdot(values, values))) < 1e30:
        values = finite(values)
        energy = float(np.square(values).sum(dtype=np.float64))
    values = (
        values.reshape(len(values), -1)[:, :SIDE] if weight.is_matrix else values.ravel()[None, : 4 * SIDE]
    )
    return Corner(weight.shape, weight.stored.dtype, weight.stored.roundoff, values.copy(), energy, gain)


def _leading_gain(weight: Weight) -> Floats | None:
    factor = movable_gain(weight)
    return finite(factor.read().ravel()[:SIDE]) if factor else None


def movable_gain(weight: Weight) -> Weight | None:
    """The gain before a matrix, if the two can trade scale without a change to the model's function."""
    norm = weight.wiring.before
    movable = norm and not norm.on_stream and len(weight.shape) == 2 and not weight.wiring.lookup
    gain = norm.factor if norm and movable else None
    return gain if gain and gain.shape == weight.shape[1:] else None


def corners(weights: Iterable[tuple[Address, Weight]]) -> dict[Address, Corner]:
    listed = dict(weights)
    distant = (weight for weight in listed.values() if not weight.stored.at_hand)
    parts = (part for w in distant for part in (w[:SIDE] if w.is_matrix else w, movable_gain(w)) if part)
    found: dict[Address, Corner] = {}
    known, gain = None, None  # neighbours often read one norm
    with reading_ahead(span for part in parts for span in part.spans()):
        for address, weight in listed.items():
            if (factor := movable_gain(weight)) is not known:
                known, gain = factor, _leading_gain(weight)
            found[address] = _corner(weight, gain)
    return found


def relative_change(a: Floats, b: Floats) -> float:
    """‖B−A‖ over the larger of the two norms, so that it is the same in both directions."""
    a, b = a.astype(np.float64).ravel(), b.astype(np.float64).ravel()
    change = b - a
    return math.sqrt(change @ change / (max(a @ a, b @ b) or 1))


def collisions(values: Floats) -> float:
    """The share of pairs among 32 neighbours that are equal and not zero. A coarse grid makes it high.

    For bell-shaped values it is also about the relative error of rounding them to that grid.
    """
    shares = [0.0]
    values = np.where(values == 0, np.nan, values)
    for run in (values.T[:32], values[:32]):  # a grid may belong to a row or to a column
        twice = np.concatenate([run, run]).ravel()
        step = run.shape[1] * twice.itemsize
        # Each neighbour in turn, as one long comparison, which is much quicker than many short ones.
        turned = np.ndarray(((len(run) - 1) // 2, run.size), twice.dtype, twice, step, (step, twice.itemsize))
        if (repeats := np.count_nonzero(turned == twice[: run.size])) >= 20:  # fewer could be chance
            shares.append(float(repeats / turned.size))
    return max(shares)
