"""The geometry of queries against keys."""

import math
import sys
from collections.abc import Iterator
from typing import Any

from terrain import Attention, Statistic, Undefined, Value, metric
from terrain_plugins.metrics._heads import NO_HEADS, UNEQUAL, head_values, require_weights, symmetry_spread


@metric(
    "attention",
    positive_fraction=Statistic(
        "Share of positive eigenvalues in the paper's W_Q·W_Kᵀ, symmetrised", headline=6
    ),
    symmetry_deviation=Statistic("‖M−Mᵀ‖/‖M‖ for that M"),
    symmetry=Statistic("Symmetric share of the form that attention applies, W_Qᵀ·W_K", headline=5),
    positivity=Statistic("Σλ/Σ|λ| of a head's form: near +1, tokens attend to their like"),
    effective_rank=Statistic("How many directions a head's form uses", relative=True),
)
def qk(block: Attention) -> Iterator[Value]:
    """Symmetry and sign of the query-key product, by layer and by head."""
    require_weights(block.q, block.k, "q")
    if block.heads:
        q, k = block.by_head("q"), block.by_head("k")
        yield from whole_layer(block, q.reshape(-1, q.shape[2]), k.reshape(-1, k.shape[2]))
        yield from head_values(block, q, k, "q", symmetry=True)
        return
    if block.q.shape[0] == block.k.shape[0]:
        yield from whole_layer(block, block.q.array, block.k.array)
    raise Undefined(NO_HEADS)


def whole_layer(block: Attention, q: Any, k: Any) -> Iterator[Value]:
    n = q.shape[0]
    width = min(q.shape[1], k.shape[1])
    square = q.shape[1] == k.shape[1]
    note = None if square else f"truncated to the first {width} input columns"

    m = q[:, :width] @ k[:, :width].mT
    size = squared_norm(m)
    if not size:
        raise Undefined("the product of Q and K is zero")
    symmetric = m + m.mT
    m *= 2
    m -= symmetric  # M − Mᵀ, without a second transpose
    deviation = squared_norm(m) / size
    del m

    # Past twice the rank of either factor, and at the limit of float64, eigenvalues are rounding zeros.
    rank, zero = 2 * min(block.q.rank, block.k.rank, width), n * sys.float_info.epsilon * math.sqrt(size)
    positive, negative = block.backend.signs(symmetric, rank, zero)
    del symmetric
    grouped = "0.5 by algebra, since query heads share keys" if block.k.shape[0] < n else None
    spread = math.sqrt(math.log(n) / math.pi**2 + 0.2) / n
    notes = "; ".join(filter(None, [note, grouped])) or None
    yield Value("positive_fraction", positive / (positive + negative or math.nan), 0.5, spread, notes)
    yield Value("symmetry_deviation", math.sqrt(deviation), math.sqrt(2), 1 / n, note)

    if square:  # tr(B²) = tr(M²) for B = QᵀK
        symmetry = 0.5 + 0.5 * size * (1 - deviation / 2) / (squared_norm(q.mT @ k) or math.nan)
        yield Value("symmetry", symmetry, 0.5, symmetry_spread(n, width))
    else:
        yield Value("symmetry", note=UNEQUAL)


def squared_norm(matrix: Any) -> float:
    flat = matrix.reshape(-1)
    return float(flat @ flat)
