"""Volumes of 4-simplices on random rows, and how much they vary. Torch tensors keep their gradients."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from terrain.algebra.backend import Array, namespace

VERTICES = 5
_WIDEST = 1e6


def draw_simplices(rows: int, samples: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """Choose the corners of random 4-simplices.

    Args:
        rows: How many points there are; at least five.
        samples: How many simplices to draw.
        rng: The source of randomness.

    Returns:
        `[samples, 5]` indices, distinct within each sample.

    Example:
        >>> sorted(terrain.draw_simplices(5, 1, np.random.default_rng(0))[0].tolist())
        [0, 1, 2, 3, 4]
    """
    if rows < VERTICES:
        raise ValueError(f"a pentachoron needs {VERTICES} points, and there are {rows}")
    picks = np.asfortranarray(rng.integers(rows - np.arange(VERTICES), size=(samples, VERTICES)))
    for later in range(VERTICES - 1, 0, -1):  # a pick counts only the rows that the one before it left
        picks[:, later:] += picks[:, later:] >= picks[:, later - 1 : later]
    return np.ascontiguousarray(picks)


def simplex_volumes(grams: Array) -> Array:
    """Find the volumes of 4-simplices: V² = det(E·Eᵀ)/4!² for the edges E.

    Args:
        grams: `[..., 5, 5]`, the products of each one's corners.

    Returns:
        A volume for each; 0 for a flat one.

    Example:
        >>> print((24 * terrain.simplex_volumes(np.diag([0.0, 1, 1, 1, 1]))).round(6))
        1.0
    """
    xp = namespace(grams)
    origin = [grams[..., 0, i] - grams[..., 0, 0] / 2 for i in range(VERTICES)]
    e = {
        (i, j): grams[..., i, j] - origin[i] - origin[j]
        for i in range(1, VERTICES)
        for j in range(i, VERTICES)
    }
    e |= {(j, i): entry for (i, j), entry in e.items()}

    def minor(top: int, i: int, j: int) -> Array:
        return e[top, i] * e[top + 1, j] - e[top, j] * e[top + 1, i]

    # Laplace's expansion, for all samples at once: LAPACK takes three times as long over so many small ones.
    splits = [(1, 2, 3, 4), (1, 3, 4, 2), (1, 4, 2, 3), (2, 3, 1, 4), (2, 4, 3, 1), (3, 4, 1, 2)]
    squared: Array = sum(minor(1, a, b) * minor(3, c, d) for a, b, c, d in splits) / math.factorial(4) ** 2
    solid = squared > 0  # the root has no gradient at a flat simplex
    return xp.where(solid, xp.sqrt(xp.where(solid, squared, 1.0)), 0.0)


def pentachoron_volumes(points: Array, samples: int = 1000, seed: int = 0) -> Array:
    """Measure 4-simplices whose corners are five distinct random rows.

    Args:
        points: `[rows, width]`, in NumPy or torch.
        samples: How many simplices.
        seed: For the choice of rows.

    Returns:
        Their volumes, in float64.

    Example:
        >>> terrain.pentachoron_volumes(np.eye(8), samples=3).shape
        (3,)
    """
    xp = namespace(points)
    picks = draw_simplices(points.shape[0], samples, np.random.default_rng(seed))
    vertices = xp.astype(points[xp.asarray(picks, device=points.device)], xp.float64)
    return simplex_volumes(vertices @ vertices.mT)


def pentachoron_cv(points: Array, samples: int = 1000, seed: int = 0) -> Array:
    """Find the paper's coefficient of variation of `pentachoron_volumes`.

    Args:
        points: `[rows, width]`, in NumPy or torch.
        samples: How many simplices.
        seed: For the choice of rows.

    Returns:
        The standard deviation of the volumes over their mean.

    Example:
        >>> print(terrain.pentachoron_cv(np.eye(8)).round(6))
        0.0
    """
    volumes = pentachoron_volumes(points, samples, seed)
    xp = namespace(volumes)
    return xp.std(volumes) / xp.mean(volumes)


@lru_cache(maxsize=64)
def sphere_cv(dimension: float) -> float:
    """Give `pentachoron_cv` for uniform points on the unit sphere, from Miles's moments of volume.

    Args:
        dimension: At least 4; it need not be whole.

    Returns:
        The coefficient of variation.

    Example:
        >>> round(terrain.sphere_cv(16), 2)
        0.21
    """

    def log_moment(order: int) -> float:
        half, k = dimension / 2, order / 2
        rises = sum(math.lgamma(half - j / 2 + k) - math.lgamma(half - j / 2) for j in range(4))
        radial = VERTICES * (math.lgamma(half) - math.lgamma(half + k))
        joint = VERTICES * half - 4
        return rises + radial + math.lgamma(joint + VERTICES * k) - math.lgamma(joint + 4 * k)

    if dimension > 1e4:  # the sums above cancel, and their limit is closer
        return sphere_cv(1e4) * math.sqrt(1e4 / dimension)
    return math.sqrt(math.expm1(log_moment(2) - 2 * log_moment(1)))


def equivalent_dimension(cv: float) -> float:
    """Invert `sphere_cv`.

    Args:
        cv: Of simplices on rows of unit length.

    Returns:
        The dimension; NaN if none from 4 to a million gives it.

    Example:
        >>> round(terrain.equivalent_dimension(terrain.sphere_cv(100)), 3)
        100.0
    """
    low, high = 4.0, _WIDEST
    if not sphere_cv(high) <= cv <= sphere_cv(low):
        return math.nan
    dimension, slope = min(max(low, 2 / cv**2), high), -0.5  # far out, cv falls as the root of the dimension
    gap = math.log(sphere_cv(dimension) / cv)
    for _ in range(20):  # secants, on logarithmic scales
        following = min(max(low, dimension * math.exp(-gap / slope)), high)
        if abs(following / dimension - 1) < 1e-7:
            break
        new_gap = math.log(sphere_cv(following) / cv)
        slope = min((new_gap - gap) / math.log(following / dimension), -0.5)
        dimension, gap = following, new_gap
    return following
