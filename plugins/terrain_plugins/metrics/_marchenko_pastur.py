"""The Marchenko–Pastur law, which the squared singular values of a Gaussian matrix follow."""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from terrain import gaussian_spectra

EDGE_SIDE = 96
Floats = NDArray[np.float64]


@cache
def _law(ratio: float) -> tuple[Floats, Floats]:
    """Shares of the spectrum, counted from its top, and the singular value at each, over √(long side)."""
    angles = np.linspace(0, math.pi, 4097)
    squares = 1 + ratio + 2 * math.sqrt(ratio) * np.cos(angles)
    density = np.sin((angles[1:] + angles[:-1]) / 2) ** 2 / (squares[1:] + squares[:-1])
    return np.r_[0, np.cumsum(density)] / density.sum(), np.sqrt(np.abs(squares))


def quantiles(short: int, long: int) -> Floats:
    """The singular values that a Gaussian matrix tends to, descending, over √(long side)."""
    return np.interp((np.arange(short) + 0.5) / short, *_law(short / long))


@cache
def edge_over_median(ratio: float) -> float:
    shares, sigma = _law(ratio)
    return float(sigma[0] / np.interp(0.5, shares, sigma))


def gaussian_tails(short: int, long: int) -> Floats:
    """Many draws of the top third of a large Gaussian matrix's spectrum, where its fitted tail lies.

    α varies so much that its median needs more draws than large matrices can afford. But how far each
    singular value strays from its place under the law, counted in places, does not depend on the shape. So
    the strays are taken from small matrices: one's edge, and then the middles of others.
    """
    small = gaussian_spectra((EDGE_SIDE, EDGE_SIDE)) / math.sqrt(EDGE_SIDE)
    strays = _places(small, 1.0) * EDGE_SIDE - np.arange(EDGE_SIDE)
    top, count = EDGE_SIDE * 3 // 4, max(short // 3, EDGE_SIDE * 3 // 4)
    middles = [
        np.roll(strays, turn + 1, axis=0)[:, top // 3 : top] for turn in range(count // (top * 2 // 3))
    ]
    shares = (np.hstack([strays[:, :top], *middles])[:, :count] + np.arange(count)) / short
    law, sigma = _law(short / long)
    # The largest value may stray past the edge, where the law is mirrored.
    tails = np.interp(np.abs(shares), law, sigma)
    return -np.sort(-np.where(shares < 0, 2 * sigma[0] - tails, tails))


def _places(sigma: Floats, ratio: float) -> Floats:
    """The share of the law above each value; negative past the edge."""
    law, values = _law(ratio)
    return np.sign(values[0] - sigma) * np.interp(np.abs(values[0] - sigma), values[0] - values, law)
