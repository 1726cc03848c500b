"""What changed from one checkpoint to another."""

import math
from collections.abc import Iterator

from terrain import Difference, Matrix, Statistic, Undefined, Value, effective_rank, metric

SMALLEST_STEP = {"float16": 2.0**-24, "float8_e4m3fn": 2.0**-9, "float8_e5m2": 2.0**-16}
RAW_COSINE = Statistic("Cosine of the flattened matrices")


@metric(
    "tensor_pair",
    relative_change=Statistic("‖B−A‖/‖A‖", headline=6),
    changed_share=Statistic("Share of values that differ by more than a change of type explains"),
    rank=Statistic(
        "Rank of B−A above the weights' rounding noise: a merged LoRA has a low one", relative=True
    ),
    effective_rank=Statistic("How many directions B−A uses, by entropy", relative=True),
)
def delta(a: Matrix, b: Matrix) -> Iterator[Value]:
    """The size and the rank of the difference."""
    if a.shape != b.shape:
        raise Undefined(f"the shapes differ: {list(a.shape)} and {list(b.shape)}")
    changed = count_changed(a, b)
    yield Value("changed_share", changed / a.size)
    if not (a.finite and b.finite):
        if not changed:
            yield Value("relative_change", 0, note="the same values, NaN or infinite ones included")
        raise Undefined("there are NaN or infinite values")
    change = Difference(b, a)
    size = change.norm
    if size and not a.norm:
        raise Undefined("the first tensor is all zeros, and the second is not")
    if a.is_vector or not (a.norm and b.norm):
        yield Value("relative_change", size and size / a.norm)
        return
    # Unrelated matrices are at right angles, to within a cosine of 1/√size.
    chance, spread = math.hypot(a.norm, b.norm) / a.norm, 1 / math.sqrt(a.size)
    yield Value("relative_change", size / a.norm, chance, spread * b.norm / (a.norm * chance))
    cosine = (a.norm**2 + b.norm**2 - size**2) / (2 * a.norm * b.norm)
    if size and RAW_COSINE.beyond(cosine, 0, spread) < 1:
        raise Undefined("the two matrices are not related")
    rank = change.rank if size else 0
    yield Value("rank", rank, min(a.shape), 0)
    if not rank:
        raise Undefined("any change is within rounding noise")
    yield Value("effective_rank", effective_rank(change.singular_values[:rank]))


def count_changed(a: Matrix, b: Matrix) -> int:
    """Values that differ. Between two types, a value and its rounding to the coarser are the same."""
    xp, types = a.xp, {w.weight.stored.dtype: w.weight.stored.roundoff or 0.0 for w in (a, b)}
    # Near zero, a type's steps stop shrinking.
    floor = max(SMALLEST_STEP.get(name, 0.0) for name in types)
    same = 0
    for x, y in zip(a.blocks(), b.blocks(), strict=True):
        equal = x == y
        if len(types) > 1:
            error = max(types.values()) * xp.minimum(xp.abs(x), xp.abs(y))
            equal |= xp.abs(x - y) <= xp.clip(error, floor, None)
        if not (a.finite and b.finite):
            equal |= xp.isnan(x) & xp.isnan(y)
        same += int(xp.count_nonzero(equal))
    return a.size - same
