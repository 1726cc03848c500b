"""A small seeded summary of each layer, from which any two layers can be compared later."""

import math
from collections.abc import Iterator

import numpy as np

from terrain import Array, Matrix, Statistic, Undefined, Value, metric, once

SIDE = 24
LEVELS = 100  # values are rounded to a hundredth of their rms, which keeps result files small


@metric(
    "matrix", gram=Statistic("576 numbers; the cosine of two layers' is their gram_cosine, to about 0.05")
)
def sketch(w: Matrix) -> Iterator[Value]:
    """A random projection of the residual stream's Gram matrix, for comparing all pairs of layers."""
    if w.address.layer is None or w.address.kind == "embedding" or w.factor_rank:
        return
    n, gram = w.side_length(w.residual_side), w.gram(w.residual_side, rough=True)
    left, right = probes(n, w.seed)
    mean = w.norm**2 / n
    half = w.backend.get(w.xp.astype(w.backend.put(left), gram.dtype) @ gram) - mean * left
    projected = (half @ right.mT).ravel()
    if (rms := math.sqrt(projected @ projected) / SIDE) <= 1e-3 * mean * math.sqrt(n):
        raise Undefined("the Gram matrix is a multiple of the identity")
    yield Value("gram", values=np.rint(projected * LEVELS / rms).astype(int))


@once
def probes(width: int, seed: int) -> Array:
    return np.random.default_rng([width, abs(seed)]).standard_normal((2, SIDE, width))
