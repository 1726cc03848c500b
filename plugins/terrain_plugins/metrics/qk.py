"""The geometry of queries against keys."""

import math
import sys
from collections.abc import Iterator

from terrain import Array, Attention, Statistic, Undefined, Value, metric, singular_values
from terrain_plugins.metrics._heads import (
    FUNCTIONAL,
    NO_HEADS,
    UNEQUAL,
    folds,
    head_values,
    require_weights,
    symmetry_chance,
)


@metric(
    "attention",
    positive_fraction=Statistic(
        "Share of positive eigenvalues in the paper's W_Q·W_Kᵀ, symmetrised",
        headline=6,
        unchanged_by=["order"],
    ),
    symmetry_deviation=Statistic("‖M−Mᵀ‖/‖M‖ for that M", unchanged_by=["order"]),
    symmetry=Statistic(
        "Symmetric share of the form that attention applies, W_Qᵀ·W_K", headline=5, unchanged_by=FUNCTIONAL
    ),
    positivity=Statistic(
        "Σλ/Σ|λ| of a head's form: near +1, tokens attend to their like", unchanged_by=FUNCTIONAL
    ),
    effective_rank=Statistic(
        "How many directions a head's form uses", relative=True, unchanged_by=FUNCTIONAL
    ),
)
def qk(block: Attention, *, folded: bool = True) -> Iterator[Value]:
    """Symmetry and sign of the query-key product, by layer and by head."""
    require_weights(block.q, block.k, "q")
    if not block.heads and block.q.shape[0] != block.k.shape[0]:
        raise Undefined(NO_HEADS)
    yield from of_the_paper(block)
    folded, note = folds(folded, block.q, block.k, "q")
    q, k = block.array("q", folded), block.array("k", folded)
    if q.shape[1] == k.shape[1]:
        yield Value("symmetry", symmetry(block, q, k), *symmetry_chance(*q.shape), note)
    else:
        yield Value("symmetry", note=UNEQUAL)
    if not block.heads:
        raise Undefined(NO_HEADS)
    k = repeated(block, k)
    q, k = (x.reshape(block.heads, -1, x.shape[1]) for x in (q, k))
    yield from head_values(block, q, k, "q", note, symmetry=True)


def by_group(block: Attention, rows: Array) -> Array:
    """The queries' rows as `[key heads, queries that share each, head size, columns]`."""
    groups = block.kv_heads or 1
    return rows.reshape(groups, block.q.shape[0] // block.k.shape[0], -1, rows.shape[1])


def summed(block: Attention, rows: Array) -> Array:
    """One row for each of the keys': the sum over the query heads that share it."""
    if len(rows) == block.k.shape[0]:
        return rows
    return block.xp.sum(by_group(block, rows), axis=1).reshape(-1, rows.shape[1])


def repeated(block: Attention, rows: Array) -> Array:
    """One row for each of the queries': the keys' rows, again for each query head that shares them."""
    if len(rows) == block.q.shape[0]:
        return rows
    heads = rows.reshape(block.kv_heads, -1, rows.shape[1])
    return block.xp.repeat(heads, block.q.shape[0] // len(rows), axis=0).reshape(-1, rows.shape[1])


def symmetry(block: Attention, q: Array, k: Array) -> float:
    """Of the whole layer's form. It is a ratio of two long sums, for which float32 products are ample."""
    xp, q = block.xp, summed(block, q)
    if block.q.single and block.k.single:
        q, k = (xp.astype(x, xp.float32) / math.sqrt(squared_norm(x) or 1) for x in (q, k))
    form = q.mT @ k
    mirrored, whole = (xp.sum(block.q.double(xp.vecdot(form, other))) for other in (form.mT, form))
    return 0.5 + 0.5 * float(mirrored) / (float(whole) or math.nan)


def of_the_paper(block: Attention) -> Iterator[Value]:
    """The paper's two statistics, which are of the stored weights."""
    n, keys = block.q.shape[0], block.k.shape[0]
    width = min(block.q.shape[1], block.k.shape[1])
    note = None if block.q.shape[1] == block.k.shape[1] else f"truncated to the first {width} input columns"

    shared = block.array("q")[:, :width] @ block.array("k")[:, :width].mT  # M, less its repeated columns
    size = squared_norm(shared) * n / keys
    if not size:
        raise Undefined("the product of Q and K is zero")
    core = summed(block, shared)
    # Past twice the rank of either factor, and at the limit of float64, eigenvalues are rounding zeros.
    rank, zero = 2 * min(block.q.rank, block.k.rank, width), n * sys.float_info.epsilon * math.sqrt(size)
    if rank == 2 * keys <= n and pairs_up(block, shared, core):
        positive = negative = keys
        deviation = 2 - 2 * float(block.xp.sum(core * core.mT)) / size
    else:
        m = repeated(block, shared.mT).mT
        del shared, core
        symmetric = m + m.mT
        m *= 2
        m -= symmetric  # M − Mᵀ, without a second transpose
        deviation = squared_norm(m) / size
        del m
        positive, negative = block.backend.signs(symmetric, rank, zero)
    grouped = "0.5 by algebra, since query heads share keys" if keys < n else None
    spread = math.sqrt(math.log(n) / math.pi**2 + 0.2) / n
    notes = "; ".join(filter(None, [note, grouped])) or None
    yield Value("positive_fraction", positive / (positive + negative or math.nan), 0.5, spread, notes)
    yield Value("symmetry_deviation", math.sqrt(max(deviation, 0)), math.sqrt(2 - 2 / n), 1 / n, note)


def pairs_up(block: Attention, shared: Array, core: Array) -> bool:
    """M + Mᵀ = A·Rᵀ + R·Aᵀ, where R repeats keys. If [A R] has full rank, half of its signs are positive."""
    apart = shared - repeated(block, core) * (len(core) / len(shared))
    return bool(singular_values(apart)[-1] > 1e-7 * math.sqrt(squared_norm(shared)))


def squared_norm(matrix: Array) -> float:
    flat = matrix.reshape(-1)
    return float(flat @ flat)
