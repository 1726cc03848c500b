"""What changed from one checkpoint to another."""

import math
from collections.abc import Iterator

from terrain import Array, Difference, Matrix, Statistic, Undefined, Value, effective_rank, metric

PLAIN_TYPES = {"float64", "float32", "float16", "bfloat16"}  # any other is a quantised one
HALF_STEP, HALF_NORMAL = 2.0**-24, 2.0**-14  # float16's smallest step, and where its steps stop shrinking
COARSEST = 2.0**-8  # bfloat16's roundoff
RAW_COSINE = Statistic("Cosine of the flattened matrices")


@metric(
    "tensor_pair",
    relative_change=Statistic("‖B−A‖/‖A‖", headline=6),
    changed_share=Statistic("Share of values that differ by more than a change of type explains"),
    norm_ratio=Statistic("‖B‖/‖A‖", relative=True),
    largest_step=Statistic("The largest relative difference of one value, where all could be rounding"),
    quantisation_error=Statistic("‖B−A‖ over the finer one's norm; chance is the coarser type's precision"),
    rank=Statistic(
        "Rank of B−A above the weights' rounding noise: a merged LoRA has a low one", relative=True
    ),
    effective_rank=Statistic("How many directions B−A uses, by entropy", relative=True),
)
def delta(a: Matrix, b: Matrix, *, decompose: bool = True) -> Iterator[Value]:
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
    same_type = a.weight.stored.dtype == b.weight.stored.dtype
    size = 0.0 if same_type and not changed else change.norm
    if size and not a.norm:
        raise Undefined("the first tensor is all zeros, and the second is not")
    yield Value("norm_ratio", b.norm / a.norm if a.norm else 1.0)
    if 0 < size <= COARSEST * a.norm:
        yield Value("largest_step", largest_step(a, b))
    else:
        yield from nulls("the change is none, or too large for rounding", "largest_step")
    fine, coarse = sorted((a, b), key=lambda w: w.weight.stored.roundoff or 0.0)
    if fine.norm and not same_type and coarse.weight.stored.dtype not in PLAIN_TYPES:
        yield Value("quantisation_error", size / fine.norm, coarse.weight.stored.roundoff, 0)
    else:
        yield from nulls("neither is a quantised form of the other", "quantisation_error")
    if a.is_vector or not a.norm:
        yield Value("relative_change", size and size / a.norm)
        return
    # Unrelated matrices are at right angles, to within a cosine of 1/√size.
    chance, spread = math.hypot(a.norm, b.norm) / a.norm, 1 / math.sqrt(a.size)
    yield Value("relative_change", size / a.norm, chance, spread * b.norm / (a.norm * chance))
    if not (decompose and b.norm):
        return
    cosine = (a.norm**2 + b.norm**2 - size**2) / (2 * a.norm * b.norm)
    if size and RAW_COSINE.beyond(cosine, 0, spread) < 1:
        yield from nulls("the two matrices are not related", "rank", "effective_rank")
        return
    rank = change.rank if size else 0
    yield Value("rank", rank, min(a.shape), 0)
    if rank:
        yield Value("effective_rank", effective_rank(change.singular_values[:rank]))
    else:
        yield from nulls("any change is within rounding noise", "effective_rank")


def nulls(reason: str, *statistics: str) -> Iterator[Value]:
    return (Value(statistic, note=reason) for statistic in statistics)


def count_changed(a: Matrix, b: Matrix) -> int:
    """Values that differ. Between two plain types, a value and its rounding to the coarser are the same."""
    xp, types = a.xp, {w.weight.stored.dtype: w.weight.stored.roundoff or 0.0 for w in (a, b)}
    rounded = len(types) > 1 and types.keys() <= PLAIN_TYPES
    # Two programs that merge the same adapter may differ in the last bits.
    leeway = max(w.weight.stored.leeway for w in (a, b)) if a.finite and b.finite else 0.0
    same = 0
    for x, y in paired_blocks(a, b):
        equal = x == y
        if rounded or leeway:
            error = (leeway + rounded * max(types.values())) * xp.minimum(xp.abs(x), xp.abs(y))
            error = error + leeway * a.norm / math.sqrt(a.size) if leeway else error
            equal |= xp.abs(x - y) <= xp.clip(error, HALF_STEP if "float16" in types else 0.0, None)
        if not (a.finite and b.finite):
            equal |= xp.isnan(x) & xp.isnan(y)
        same += int(xp.count_nonzero(equal))
    return a.size - same


def largest_step(a: Matrix, b: Matrix) -> float:
    xp = a.xp
    steps = (xp.abs(x - y) / xp.clip(xp.abs(x), HALF_NORMAL, None) for x, y in paired_blocks(a, b))
    return max(float(xp.max(step)) for step in steps)


def paired_blocks(a: Matrix, b: Matrix) -> Iterator[tuple[Array, Array]]:
    return zip(a.blocks(), b.blocks(), strict=True)
