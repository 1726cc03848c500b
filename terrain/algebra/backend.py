"""Where the arithmetic runs: NumPy on a CPU, torch on a GPU."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, reduce
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from terrain.algebra import lapack
from terrain.model.sites import Weight

type Array = Any  # a NumPy array or a torch tensor
type Vector = NDArray[np.float64]
type Precision = Literal["auto", "float64"]

_SMALL = 64  # up to this side, a direct call costs more than it saves


class Backend:
    """NumPy. `xp` is the array API namespace; `block` is how many values to work on at a time.

    With `single`, large matrices are tried in float32 first. NumPy's own solvers gain nothing from that.
    """

    xp: Any = np
    block = 2**17
    product_rows = 4096  # in a block that is multiplied
    device = "cpu"

    def __init__(self, single: bool = False) -> None:
        self.single = single

    def gave_out(self, error: Exception) -> bool:
        """Whether the device is at fault, and not the code that ran on it."""
        return isinstance(error, MemoryError)

    def put(self, values: np.ndarray) -> Array:
        return values

    def get(self, values: Array) -> np.ndarray:
        return values

    def read(self, weight: Weight, rows: slice = slice(None)) -> Array:
        """A range of a weight's rows, on the device."""
        return self.put(weight.read(rows))

    def gram(self, blocks: Iterable[Array], side: int, single: bool = False) -> Array:
        """The sum of blockᵀ·block in float64, or with `single` in float32, for blocks that are `side` wide."""
        cast = (
            self.xp.astype(block, self.xp.float32 if single else self.xp.float64, copy=False)
            for block in blocks
        )
        return reduce(operator.iadd, (block.mT @ block for block in cast))

    def solver(self, symmetric: Array, shift: float) -> Callable[[Array], Array] | None:
        """A function that multiplies rows by (symmetric + shift·I)⁻¹; None if there is none to be had."""
        return None

    def eigenvalues(self, symmetric: Array) -> Array:
        """The eigenvalues of one matrix or of a batch, from the smallest up, in float64."""
        double = self.xp.astype(symmetric, self.xp.float64, copy=False)
        return self.xp.linalg.eigvalsh(double.mT)  # transposed, it is in LAPACK's order

    def tridiagonal_eigenvalues(self, diagonal: Vector, beside: Vector) -> Vector:
        """The eigenvalues of a symmetric tridiagonal matrix, from the smallest up."""
        from scipy.linalg import eigvalsh_tridiagonal

        return eigvalsh_tridiagonal(diagonal, beside, lapack_driver="sterf")

    def signs(self, symmetric: Array, rank: int, zero: float) -> tuple[int, int]:
        """How many of the `rank` largest eigenvalues are above `zero`, and how many below −`zero`."""
        values = self.get(self.eigenvalues(symmetric))
        largest = values[np.argsort(-np.abs(values))][:rank]
        return int(np.count_nonzero(largest > zero)), int(np.count_nonzero(largest < -zero))

    def root(self, gram: Array) -> Array:
        """F with F·Fᵀ = gram, for one matrix or a batch."""
        if (factor := self._cholesky(gram)) is not None:
            return factor
        values, vectors = self.xp.linalg.eigh(gram)
        return vectors * self.xp.sqrt(self.xp.clip(values, 0, None))[..., None, :]

    def _cholesky(self, gram: Array) -> Array | None:
        try:
            return np.linalg.cholesky(gram)
        except np.linalg.LinAlgError:
            return None

    @contextmanager
    def working(self) -> Iterator[None]:
        """The setting for one task. A division by zero gives a null row, and needs no warning."""
        with np.errstate(all="ignore"):
            yield


class LapackBackend(Backend):
    """NumPy, with the costliest steps called in its LAPACK directly. Batches of small matrices gain nothing."""

    product_rows = 384

    def gram(self, blocks: Iterable[Array], side: int, single: bool = False) -> Array:
        if side <= 2 * _SMALL:
            return super().gram(blocks, side, single)
        return lapack.gram(blocks, side, np.float32 if single else np.float64)

    def solver(self, symmetric: Array, shift: float) -> Callable[[Array], Array] | None:
        return lapack.solver(symmetric, shift)

    def eigenvalues(self, symmetric: Array) -> Array:
        return lapack.eigenvalues(symmetric) if _is_large(symmetric) else super().eigenvalues(symmetric)

    def tridiagonal_eigenvalues(self, diagonal: Vector, beside: Vector) -> Vector:
        return lapack.tridiagonal_eigenvalues(diagonal, beside)

    def signs(self, symmetric: Array, rank: int, zero: float) -> tuple[int, int]:
        full = _is_large(symmetric) and rank >= len(symmetric)
        if full and (positive := lapack.positive_count(symmetric, zero)) is not None:
            return positive, len(symmetric) - positive
        return super().signs(symmetric, rank, zero)

    def _cholesky(self, gram: Array) -> Array | None:
        return lapack.cholesky(gram) if _is_large(gram) else super()._cholesky(gram)


def _is_large(matrix: Array) -> bool:
    """One square matrix, big enough to outweigh the call."""
    return matrix.shape == (len(matrix), len(matrix)) and len(matrix) > _SMALL and matrix.dtype.char in "fd"


@cache
def backend(device: str, precision: Precision = "auto") -> Backend:
    """For one of `pick_devices`' answers."""
    if device == "cpu":
        return LapackBackend(single=precision == "auto") if lapack.usable() else Backend()
    from terrain.algebra.torch_backend import TorchBackend

    return TorchBackend(device.removeprefix("torch-"), precision)


def backend_of(array: Array) -> Backend:
    """To compute on an array where it is."""
    return backend("cpu" if isinstance(array, np.ndarray | np.generic) else "torch-cpu")


def namespace(array: Array) -> Any:
    return backend_of(array).xp
