"""How one space of a model lies in another model: which units, in what order, at what scale, or turned how."""

import math
from dataclasses import dataclass, replace

import numpy as np

from terrain.checkpoint.tensors import Floats
from terrain.kinship.sampling import Indices, unit
from terrain.model.sites import Weight
from terrain.model.views import Index, Move, Values, View

_ROWS = 2048  # of a matrix of cosines at a time
_SURE = 0.6  # the cosine at which a unit is moved although most of its layer is in place


@dataclass(frozen=True, eq=False)
class Transform:
    """`a` and `b` lead from each model's units to shared ones: they are indices, or a matrix `[shared, own]`.

    The second model's shared units are then multiplied by `factors`. `cosine` is the median between
    counterparts, and `chance` what the best of unrelated units would reach.
    """

    sizes: tuple[int, int]
    a: np.ndarray
    b: np.ndarray
    factors: Floats | None = None
    cosine: float = 1.0
    chance: float = 0.0
    copied: int = 0  # units of the larger side that have no partner, and repeat one that has

    @classmethod
    def in_place(cls, first: int, second: int) -> Transform:
        shared = np.arange(min(first, second))
        return cls((first, second), shared, shared)

    @property
    def rotates(self) -> bool:
        return self.a.ndim + self.b.ndim > 2

    @property
    def descents(self) -> float:
        """The share of neighbours whose counterparts are the other way round: 0 in order, and ½ shuffled."""
        if self.rotates or len(self.a) < 2:
            return 0.0
        return float(np.mean(np.diff(self.b[np.argsort(self.a)]) < 0))

    def sampled(self, count: int) -> Transform:
        """Leading to no more than `count` of the shared units."""
        step = slice(None, None, math.ceil(len(self.a) / count))
        factors = None if self.factors is None else self.factors[step]
        return replace(self, a=self.a[step], b=self.b[step], factors=factors)

    def applied(self, weight: Weight, side: int, axis: int) -> Weight:
        """The first model's weight (side 0) or the second's (1), with this axis in the shared units."""
        change, views = (self.a, self.b)[side], list[View]()
        if not np.array_equal(change, np.arange(len(change))):
            views.append(Move(change, axis))
        elif len(change) < self.sizes[side]:
            views.append(Move(change, axis) if axis else Index(slice(len(change))))
        if side and self.factors is not None:
            views.append(Multiply(self.factors, axis))
        return replace(weight, views=(*weight.views, *views)) if views else weight


@dataclass(frozen=True, eq=False)
class Multiply(View):
    factors: Floats
    axis: int

    def __call__(self, values: Values) -> Values:
        return values * self.factors.reshape(-1, *[1] * (values.ndim - self.axis - 1))

    def shape(self, before: tuple[int, ...]) -> tuple[int, ...]:
        return before

    @property
    def by_row(self) -> bool:
        return self.axis > 0


def match_units(a: Floats, b: Floats, least: float | None = None) -> Transform | None:
    """Pair the rows of two descriptions, whatever their signs. None if most have no counterpart.

    Every unit of the smaller side gets a partner, even a poor one, so that no change is left out of sight.
    Moved units need a median cosine of `least`, by default a third of the way from chance to 1.
    """
    sizes, (a, b) = (len(a), len(b)), (unit(_levelled(each)) for each in (a, b))
    chance = min(math.sqrt(2 * math.log(2 * max(sizes)) / a.shape[1]), 0.9)
    first = second = np.arange(min(sizes))
    cosines = np.abs(np.sum(a[first] * b[first], axis=1))
    usual = float(np.median(cosines))
    if sizes[0] == sizes[1] and usual > max(0.2, min(chance, 0.8)):
        weak = np.flatnonzero(cosines < min(_SURE, usual / 2))
        second = first.copy()
        second[weak] = weak[_assign(a[weak], b[weak], least=_SURE)]
    elif sizes[0] <= sizes[1]:
        second = _assign(a, b)
    else:
        first = _assign(b, a)
        first, second = np.sort(first), np.argsort(first)
    cosine = float(np.median(np.abs(np.sum(a[first] * b[second], axis=1))))
    least = least or (1 + 2 * chance) / 3
    if cosine < (0.2 if np.array_equal(first, second) else least):
        return None
    larger, kept = (a, first) if sizes[0] > sizes[1] else (b, second)
    spare = np.delete(larger, kept, axis=0)
    probes = spare[:: max(1, len(spare) // 64)]
    repeats = np.abs(probes @ larger[kept].T).max(axis=1) > 0.9
    copied = round(len(spare) * repeats.mean()) if len(spare) else 0
    return Transform(sizes, first, second, cosine=cosine, chance=chance, copied=copied)


def match_stream(a: Floats, b: Floats, least: float | None = None) -> Transform | None:
    """From `[coordinates, items]`: an order with signs, or None if coordinates have no counterparts."""
    found = match_units(a, b, least)
    if found is None:
        return None
    signs = np.sign(np.sum(a[found.a] * b[found.b], axis=1))
    flipped = np.mean(signs < 0) > 0.05
    return replace(found, factors=np.where(signs < 0, -1, 1).astype(np.float32)) if flipped else found


def fit_rotation(a: Floats, b: Floats) -> Transform:
    """From `[coordinates, items]`, by orthogonal Procrustes. Its cosine is that of held-out items."""

    def fit(items: slice) -> Floats:
        left, _, right = np.linalg.svd(b[:, items].astype(np.float64) @ a[:, items].T, full_matrices=False)
        return (left @ right).astype(np.float32)

    a, b = unit(a, axis=0), unit(b, axis=0)
    held = max(1, a.shape[1] // 16)
    turned = b[:, :held].T @ fit(slice(held, None))
    cosine = float(np.median(np.sum(unit(turned) * a[:, :held].T, axis=1)))
    rotation, sizes = fit(slice(None)), (len(a), len(b))
    # The wider model is cut down to the narrower one, which cannot give back what it has lost.
    if len(a) <= len(b):
        return Transform(sizes, np.arange(len(a)), np.ascontiguousarray(rotation.T), cosine=cosine)
    return Transform(sizes, rotation, np.arange(len(b)), cosine=cosine)


def slopes(a: Floats, b: Floats) -> Floats:
    """For each row, the factor that gives `b` the length and the sign of `a`. It is 1 where either is zero."""
    mine, theirs = (np.linalg.norm(each.astype(np.float64), axis=1) for each in (a, b))
    known = (mine > 0) & (theirs > 0)
    signs = np.where(np.sum(a * b, axis=1) < 0, -1, 1)
    return np.where(known, signs * mine / np.where(known, theirs, 1), 1).astype(np.float32)


def _levelled(values: Floats) -> Floats:
    """With the features at one scale, or a few large ones would make all units look alike."""
    return unit(unit(values), axis=0) if len(values) >= 8 else values


def _assign(few: Floats, many: Floats, least: float = 0.0) -> Indices:
    """A distinct row of `many` for each of `few`. The strongest claims win, and the rest try again."""
    partners = np.full(len(few), -1)
    for _ in range(8):
        waiting, free = np.flatnonzero(partners < 0), np.setdiff1d(np.arange(len(many)), partners)
        if not len(waiting):
            return partners
        best, scores, offered = [], [], many[free].T
        for start in range(0, len(waiting), _ROWS):
            cosines = np.abs(few[waiting[start : start + _ROWS]] @ offered)
            best.append(cosines.argmax(axis=1))
            scores.append(cosines.max(axis=1))
        strengths = np.concatenate(scores)
        order = np.argsort(-strengths, kind="stable")[: np.count_nonzero(strengths > least)]
        if not len(order):
            break
        taken, winners = np.unique(np.concatenate(best)[order], return_index=True)
        partners[waiting[order[winners]]] = free[taken]
    waiting, free = np.flatnonzero(partners < 0), np.setdiff1d(np.arange(len(many)), partners)
    partners[waiting] = free[: len(waiting)]
    return partners
