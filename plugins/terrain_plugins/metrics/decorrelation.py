"""How much a matrix resembles the one with its role in the layer before."""

import math
from collections.abc import Iterator

from terrain import Matrix, Statistic, Undefined, Value, metric


@metric(
    "layers",
    cosine=Statistic("Cosine with the layer before, the paper's measure: blind to a change of neuron order"),
    gram_cosine=Statistic("The same for the residual stream's Gram matrices, in any order", headline=6),
)
def decorrelation(w: Matrix, previous: Matrix | None) -> Iterator[Value]:
    """Likeness to the same role in the layer before."""
    if previous is None:
        return
    if previous.weight.shape != w.weight.shape:
        raise Undefined("the layer before has another shape")
    if not previous.finite:
        raise Undefined(f"{previous.weight.key} has NaN or infinite values")
    if not (w.max_abs and previous.max_abs):
        raise Undefined("one of the two matrices is all zeros")
    yield Value("cosine", w.inner(previous) / (w.norm * previous.norm), 0, 1 / math.sqrt(w.size))

    side = w.residual_side
    n = w.side_length(side)

    def centred(a: Matrix, b: Matrix) -> float:
        """Of the Gram matrices at unit trace, each less its mean diagonal times the identity."""
        return a.gram_inner(b, side) / (a.norm * b.norm) ** 2 - 1 / n

    spreads = centred(w, w), centred(previous, previous)
    if min(spreads) < 1e-10 / n:
        raise Undefined("a Gram matrix is a multiple of the identity")
    cosine = centred(w, previous) / math.sqrt(math.prod(spreads))
    yield Value("gram_cosine", cosine, 0, 1 / math.sqrt(n * (n + 1) / 2 - 1))
