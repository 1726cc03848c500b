"""The power-law fit to the tail of a spectrum."""

import numpy as np
from numpy.typing import DTypeLike, NDArray

FLAT = 1e-5  # values within this share of the largest differ by rounding alone, and make no tail
_PROBES = np.linspace(0, 1, 24, endpoint=False)
_BATCH = 16


def fit_tail(sigma: NDArray[np.float64]) -> tuple[float, float, int]:
    """α, the Kolmogorov–Smirnov distance D and the tail's length, for λ = σ² and the λmin of least D.

    `sigma` is positive, descending and not `FLAT`. D at a few points of each tail is a lower bound on its
    D, so only the few candidates whose bound is under the best so far are evaluated in full.
    """
    logs = 2 * np.log(sigma[::-1])
    steps = logs[1:] - logs[:-1]
    first_of_its_value = np.concatenate([[True], steps > 0])
    starts = np.flatnonzero(first_of_its_value & (logs < logs[-1] - FLAT))
    counts = len(logs) - starts
    gaps = steps * np.arange(len(steps), 0, -1)
    exponents = counts / np.cumsum(gaps[::-1])[::-1][starts]  # α − 1

    def distance(which: NDArray[np.intp], ranks: NDArray[np.intp], dtype: DTypeLike) -> NDArray[np.float64]:
        """`ranks` has a column for each candidate."""
        start, count = starts[which], counts[which]
        above = np.exp((exponents[which] * (logs[start] - logs[start + ranks])).astype(dtype, copy=False))
        return np.abs(above + (ranks / count - 1)).max(axis=0)

    probed = (_PROBES[:, None] * counts).astype(np.intp)
    bounds = distance(np.arange(len(starts)), probed, np.float32) - 1e-6
    order = np.argsort(bounds)
    least, best = np.inf, 0
    for first in range(0, len(order), _BATCH):
        batch = order[first : first + _BATCH]
        if bounds[batch[0]] > least:
            break
        distances = distance(
            batch, np.minimum.outer(np.arange(counts[batch].max()), counts[batch] - 1), np.float64
        )
        least, best = min((least, best), (distances.min(), batch[distances.argmin()]))
    return 1 + float(exponents[best]), float(least), int(counts[best])
