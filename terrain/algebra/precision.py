"""Singular values from a float32 Gram matrix, where the result itself shows that float32 was enough."""

import math
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from terrain.algebra.backend import Array, Backend, Vector
from terrain.algebra.spectra import RESOLUTION

Blocks = Callable[[], Iterator[Array]]
Solver = Callable[[Array], Array]

ROUNDOFF = 2.0**-24
TOLERANCE = 2e-5  # of the largest singular value
_SUM_TOLERANCE = 5e-5  # if every one were off by its bound. Real errors are a tenth of that
_MOST_SMALL = 1 / 12  # of a spectrum: more small values are found sooner in float64
_SPARE = 12  # vectors beyond twice those that are wanted
_MOST_LOST = 1 / 64  # of a spectrum: with more values under float32's error, refining seldom succeeds
_FLAT = 1e-3  # of the largest eigenvalue
_TINY = 1e-6  # of the largest eigenvalue: below it, float32's eigenvectors need a correction


def single_spectrum(gram: Array, blocks: Blocks, long: int, noise: float, on: Backend) -> Vector | None:
    """All singular values, descending, or None if it takes float64 to find them.

    Args:
        gram: WᵀW in float32, for a W of `long` rows that is at least as tall as it is wide.
        blocks: Gives W's rows, in blocks.
        noise: Singular values up to this size are rounding noise. They are counted, and need no more.
    """
    error = _error(gram, long, on)
    solver = cache(lambda: on.solver(gram, 2 * error))
    # A square matrix has small values to refine, and its solver tells beforehand whether they are too many.
    if long == len(gram) and ((solve := solver()) is None or _lost(solve, long, error, on) > _MOST_LOST):
        return None
    squares = np.maximum(on.get(on.eigenvalues(gram)), 0)
    top = squares[-1]
    if squares[-8] > (1 - _FLAT) * top:
        return None  # a tail that is fitted to so narrow a range hangs on the last digits
    trusted = (error / (2 * TOLERANCE)) ** 2 / top  # from here up, σ is within the tolerance
    threshold = max(noise**2, RESOLUTION**2 * top)
    small = int(np.searchsorted(squares, trusted))
    uncertain = np.abs(squares - threshold) <= error
    if uncertain[small:].any():
        return None  # the rank would be a guess
    if small > _MOST_SMALL * len(squares):
        return None  # even as rounding noise, so many errors would add up in the effective rank
    if np.any(squares[:small] >= threshold - error):
        solve = solver()
        if solve is None or (found := _smallest(solve, blocks, squares, small, error, threshold, on)) is None:
            return None
        squares[:small] = found
    return np.sqrt(np.sort(squares)[::-1])


def unrefined_spectrum(gram: Array, long: int, on: Backend) -> Vector | None:
    """The singular values as float32 gives them, or None if their errors could show in a sum over all of them."""
    squares = np.maximum(on.get(on.eigenvalues(gram)), 0)[::-1]
    sigma, most = np.sqrt(squares), np.sqrt(squares + _error(gram, long, on))
    return sigma if most.sum() < (1 + _SUM_TOLERANCE) * sigma.sum() else None


def _error(gram: Array, long: int, on: Backend) -> float:
    """How far a small eigenvalue may be off.

    The reduction spreads its roundings over all directions, except those of a few heavy columns. On real
    weights they come to at most 8 roundoffs of the eigenvalues' rms. Long sums add more.
    """
    diagonal = on.get(on.xp.linalg.diagonal(gram))
    rms = math.sqrt(on.get(on.xp.vecdot(gram, gram)).mean())
    return ROUNDOFF * float(10 * rms + 2 * diagonal.max() + math.sqrt(long) / 8 * diagonal.mean())


def _lost(solve: Solver, side: int, error: float, on: Backend) -> float:
    """About the share of the eigenvalues that are under twice the error: the mean of 2e/(λ + 2e), by probes."""
    probes = on.put(np.random.default_rng(0).standard_normal((4, side), np.float32))
    return 2 * error * float(on.xp.mean(probes * solve(probes)))


def _smallest(
    solve: Solver, blocks: Blocks, squares: Vector, count: int, error: float, threshold: float, on: Backend
) -> Vector | None:
    """The `count` smallest σ²: their subspace by inverse iteration in float32, and W on that in float64."""
    xp, width = on.xp, 2 * count + _SPARE
    basis = on.put(np.random.default_rng(0).random((width, len(squares)), np.float32) - 0.5)
    # Each step shrinks what lies outside the subspace by this ratio, and the values' errors by its square.
    ratio = (squares[count - 1] + 2 * error) / (squares[width] + 2 * error)
    steps = max(2, math.ceil(math.log(0.01) / math.log(min(ratio, 0.9))))
    if steps > 6:
        return None
    for _ in range(steps):
        basis = _orthonormal(xp.astype(solve(basis), xp.float64), on)
    images = [xp.astype(block, xp.float64) @ basis.mT for block in blocks()]
    values, mixing = xp.linalg.eigh(sum(image.mT @ image for image in images))
    found = np.maximum(on.get(values)[:count], 0)
    if not np.all(np.abs(found - squares[:count]) <= error):
        return None

    if tiny := int(np.searchsorted(found, _TINY * squares[-1])):
        # A Rayleigh quotient is too high by rᵀ·G⁻¹·r, for the residual r, up to terms a hundred times smaller.
        wanted = mixing[:, :tiny]
        pairs = zip(images, blocks(), strict=True)
        products = sum(xp.astype(image @ wanted, block.dtype).mT @ block for image, block in pairs)
        residuals = xp.astype(products, xp.float64)
        residuals -= residuals @ basis.mT @ basis
        excess = on.get(xp.vecdot(residuals, xp.astype(solve(residuals), xp.float64)))
        resolved = np.maximum(found[:tiny] - excess, 0)
        if np.any((excess > resolved / 4) & (found[:tiny] > threshold)):
            return None
        found[:tiny] = resolved
    return None if np.any(np.abs(found - threshold) <= 0.01 * threshold) else found


def _orthonormal(rows: Array, on: Backend) -> Array:
    """Rows with the same span. Theirs differ in length by far less than float64 resolves."""
    values, vectors = on.xp.linalg.eigh(rows @ rows.mT)
    return (vectors / on.xp.sqrt(values)).mT @ rows
