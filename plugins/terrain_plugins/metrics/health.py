"""Signs of a broken tensor."""

import hashlib
from collections.abc import Iterator

import numpy as np

from terrain import Matrix, Statistic, Value, metric


@metric(
    "tensor",
    nonfinite=Statistic("Count of NaN and infinite values", 0, headline=1),
    max_abs=Statistic("The largest finite magnitude"),
    duplicate_rows=Statistic("Share of rows that repeat an earlier one", 0, headline=1),
)
def health(w: Matrix) -> Iterator[Value]:
    """NaN, infinities, the largest value and repeated rows, in every stored tensor."""
    xp, broken, largest = w.xp, 0, w.max_abs
    if not w.finite:
        broken = sum(int(xp.count_nonzero(~xp.isfinite(block))) for block in w.blocks())
        largest = max(float(xp.max(xp.where(xp.isfinite(block), xp.abs(block), 0.0))) for block in w.blocks())
    yield Value("nonfinite", broken, 0, 0)
    yield Value("max_abs", largest)
    if not w.is_vector:
        repeats = repeated_rows(w)
        yield Value("duplicate_rows", len(repeats) / w.shape[0], 0, 0, values=repeats)


def repeated_rows(w: Matrix) -> list[int]:
    """Equal rows have equal norms, so only rows that share their norm are read and hashed."""
    norms = w.row_norms
    order = np.argsort(norms)
    close = np.diff(norms[order]) <= 1e-13 * norms[order][1:]
    suspect = np.zeros(len(norms), bool)
    suspect[order[1:][close]] = suspect[order[:-1][close]] = True
    seen, repeats = set(), []
    for rows in w.row_ranges():
        if suspect[rows].any():
            block = w.backend.get(w.row_block(rows))
            for index in np.flatnonzero(suspect[rows]):
                key = hashlib.blake2b((block[index] + 0).tobytes(), digest_size=16).digest()  # −0 becomes 0
                if key in seen:
                    repeats.append(rows.start + int(index))
                seen.add(key)
    return repeats
