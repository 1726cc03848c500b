"""Singular values from Gram matrices, and what is read from them."""

import numpy as np

from terrain.algebra.backend import Array, Vector, backend_of, namespace

# A float64 Gram matrix resolves singular values down to about 1e-8 of the largest.
RESOLUTION = 1e-7


def gram_spectrum(gram: Array, resolution: float = RESOLUTION) -> Array:
    """Singular values, descending, of the matrix or batch with this Gram matrix. Rounding noise becomes 0."""
    xp = namespace(gram)
    squares = xp.flip(backend_of(gram).eigenvalues(gram), axis=-1)
    return xp.sqrt(xp.where(squares > resolution**2 * squares[..., :1], squares, 0.0))


def singular_values(matrices: Array, resolution: float = RESOLUTION) -> Array:
    """Find singular values from the Gram matrix of the shorter side, several times faster than by an SVD.

    Args:
        matrices: One or a batch, in NumPy or torch.
        resolution: Values under this share of the largest are rounding noise, and become 0.

    Returns:
        Descending, along the last axis.

    Example:
        >>> terrain.singular_values(np.diag([3.0, 4.0]))
        array([4., 3.])
    """
    tall = matrices if matrices.shape[-2] >= matrices.shape[-1] else matrices.mT
    return gram_spectrum(tall.mT @ tall, resolution)


def effective_rank(sigma: Vector) -> Array:
    """Count the directions in use: the exponential of the entropy of σ/Σσ.

    Args:
        sigma: Singular values, along the last axis.

    Returns:
        From 1 to their number; NaN where all are zero.

    Example:
        >>> print(terrain.effective_rank(np.array([2.0, 2.0, 0.0])))
        2.0
    """
    share = sigma / sigma.sum(axis=-1, keepdims=True)
    return np.exp(-(share * np.log(np.where(share > 0, share, 1))).sum(axis=-1))
