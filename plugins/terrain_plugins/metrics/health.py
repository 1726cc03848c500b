"""Signs of a broken tensor."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from terrain import Matrix, Statistic, Undefined, Value, metric

IDLE = 0.01  # of the usual norm
NO_NAN = "all are infinite, and none is NaN"
FILLER = "most repeat one and the same row"


@metric(
    "tensor",
    nonfinite=Statistic("Count of NaN and infinite values", 0, headline=1, unchanged_by=["order"]),
    max_abs=Statistic("The largest finite magnitude", unchanged_by=["order"]),
    rms=Statistic("The root mean square of the values", unchanged_by=["order", "rotation"]),
    peak=Statistic("The largest magnitude, in units of a usual neuron's rms"),
    idle_rows=Statistic("Share of neurons with under 1% of a usual neuron's norm", 0),
    idle_columns=Statistic("Share of inputs with under 1% of a usual input's norm", 0),
    zero_lines=Statistic("Count of neurons and inputs whose weights are exactly zero", 0),
    zero_run=Statistic("Share of the rows, or of a vector's values, in the longest run of exact zeros", 0),
    zero_column_run=Statistic("The same for the columns", 0),
    minimum=Statistic("A vector's smallest value", unchanged_by=["order"]),
    duplicate_rows=Statistic("Share of rows that repeat an earlier one", 0, headline=1),
)
def health(w: Matrix) -> Iterator[Value]:
    """NaN, scale, outliers, and idle or repeated rows, in one pass over every stored tensor."""
    xp, broken, largest = w.xp, 0, w.max_abs
    note = NO_NAN if math.isinf(largest) else None
    if not w.finite:
        broken = sum(int(xp.count_nonzero(~xp.isfinite(block))) for block in w.blocks())
        largest = max(float(xp.max(xp.where(xp.isfinite(block), xp.abs(block), 0.0))) for block in w.blocks())
    yield Value("nonfinite", broken, 0, 0, note)
    yield Value("max_abs", largest)
    if w.weight.is_product:
        yield Value("duplicate_rows", note="heads may share rows of a product; its factors are checked")
    elif not w.is_vector:
        repeats, of_one = repeated_rows(w)
        filler = FILLER if of_one > max(1, len(repeats) / 2) else None
        yield Value("duplicate_rows", len(repeats) / w.shape[0], 0, 0, filler, values=repeats)
    if broken:
        raise Undefined("there are NaN or infinite values")
    yield Value("rms", w.rms)
    typical = usual(w.column_norms) if w.is_vector else usual(w.row_norms) / math.sqrt(w.shape[1])
    yield Value("peak", largest / typical) if typical else Value("peak", note="all values are zero")
    if w.is_vector:
        yield Value("zero_run", zero_run(w.column_norms), 0, 0)
        yield Value("minimum", min(float(xp.min(block)) for block in w.blocks()))
        return
    rows, columns = w.row_norms, w.column_norms
    yield Value("zero_run", zero_run(rows), 0, 0)
    yield Value("minimum", note="it is taken of vectors only")
    yield Value("zero_column_run", zero_run(columns), 0, 0)
    for name, norms in (("idle_rows", rows), ("idle_columns", columns)):
        idle = np.flatnonzero(norms <= IDLE * usual(norms))
        yield Value(name, len(idle) / len(norms), 0, 0, values=idle)
    yield Value("zero_lines", int(np.count_nonzero(rows == 0) + np.count_nonzero(columns == 0)), 0, 0)


def usual(norms: NDArray[np.float64]) -> float:
    """The upper decile of those that are not zero, which neither a few huge ones nor many dead ones move."""
    alive = norms[norms > 0]
    index = int(0.9 * (len(alive) - 1))
    return float(np.partition(alive, index)[index]) if len(alive) else 0.0


def zero_run(norms: NDArray[np.float64]) -> float:
    alive = np.flatnonzero(norms)
    if len(alive) == len(norms):
        return 0.0
    gaps = np.diff(alive, prepend=-1, append=len(norms)) - 1
    return int(gaps.max()) / len(norms)


def repeated_rows(w: Matrix) -> tuple[list[int], int]:
    """Those rows, and the most repeats that any one row has.

    Equal rows have equal norms, so only rows that share their norm are read and hashed.
    """
    norms = w.row_norms
    order = np.argsort(norms)
    close = np.diff(norms[order]) <= 1e-13 * norms[order][1:]
    if not close.any():
        return [], 0
    suspect = np.zeros(len(norms), bool)
    suspect[order[1:][close]] = suspect[order[:-1][close]] = True
    seen, repeats = Counter[bytes](), []
    for rows in w.row_ranges():
        if suspect[rows].any():
            block = w.backend.get(w.row_block(rows))
            for index in np.flatnonzero(suspect[rows]):
                key = hashlib.blake2b((block[index] + 0).tobytes(), digest_size=16).digest()  # −0 becomes 0
                if key in seen:
                    repeats.append(rows.start + int(index))
                seen[key] += 1
    return repeats, max(seen.values()) - 1
