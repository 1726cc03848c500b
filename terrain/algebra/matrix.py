"""A weight as a metric sees it: a matrix whose costly properties are computed once."""

import math
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from terrain.algebra.backend import Array, Backend, Vector
from terrain.algebra.precision import single_spectrum, unrefined_spectrum
from terrain.algebra.spectra import RESOLUTION, gram_spectrum
from terrain.files import digest
from terrain.model.sites import Address, Weight

Side = Literal["rows", "columns", "channels"]

STREAMED = 2**23  # a tall matrix with more values than this is read in blocks, and never held whole
SINGLE_SIDE = 192  # a smaller matrix gains nothing from float32
_WELL_CONDITIONED = 5e-3  # σmin/σmax, for the root of a float32 Gram matrix to keep every direction
_LEAST_RMS, _MOST_NORM = 1e-8, 1e9  # float32 has room for the fourth powers of these


def is_streamed(weight: Weight) -> bool:
    """Whether its matrix is read a block of rows at a time: it is large, tall, and its view allows that."""
    return (
        weight.size > STREAMED
        and weight.shape[0] ** 2 > 4 * weight.size
        and weight.is_matrix
        and weight.streams
    )


class Matrix:
    """`[out, in]`, with a row for each neuron. A convolution is `[out, in·kernel]`; a vector is one row.

    Arrays of the matrix's own size are on the device, and are used through `xp`. Spectra and norms are NumPy.

    Example:
        positive = sum(int(w.xp.count_nonzero(block > 0)) for block in w.blocks())
    """

    factor_rank: int | None = None  # for a LoRA, its rank

    def __init__(self, weight: Weight, address: Address, backend: Backend, seed: int = 0) -> None:
        self.weight, self.address, self.backend, self.seed = weight, address, backend, seed
        self.xp = backend.xp
        self.is_vector = not weight.is_matrix
        rows = 1 if self.is_vector else weight.shape[0]
        self.shape = (rows, weight.size // rows)
        self.size = weight.size
        self.kernel = math.prod(weight.shape[2:])
        self._grams: dict[tuple[Side, bool], Array] = {}

    def random(self, purpose: str = "") -> np.random.Generator:
        """Seeded by the run and the address, so that no order, worker or device changes what it draws."""
        return np.random.default_rng(int(digest(self.seed, self.address[1:], purpose), 16))

    # Values

    @cached_property
    def _whole(self) -> Array:
        return self.backend.read(self.weight).reshape(self.shape)

    @cached_property
    def _streamed(self) -> bool:
        return is_streamed(self.weight)

    def row_block(self, rows: slice) -> Array:
        """A range of rows, in float32 unless more precision is stored."""
        if self._streamed:
            return self.backend.read(self.weight, rows).reshape(-1, self.shape[1])
        return self._whole[rows]

    def row_ranges(self, values: int | None = None) -> Iterator[slice]:
        """Ranges of rows that hold a cache's worth of values, or `values` if that is more."""
        step = max(1, max(values or 0, self.backend.block) // self.shape[1])
        return (slice(start, start + step) for start in range(0, self.shape[0], step))

    def blocks(self) -> Iterator[Array]:
        """All rows, a cache-sized block at a time: the way to visit every value of any matrix."""
        return map(self.row_block, self.row_ranges())

    def double(self, values: Array) -> Array:
        """In float64, on the device."""
        return self.xp.astype(values, self.xp.float64, copy=False)

    @cached_property
    def single(self) -> bool:
        """Whether float32 is tried first: the run allows it, and the matrix is large and of ordinary scale."""
        large = min(self.shape) >= SINGLE_SIDE and not self.factor_rank
        allowed = self.backend.single and self.weight.stored.dtype != "float64"
        return large and allowed and self.rms > _LEAST_RMS and self.norm < _MOST_NORM

    @property
    def array(self) -> Array:
        """The whole matrix in float64."""
        return self.double(self.row_block(slice(None)))

    def take(self, rows: NDArray[np.integer]) -> Array:
        """The rows with these indices, which are sorted."""
        if not self._streamed:
            return self._whole[self.backend.put(rows)]
        wanted = ((r, rows[(r.start <= rows) & (rows < r.stop)] - r.start) for r in self.row_ranges())
        return self.xp.concat(
            [self.row_block(r)[self.backend.put(index)] for r, index in wanted if len(index)]
        )

    # Norms

    @cached_property
    def _scan(self) -> tuple[float, Vector, Vector]:
        """One pass: the largest magnitude, and the sums of squares of each row and of each column."""
        ends, rows, columns = [], [], 0
        for block in self.blocks():
            ends += [self.xp.max(block), -self.xp.min(block)]
            values = self.xp.astype(block, self.xp.float64)  # a copy, which is squared in place
            rows.append(self.xp.vecdot(values, values))
            values *= values
            columns += self.backend.put(np.ones(len(values))) @ values
        largest = abs(float(self.xp.max(self.xp.stack(ends))))
        return largest, self.backend.get(self.xp.concat(rows)), self.backend.get(columns)

    @property
    def max_abs(self) -> float:
        """NaN or infinite if any value is."""
        return self._scan[0]

    @property
    def finite(self) -> bool:
        """Whether it is free of NaN and infinite values."""
        return math.isfinite(self.max_abs)

    @property
    def _squared_norms(self) -> tuple[Vector, Vector]:
        return self._scan[1:]

    @property
    def row_norms(self) -> Vector:
        """One for each neuron."""
        return np.sqrt(self._squared_norms[0])

    @property
    def column_norms(self) -> Vector:
        """For a convolution, one for each input channel."""
        return np.sqrt(self._squared_norms[1].reshape(-1, self.kernel).sum(axis=1))

    @cached_property
    def norm(self) -> float:
        """The Frobenius norm."""
        return math.sqrt(self._squared_norms[0].sum())

    @property
    def rms(self) -> float:
        """The root mean square of the values."""
        return self.norm / math.sqrt(self.size)

    def inner(self, other: Matrix) -> float:
        """The sum of the elementwise product with a matrix of the same shape."""
        pairs = ((self.row_block(rows), other.row_block(rows)) for rows in self.row_ranges())
        if self.single and other.single:  # each row's sum is short, and the sum of those is in float64
            return sum(self._summed(self.xp.vecdot(a, b)) for a, b in pairs)
        return float(sum(self.double(a).reshape(-1) @ self.double(b).reshape(-1) for a, b in pairs))

    # Spectra

    @property
    def residual_side(self) -> Side:
        """The side that faces the residual stream; for a convolution, its input channels.

        Where the adapter does not say, it is the shorter side, as in an MLP, or else the columns.
        """
        rows, columns = (space and space.kind for space in self.weight.wiring.axes)
        if self.kernel > 1:
            return "channels"
        if not (rows or columns):
            return "rows" if self.shape[0] < self.shape[1] else "columns"
        return "rows" if rows == "residual" or columns in ("head", "neurons") else "columns"

    def side_length(self, side: Side) -> int:
        """How many rows, columns or input channels it has."""
        return {"rows": self.shape[0], "columns": self.shape[1], "channels": self.shape[1] // self.kernel}[
            side
        ]

    def gram(self, side: Side, rough: bool = False) -> Array:
        """In float64: W·Wᵀ for `rows`, WᵀW for `columns`, and that summed over the kernel for `channels`.

        With `rough` it is in float32 if the matrix is `single`, and is the one that the spectrum has paid for.
        """
        single = rough and self.single
        if (side, single) not in self._grams:
            self._grams[side, single] = self.backend.gram(
                self._gram_blocks(side), self.side_length(side), single
            )
        return self._grams[side, single]

    def _gram_blocks(self, side: Side) -> Iterator[Array]:
        width = self.side_length(side)
        values = max(self.backend.product_rows * width, self.backend.block)
        if side == "rows":
            whole, step = self.row_block(slice(None)), max(1, values // width)
            return (whole[:, at : at + step].mT for at in range(0, self.shape[1], step))
        blocks: Iterator[Array] = map(self.row_block, self.row_ranges(values))
        if side == "channels":
            blocks = (block.reshape(-1, width, self.kernel).mT.reshape(-1, width) for block in blocks)
        return blocks

    def gram_inner(self, other: Matrix, side: Side, rough: bool = False) -> float:
        """The sum of the elementwise product of the two Gram matrices."""
        rough = rough and self.single and other.single
        return self._summed(self.xp.vecdot(self.gram(side, rough), other.gram(side, rough)))

    def _summed(self, values: Array) -> float:
        return float(self.xp.sum(self.double(values)))

    @cached_property
    def singular_values(self) -> Vector:
        """All min(out, in) of them, descending."""
        side = self._short_side
        if self.single:
            gram, blocks = self.gram(side, rough=True), partial(self._gram_blocks, side)
            sigma = single_spectrum(gram, blocks, max(self.shape), self._rounding, self.backend)
            if sigma is not None:
                return sigma
        return self.backend.get(gram_spectrum(self.gram(side)))

    @cached_property
    def rough_singular_values(self) -> Vector:
        """Sooner, and good only for sums over all of them: the few smallest may be far from their true size."""
        if self.single and "singular_values" not in vars(self):
            sigma = unrefined_spectrum(self.gram(self._short_side, rough=True), max(self.shape), self.backend)
            if sigma is not None:
                return sigma
        return self.singular_values

    @property
    def _short_side(self) -> Side:
        """Of a square matrix, the one whose Gram matrix other metrics need too."""
        rows, columns = self.shape
        by_rows = self.residual_side == "rows" if rows == columns else rows < columns
        return "rows" if by_rows else "columns"

    @property
    def noise(self) -> float:
        """The size of a stored value's rounding error."""
        return (self.weight.stored.roundoff or 0.0) * self.rms

    @property
    def _rounding(self) -> float:
        """The largest singular value that a matrix of rounding errors has."""
        return self.noise * sum(map(math.sqrt, self.shape))

    @property
    def rank_threshold(self) -> float:
        """Rounding alone can make singular values up to this size."""
        return max(self._rounding, RESOLUTION * float(self.singular_values[0]))

    @property
    def rank(self) -> int:
        """How many singular values are above `rank_threshold`."""
        return int(np.count_nonzero(self.singular_values > self.rank_threshold))

    def narrow_blocks(self, step: int, rough: bool = False) -> Iterator[Array]:
        """`step` rows at a time, of an F with F·Fᵀ = W·Wᵀ that is no wider than it is tall.

        They are in float64, or with `rough` in float32.
        """
        for start in range(0, self.shape[0], step):
            rows = slice(start, start + step)
            block = self.row_block(rows) if self._narrow is None else self._narrow[rows]
            yield self.xp.astype(block, self.xp.float32 if rough else self.xp.float64, copy=False)

    @cached_property
    def _narrow(self) -> Array | None:
        if self.shape[0] >= self.shape[1]:
            return None
        sigma = self.rough_singular_values
        return self.backend.root(self.gram("rows", rough=bool(sigma[-1] > _WELL_CONDITIONED * sigma[0])))
