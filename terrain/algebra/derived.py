"""Matrices that are never stored: the product of two factors, and the difference of two weights."""

import math
from functools import cached_property

import numpy as np

from terrain.algebra.backend import Array, Backend, Vector
from terrain.algebra.matrix import Matrix, Side
from terrain.algebra.spectra import singular_values
from terrain.checkpoint.lora import LowRankTensor
from terrain.model.sites import Address, Weight
from terrain.model.views import Reshape, Transpose, cuts_rows

_TYPICAL_ERROR = 0.6  # of two independent roundings together, as a share of the roundoff


class Factored(Matrix):
    """left @ right. Spectra, norms and products come from the factors; values, a block of rows at a time."""

    _streamed = True

    def __init__(self, weight: Weight, address: Address, backend: Backend, seed: int) -> None:
        super().__init__(weight, address, backend, seed)
        assert isinstance(weight.stored, LowRankTensor)
        left, right = weight.stored.factors()
        for view in weight.views:
            if view == Transpose():
                left, right = right.T, left.T
            elif cuts_rows(view):
                left = view(left)
        self.left, self.right = (backend.put(np.ascontiguousarray(f)) for f in (left, right))
        self.factor_rank = len(right)

    def row_block(self, rows: slice) -> Array:
        return self.left[rows] @ self.right

    def take(self, rows: Array) -> Array:
        return self.left[self.backend.put(rows)] @ self.right

    @cached_property
    def _narrow(self) -> Array:
        return self.left @ self.xp.linalg.qr(self.right.mT)[1].mT

    @cached_property
    def _flat(self) -> Array:
        """F with FᵀF = WᵀW, and as few rows as the rank."""
        return self.xp.linalg.qr(self.left)[1] @ self.right

    @cached_property
    def _squared_norms(self) -> tuple[Vector, Vector]:
        rows, columns = self.xp.sum(self._narrow**2, axis=1), self.xp.sum(self._flat**2, axis=0)
        return self.backend.get(rows), self.backend.get(columns)

    @cached_property
    def finite(self) -> bool:
        return all(bool(self.xp.all(self.xp.isfinite(factor))) for factor in (self.left, self.right))

    @property
    def noise(self) -> float:
        return 0.0  # rounding the factors does not raise the rank of their product

    @cached_property
    def singular_values(self) -> Vector:
        sigma = self.backend.get(singular_values(self._flat))
        return np.pad(sigma, (0, min(self.shape) - len(sigma)))

    def inner(self, other: Matrix) -> float:
        if not isinstance(other, Factored):
            return super().inner(other)
        return float(self.xp.sum((self.left.mT @ other.left) * (self.right @ other.right.mT)))

    def gram_inner(self, other: Matrix, side: Side, rough: bool = False) -> float:
        if not isinstance(other, Factored) or side == "channels":
            return super().gram_inner(other, side)
        product = self._narrow.mT @ other._narrow if side == "rows" else self._flat @ other._flat.mT
        return float(self.xp.sum(product**2))


class Difference(Matrix):
    """The matrix after − before, in float64. Its rounding noise is that of the weights, not of their difference.

    Example:
        relative_change = terrain.Difference(b, a).norm / a.norm
    """

    def __init__(self, after: Matrix, before: Matrix) -> None:
        super().__init__(after.weight, after.address, after.backend, after.seed)
        self.after, self.before = after, before

    _streamed = True

    def row_block(self, rows: slice) -> Array:
        return self.double(self.after.row_block(rows)) - self.before.row_block(rows)

    @property
    def noise(self) -> float:
        return max(self.after.noise, self.before.noise)

    @property
    def _rounding(self) -> float:
        """Rounding errors grow with the values, so a few heavy neurons raise them past what the rms suggests."""
        heaviest = max(
            (w.weight.stored.roundoff or 0.0)
            * (w.row_norms.max() + w.column_norms.max() / math.sqrt(w.kernel))
            for w in (self.after, self.before)
        )
        return max(super()._rounding, _TYPICAL_ERROR * heaviest)


def open_matrix(
    weight: Weight, address: Address, backend: Backend, seed: int = 0, one_pass: bool = False
) -> Matrix:
    """A LoRA stays factored if its view only transposes it, cuts rows or drops unit axes.

    For `one_pass` over the values, a matrix is read in blocks wherever its view allows that.
    """
    keeps_factors = all(
        cuts_rows(view) or view in (Transpose(), Reshape(weight.stored.shape[:2])) for view in weight.views
    )
    factored = isinstance(weight.stored, LowRankTensor) and keeps_factors and weight.is_matrix
    matrix = (Factored if factored else Matrix)(weight, address, backend, seed)
    if one_pass and weight.is_matrix and weight.size > backend.block and weight.streams:
        matrix._streamed = True
    return matrix
