"""Two fine-tunes' changes from their base, as people who merge models need them."""

import math
from collections.abc import Iterator

from terrain import Difference, Matrix, Statistic, Undefined, Value, metric


@metric(
    "merge",
    cosine=Statistic("Cosine of A−BASE with B−BASE: below 0, a merge cancels them", headline=13),
    sign_agreement=Statistic("Share of values that moved the same way, where both moved", headline=12),
    size_a=Statistic("‖A−BASE‖/‖BASE‖", headline=11),
    size_b=Statistic("‖B−BASE‖/‖BASE‖", headline=10),
)
def merge(a: Matrix, b: Matrix, base: Matrix) -> Iterator[Value]:
    """With --base: the size, cosine and sign agreement of two changes."""
    if not a.shape == b.shape == base.shape:
        raise Undefined("the three shapes differ")
    if not (a.finite and b.finite and base.finite):
        raise Undefined("there are NaN or infinite values")
    xp, first, second = a.xp, Difference(a, base), Difference(b, base)
    for name, change in (("size_a", first), ("size_b", second)):
        yield Value(name, change.norm / base.norm) if base.norm else Value(name, note="the base is all zeros")
    if not (first.norm and second.norm):
        raise Undefined("one of the two is the same as the base")
    yield Value("cosine", first.inner(second) / (first.norm * second.norm), 0, 1 / math.sqrt(a.size))
    alike = moved = 0
    for x, y in zip(first.blocks(), second.blocks(), strict=True):
        product = x * y
        alike += int(xp.count_nonzero(product > 0))
        moved += int(xp.count_nonzero(product))
    if not moved:
        raise Undefined("no value moved in both")
    yield Value("sign_agreement", alike / moved, 0.5, 0.5 / math.sqrt(moved))
