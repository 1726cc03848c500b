"""What changed from one checkpoint to another."""

import math
from collections.abc import Iterator

from terrain import Difference, Matrix, Statistic, Undefined, Value, effective_rank, metric

RAW_COSINE = Statistic("Cosine of the flattened matrices")


@metric(
    "tensor_pair",
    relative_change=Statistic("‖B−A‖/‖A‖", headline=6),
    rank=Statistic(
        "Rank of B−A above the weights' rounding noise: a merged LoRA has a low one", relative=True
    ),
    effective_rank=Statistic("How many directions B−A uses, by entropy", relative=True),
)
def delta(a: Matrix, b: Matrix) -> Iterator[Value]:
    """The size and the rank of the difference."""
    if a.shape != b.shape:
        raise Undefined(f"the shapes differ: {list(a.shape)} and {list(b.shape)}")
    if not (a.finite and b.finite):
        if same_values(a, b):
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


def same_values(a: Matrix, b: Matrix) -> bool:
    xp = a.xp
    pairs = zip(a.blocks(), b.blocks(), strict=True)
    return all(bool(xp.all((x == y) | (xp.isnan(x) & xp.isnan(y)))) for x, y in pairs)
