"""The routines that NumPy's OpenBLAS has and NumPy does not offer.

SciPy wraps some of them, but is slow to import and holds the interpreter lock while they run.
LAPACK sees a row-major array transposed: its lower triangle is the upper one here.
"""

import ctypes
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_SYMBOL = "scipy_{}_64_"  # in NumPy's wheels; the suffix promises 64-bit integers
_SCALARS: dict[type, Any] = {bytes: ctypes.c_char, int: ctypes.c_int64, float: ctypes.c_double}
_PANEL = 16  # columns that the one-stage reduction takes at a time
_TWO_STAGES = 1536  # from this side on a matrix outgrows the cache, and going through a band is faster
_BAND = 48
_STRIP = 64  # rows that are mirrored at a time
_PIVOT_PANEL = 64  # columns that L·D·Lᵀ takes at a time


@cache
def openblas() -> ctypes.CDLL | None:
    """None where NumPy was built on another LAPACK."""
    bundled = Path(np.__file__).parent.with_name("numpy.libs")
    loaded = (ctypes.CDLL(str(path)) for path in bundled.glob("libscipy_openblas64_*"))
    return next((found for found in loaded if hasattr(found, _SYMBOL.format("dsytrd_sb2st"))), None)


def _call(routine: str, *arguments: bytes | int | float | NDArray[Any], status: bool = True) -> int:
    """Fortran takes everything by reference, and then the length of each string."""

    def reference(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return ctypes.c_void_p(value.ctypes.data)
        return ctypes.byref(_SCALARS[type(value)](value))

    info = np.zeros(1, np.int64)
    references = map(reference, [*arguments, info] if status else arguments)
    lengths = (ctypes.c_size_t(1) for value in arguments if isinstance(value, bytes))
    getattr(openblas(), _SYMBOL.format(routine))(*references, *lengths)
    assert info[0] >= 0, f"{routine} refused argument {-info[0]}"
    return int(info[0])


def _copy(values: NDArray[Any]) -> Floats:
    """For a routine to overwrite."""
    return np.array(values, np.float64, order="C")


def gram(blocks: Iterable[NDArray[Any]], side: int) -> Floats:
    """The sum of blockᵀ·block in float64, added up in place."""
    total = np.zeros((side, side))
    for block in blocks:
        rows = len(block)
        transposed = block.strides[0] < block.strides[1]
        values = np.ascontiguousarray(block.T if transposed else block, np.float64)
        assert values.size == rows * side
        form, stride = (b"T", rows) if transposed else (b"N", side)
        _call("dsyrk", b"L", form, side, rows, 1.0, values, stride, 1.0, total, side, status=False)
    for start in range(0, side, _STRIP):  # a whole transpose would miss the cache at every value
        strip, rest = slice(start, start + _STRIP), slice(start + _STRIP, None)
        total[rest, strip] = total[strip, rest].T
        total[strip, strip] += np.triu(total[strip, strip], 1).T
    return total


def eigenvalues(symmetric: Floats) -> Floats:
    """Ascending."""
    n, a = len(symmetric), _copy(symmetric)
    diagonal, beside, scales = np.empty((3, n))
    if n < _TWO_STAGES:
        _call("dsytrd", b"L", n, a, n, diagonal, beside, scales, np.empty(n * _PANEL), n * _PANEL)
    else:
        band, reflectors, work = np.zeros((n, _BAND + 1)), np.empty(4 * n), np.empty(8 * n * _BAND)
        _call("dsytrd_sy2sb", b"L", n, _BAND, a, n, band, _BAND + 1, scales, work, len(work))
        spaces = reflectors, len(reflectors), work, len(work)
        _call("dsytrd_sb2st", b"Y", b"N", b"L", n, _BAND, band, _BAND + 1, diagonal, beside, *spaces)
    return tridiagonal_eigenvalues(diagonal, beside[:-1])


def tridiagonal_eigenvalues(diagonal: Floats, beside: Floats) -> Floats:
    """Ascending."""
    assert len(beside) == len(diagonal) - 1
    values = _copy(diagonal)
    if not np.isfinite(values.sum() + beside.sum()) or _call("dsterf", len(values), values, _copy(beside)):
        raise np.linalg.LinAlgError("Eigenvalues did not converge")
    return values


def cholesky(symmetric: Floats) -> Floats | None:
    """The lower factor; None unless the matrix is positive definite."""
    n, a = len(symmetric), np.triu(symmetric).astype(np.float64, order="C", copy=False)
    return None if _call("dpotrf", b"L", n, a, n) else a.T


def positive_count(symmetric: Floats, zero: float) -> int | None:
    """Of the eigenvalues, from L·D·Lᵀ by Sylvester's law; None if one of them may be as small as `zero`."""
    n, a = len(symmetric), _copy(symmetric)
    pivots, work, least = np.empty(n, np.int64), np.empty(n * _PIVOT_PANEL), np.zeros(1)
    if _call("dsytrf", b"L", n, a, n, pivots, work, len(work)):
        return None
    # An estimate of 1/‖A⁻¹‖₁, which is at most the smallest |λ|. It may be some times too high.
    _call("dsycon", b"L", n, a, n, pivots, 1.0, least, work, np.empty(n, np.int64))
    if not least[0] > 10 * zero:
        return None
    single = pivots > 0  # the rest of D is 2×2 blocks, with one eigenvalue of each sign
    return int(np.count_nonzero(a.diagonal()[single] > 0) + np.count_nonzero(~single) // 2)
