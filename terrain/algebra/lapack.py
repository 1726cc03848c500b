"""The routines that NumPy's OpenBLAS has and NumPy does not offer, in float32 and float64.

SciPy wraps some of them, but is slow to import and holds the interpreter lock while they run.
LAPACK sees a row-major array transposed: its lower triangle is the upper one here.
"""

import ctypes
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike, NDArray

from terrain.checkpoint.tensors import Floats

Argument = bytes | int | float | NDArray[np.generic]

_SYMBOL = "scipy_{}_64_"  # in NumPy's wheels; the suffix promises 64-bit integers
_PANEL = 16  # columns that the one-stage reduction takes at a time
_CACHE = 18 * 2**20  # bytes. A larger matrix outgrows the cache, and going through a band is faster
_BAND = 384  # bytes of a row
_STRIP = 16  # rows that are mirrored at a time
_BELOW = np.tri(_STRIP, k=-1, dtype=bool)
_LINE = 64  # bytes of a cache line
_SPARE_DIGITS = 1e6  # the errors then stay under a tenth of float32's roundoff
_PIVOT_PANEL = 64  # columns that L·D·Lᵀ takes at a time


@cache
def openblas() -> ctypes.CDLL | None:
    """None where NumPy was built on another LAPACK."""
    bundled = Path(np.__file__).parent.with_name("numpy.libs")
    loaded = (ctypes.CDLL(str(path)) for path in bundled.glob("libscipy_openblas64_*"))
    return next((found for found in loaded if hasattr(found, _SYMBOL.format("dsytrd_sb2st"))), None)


@cache
def usable() -> bool:
    """Whether the library is there, and every call gives a known answer: another build could take other types."""
    if not openblas():
        return False
    n = 12
    steps = np.eye(n + 1, n) - np.eye(n + 1, n, -1)  # its Gram matrix is the second difference
    expected = 2 - 2 * np.cos(np.arange(1, n + 1) * np.pi / (n + 1))
    try:
        for dtype in (np.float32, np.float64):
            second = gram([steps], n, dtype)
            solve, lower = solver(second, 0.0), cholesky(second)
            centred = (second - 2 * np.eye(n)).astype(second.dtype)
            if solve is None or lower is None or positive_count(centred, 0) != n // 2:
                return False
            spectra = (
                tridiagonal_eigenvalues(*reduce(_copy(second))) for reduce in (_in_one_stage, _in_two_stages)
            )
            errors = [
                *(found - expected for found in spectra),
                solve(second) - np.eye(n),
                lower @ lower.T - second,
            ]
            if not all(np.abs(error).max() < 1e-4 for error in errors):
                return False
    except AttributeError, AssertionError, np.linalg.LinAlgError:
        return False
    return True


def _call(routine: str, dtype: DTypeLike, *arguments: Argument, status: bool = True) -> int:
    """Fortran takes everything by reference, and then the length of each string."""
    prefix, real = ("s", ctypes.c_float) if np.dtype(dtype) == np.float32 else ("d", ctypes.c_double)
    info, references, lengths = ctypes.c_int64(0), list[object](), []
    for value in arguments:
        if isinstance(value, np.ndarray):
            references.append(ctypes.c_void_p(value.ctypes.data))
        elif isinstance(value, bytes):
            references.append(value)
            lengths.append(ctypes.c_size_t(1))
        else:
            references.append(ctypes.byref(ctypes.c_int64(value) if isinstance(value, int) else real(value)))
    if status:
        references.append(ctypes.byref(info))
    getattr(openblas(), _SYMBOL.format(prefix + routine))(*references, *lengths)
    assert info.value >= 0, f"{routine} refused argument {-info.value}"
    return info.value


def _copy(values: Floats) -> Floats:
    """For a routine to overwrite. Each row starts a cache line, and rows are an odd number of lines apart.

    Unaligned rows, or ones that compete for a few of the cache's sets, slow the reduction by a fifth.
    """
    dtype = np.dtype(np.float32 if values.dtype == np.float32 else np.float64)
    rows, columns = values.shape
    stride = (-(-columns * dtype.itemsize // _LINE) | 1) * _LINE
    raw = np.empty(rows * stride + _LINE, np.uint8)
    copy: Floats = np.ndarray(values.shape, dtype, raw, -raw.ctypes.data % _LINE, (stride, dtype.itemsize))
    copy[:] = values
    return copy


def _with_stride(matrix: Floats) -> tuple[Floats, int]:
    """A matrix as a routine takes it."""
    return matrix, matrix.strides[0] // matrix.itemsize


def gram(blocks: Iterable[Floats], side: int, dtype: DTypeLike = np.float64) -> Floats:
    """The sum of blockᵀ·block, added up in place."""
    total = np.zeros((side, side), dtype)
    for block in blocks:
        rows = len(block)
        transposed = block.strides[0] < block.strides[1]
        values = block.T if transposed else block
        stride, odd = divmod(values.strides[0], values.itemsize)
        if values.dtype != dtype or odd or values.strides[1] != values.itemsize or stride < values.shape[1]:
            values, stride = np.ascontiguousarray(values, dtype), values.shape[1]
        assert values.size == rows * side
        form = b"T" if transposed else b"N"
        _call("syrk", dtype, b"L", form, side, rows, 1.0, values, stride, 1.0, total, side, status=False)
    for start in range(0, side, _STRIP):  # a whole transpose would miss the cache at every value
        strip, rest = slice(start, start + _STRIP), slice(start + _STRIP, None)
        total[rest, strip] = total[strip, rest].T
        tile = total[strip, strip]
        np.copyto(tile, tile.T, where=_BELOW[: len(tile), : len(tile)])
    return total


def eigenvalues(symmetric: Floats) -> Floats:
    """From the smallest up. The reduction has the matrix's own precision, and the rest is in float64."""
    reduce = _in_one_stage if symmetric.nbytes < _CACHE else _in_two_stages
    diagonal, beside = reduce(_copy(symmetric))
    # The solver works to float64's last digit. Shifted, it has fewer to find, and float32 never had those.
    shift = _SPARE_DIGITS * float(np.abs(diagonal).mean()) if diagonal.dtype == np.float32 else 0.0
    return tridiagonal_eigenvalues(diagonal.astype(np.float64) + shift, beside) - shift


def _in_one_stage(a: Floats) -> tuple[Floats, Floats]:
    n = len(a)
    diagonal, beside, scales = np.zeros((3, n), a.dtype)
    work = _copy(np.zeros((1, n * _PANEL), a.dtype))
    _call("sytrd", a.dtype, b"U", n, *_with_stride(a), diagonal, beside, scales, work, work.size)
    return diagonal, beside[:-1]


def _in_two_stages(a: Floats) -> tuple[Floats, Floats]:
    n = len(a)
    width = max(1, min(_BAND // a.itemsize, 64, n // 2))
    diagonal, beside, scales = np.zeros((3, n), a.dtype)
    band = np.zeros((n, width + 1), a.dtype)
    reflectors, work = np.empty(4 * n, a.dtype), np.empty(8 * (n + 64) * (width + 64), a.dtype)
    _call("sytrd_sy2sb", a.dtype, b"L", n, width, *_with_stride(a), band, width + 1, scales, work, len(work))
    spaces = reflectors, len(reflectors), work, len(work)
    _call("sytrd_sb2st", a.dtype, b"Y", b"N", b"L", n, width, band, width + 1, diagonal, beside, *spaces)
    return diagonal, beside[:-1]


def tridiagonal_eigenvalues(diagonal: Floats, beside: Floats) -> NDArray[np.float64]:
    """The eigenvalues of a symmetric tridiagonal matrix, from the smallest up, in float64."""
    assert len(beside) == len(diagonal) - 1
    values, rest = np.array(diagonal, np.float64), np.array(beside, np.float64)
    if not np.isfinite(values.sum() + rest.sum()) or _call("sterf", np.float64, len(values), values, rest):
        raise np.linalg.LinAlgError("Eigenvalues did not converge")
    return values


def cholesky(symmetric: Floats) -> Floats | None:
    """The lower factor; None unless the matrix is positive definite."""
    n, a = len(symmetric), np.ascontiguousarray(np.triu(symmetric))
    return None if _call("potrf", a.dtype, b"L", n, a, n) else a.T


def solver(symmetric: Floats, shift: float) -> Callable[[Floats], Floats] | None:
    """A function that multiplies rows by (symmetric + shift·I)⁻¹; None unless that is positive definite."""
    n, a = len(symmetric), _copy(symmetric)
    a[np.diag_indices(n)] += shift

    def solve(rows: Floats) -> Floats:
        assert rows.shape[1:] == (n,)
        solved = _copy(rows.T.astype(a.dtype))  # from the right, the triangular solves are a fifth faster
        for form in (b"T", b"N"):
            sizes = len(rows), n, 1.0, *_with_stride(a), *_with_stride(solved)
            _call("trsm", a.dtype, b"R", b"L", form, b"N", *sizes, status=False)
        return solved.T

    return None if _call("potrf", a.dtype, b"L", n, *_with_stride(a)) else solve


def positive_count(symmetric: Floats, zero: float) -> int | None:
    """Of the eigenvalues, from L·D·Lᵀ by Sylvester's law; None if one of them may be as small as `zero`."""
    n, a = len(symmetric), _copy(symmetric)
    pivots, work, least = np.empty(n, np.int64), np.empty(n * _PIVOT_PANEL, a.dtype), np.zeros(1, a.dtype)
    if _call("sytrf", a.dtype, b"L", n, *_with_stride(a), pivots, work, len(work)):
        return None
    # An estimate of 1/‖A⁻¹‖₁, which is at most the smallest |λ|. It may be some times too high.
    _call("sycon", a.dtype, b"L", n, *_with_stride(a), pivots, 1.0, least, work, np.empty(n, np.int64))
    if not least[0] > 10 * zero:
        return None
    single = pivots > 0  # the rest of D is 2×2 blocks, with one eigenvalue of each sign
    return int(np.count_nonzero(a.diagonal()[single] > 0) + np.count_nonzero(~single) // 2)
