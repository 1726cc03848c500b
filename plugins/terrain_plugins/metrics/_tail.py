"""The power-law fit to the tail of a spectrum."""

import numpy as np
from numpy.typing import NDArray

_PROBES = np.linspace(0, 1, 24, endpoint=False)
_BATCH = 16


def fit_tail(sigma: NDArray[np.float64]) -> tuple[float, float, int]:
    """α, the Kolmogorov–Smirnov distance D and the tail's length, for λ = σ² and the λmin of least D.

    `sigma` is positive, descending and not constant. D at a few points of each tail is a lower bound on its
    D, so only the few candidates whose bound is under the best so far are evaluated in full.
    """
    logs = 2 * np.log(sigma[::-1])
    steps = logs[1:] - logs[:-1]
    first_of_its_value = np.concatenate([[True], steps > 0])
    starts = np.flatnonzero(first_of_its_value & (logs < logs[-1]))
    counts = len(logs) - starts
    gaps = steps * np.arange(len(steps), 0, -1)
    exponents = counts / np.cumsum(gaps[::-1])[::-1][starts]  # α − 1

    def distance(which: NDArray[np.intp], ranks: NDArray[np.intp]) -> NDArray[np.float64]:
        start, count = starts[which, None], counts[which, None]
        ranks = np.minimum(ranks, count - 1)
        fitted = -np.expm1(-exponents[which, None] * (logs[start + ranks] - logs[start]))
        return np.abs(ranks / count - fitted).max(axis=1)

    bounds = distance(np.arange(len(starts)), (_PROBES * counts[:, None]).astype(np.intp))
    order = np.argsort(bounds)
    least, best = np.inf, 0
    for first in range(0, len(order), _BATCH):
        batch = order[first : first + _BATCH]
        if bounds[batch[0]] > least:
            break
        distances = distance(batch, np.arange(counts[batch].max()))
        least, best = min((least, best), (distances.min(), batch[distances.argmin()]))
    return 1 + float(exponents[best]), float(least), int(counts[best])
