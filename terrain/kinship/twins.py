"""Tell two trainings from one seed from a model and its descendant.

Both pairs have weights in common. A descendant also keeps what its ancestor had learned, whereas twins share the
random start, and only as much of the learning as that start decides.
"""

import math
from collections.abc import Iterator
from itertools import islice
from statistics import median
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from terrain.checkpoint.tensors import Floats
from terrain.kinship.evidence import Evidence
from terrain.kinship.fingerprint import Fingerprint
from terrain.kinship.sampling import cosine
from terrain.kinship.transforms import Transform
from terrain.kinship.units import FEWEST

# Shares of the less trained model's learning that the other has too. docs/lineage.md has what trainings give.
_INHERITED, _APART = 0.85, 0.6
_LOPSIDED = 1.5  # times as far as the other's, that one model's gains have moved
_YOUNG = 0.1  # how far the gains are from 1, in rms, while the initialisation may still dominate the matrices
_SAMPLE = 16  # gains or matrices
_SPREADS = 5
_KNOWN = WeakKeyDictionary[Fingerprint, bool]()  # a zoo asks of each model as often as it has relatives


class Twins(NamedTuple):
    """Two models whose likeness may be just their initialisation. If not `sure`, the weights cannot tell."""

    sure: bool
    evidence: Evidence


def twins(a: Fingerprint, b: Fingerprint, stream: Transform | None = None) -> Twins | None:
    """Of two models that are alike, and the order of their `stream`. None if more than a start joins them."""
    if a.flat.shapes != b.flat.shapes or (a.run and a.run == b.run) or not (_is_young(a) and _is_young(b)):
        return None
    trained = _trained_gains(a, b)
    if stream and stream.descents:
        trained = _in_one_order(trained, stream)
    matrices = _matrices(a, b)
    cosines = [cosine(x, y) for x, y in matrices]
    in_place = bool(cosines) and np.quantile(cosines, 0.15) > 0.15
    evidence = Evidence(statistic="median cosine of the matrices", value=median(cosines or [0]), chance=0.0)
    kept, gap = _kept_of_gains(trained) if trained else (_kept_of_structure(matrices), 1.0)
    # Where one model has learned far more, its later learning blurs the slope, and wears away the earlier.
    lopsided = gap > _LOPSIDED
    inherited = kept >= (1 if lopsided else _INHERITED)
    if not in_place and a.table and b.table and _trained_gains(a, b):
        # Behind a disguise only the gains can tell, and a rotation has folded those away.
        is_shown = inherited and trained and all(np.ptp(x) and np.ptp(y) for x, y in trained)
        return None if is_shown else Twins(False, evidence)
    if inherited:
        return None
    # Noise, rounding and pruning change a model too, but they leave no structure.
    if not in_place or _structure([x - y for x, y in matrices]) * math.sqrt(len(matrices)) < _SPREADS:
        return None
    # Long training wears away the start along with the learning, so the start explains only a greater likeness.
    sure = not lopsided and kept < min(_APART, median(cosines))
    return Twins(sure, evidence)


def may_be_ancestor(a: Fingerprint, b: Fingerprint) -> bool:
    """One has trained so little beside the other that, as its ancestor, it would have left only their start."""
    moves = [[float(np.std(gain)) for gain in pair] for pair in _trained_gains(a, b)]
    if not moves:
        return False
    least, most = sorted(np.median(moves, axis=0))
    return bool(least < _YOUNG and most > _LOPSIDED * least)


def _in_one_order(gains: list[tuple[Floats, Floats]], stream: Transform) -> list[tuple[Floats, Floats]]:
    """The dimensions that both samples hold."""
    held = ((x, y, (stream.a < len(x)) & (stream.b < len(y))) for x, y in gains)
    return [(x[stream.a[both]], y[stream.b[both]]) for x, y, both in held if both.sum() >= 2 * FEWEST]


def _is_young(model: Fingerprint) -> bool:
    """It has learned something, but so little that its start may still dominate."""
    if model not in _KNOWN:
        if gains := [gain for gain, _ in _trained_gains(model, model)]:
            # Not half of them, since a batch norm's variances are positive too.
            _KNOWN[model] = 3 * sum(map(_near_one, gains)) >= len(gains)
        else:
            matrices = [values for values, _ in _matrices(model, model)]
            _KNOWN[model] = bool(matrices) and _structure(matrices) >= 3
    return _KNOWN[model]


def _near_one(gain: Floats) -> bool:
    return float(np.square(gain - 1).mean()) < _YOUNG**2


def _trained_gains(a: Fingerprint, b: Fingerprint) -> list[tuple[Floats, Floats]]:
    return [(x, y) for x, y in islice(_gains(a, b), _SAMPLE) if x.min() < x.max() or y.min() < y.max()]


def _gains(a: Fingerprint, b: Fingerprint) -> Iterator[tuple[Floats, Floats]]:
    """The vectors that are positive throughout. They start at 1, so all their variation was learned."""
    for address, mine in a.corners.items():
        theirs = None if mine.is_matrix else b.corners.get(address)
        if theirs and theirs.shape == mine.shape and mine.values.size >= FEWEST and mine.values.min() > 0:
            yield mine.values[0], theirs.values[0]


def _kept_of_gains(gains: list[tuple[Floats, Floats]]) -> tuple[float, float]:
    """The slope of one model's gains on those that have moved less, and how many times as far they have moved.

    The slope is 1 if the one was trained on from the other.
    """
    slopes, gaps = [], []
    for mine, theirs in gains:
        if _near_one(mine) and _near_one(theirs):
            both = np.stack([mine, theirs])
            both -= both.mean(axis=1, keepdims=True)
            gram = both @ both.T
            least, most = sorted(gram.diagonal().tolist())
            # A gain that has not moved is the start itself.
            slopes.append(float(gram[0, 1]) / least if least else 1.0)
            gaps.append(math.sqrt(most / least) if least else 1.0)
    return (median(slopes), median(gaps)) if slopes else (1.0, 1.0)


def _kept_of_structure(matrices: list[tuple[Floats, Floats]]) -> float:
    """The same slope where no gains were trained, from the squared size of what is not random in the matrices."""
    slopes = []
    for x, y in matrices:
        mine, theirs, apart = (math.sqrt(abs(_cycles(each))) for each in (x, y, x - y))
        slopes.append((mine + theirs - apart) / (2 * min(mine, theirs) or 1))
    return median(slopes or [1.0])


def _matrices(a: Fingerprint, b: Fingerprint) -> list[tuple[Floats, Floats]]:
    shared = [
        at for at, corner in a.matrices.items() if at in b.matrices and min(corner.values.shape) >= FEWEST
    ]
    chosen = shared[:: max(1, len(shared) // _SAMPLE)]
    return [(a.matrices[at].values, b.matrices[at].values) for at in chosen]


def _structure(matrices: list[Floats]) -> float:
    """How far the median matrix is from one with independent values, in standard deviations of those."""
    spreads = (2 * each.size * float(np.square(each).mean(dtype=np.float64)) ** 2 for each in matrices)
    return median(
        _cycles(each) / spread if spread else 0.0 for each, spread in zip(matrices, spreads, strict=True)
    )


def _cycles(values: Floats) -> float:
    """The sum of the singular values' fourth powers, less all that independent values of any law would give."""
    values = values.astype(np.float64)
    squares = np.square(values)
    lines = sum(np.square(squares.sum(axis=axis)).sum() for axis in (0, 1))
    return float(np.square(values @ values.T).sum() - lines + np.square(squares).sum())
