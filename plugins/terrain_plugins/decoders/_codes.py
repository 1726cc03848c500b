"""The pieces that quantised layouts are built from: packed codes, and the scales of their blocks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from terrain import Checkpoint, Floats, Tensor, TerrainError

Codes = NDArray[np.uint8]
# What a code stands for: itself, or a float with so many bits of exponent and mantissa.
Number = Literal["integer", "e2m1", "e4m3", "e8m0"]
FP4_ERROR = 0.15
CURE = "use the unquantised checkpoint"


def unpack(words: np.ndarray, bits: int) -> Codes:
    """The codes along the last axis, which is one stream of bits with the lowest first."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return stream
    codes = np.empty((*stream.shape[:-1], stream.shape[-1] * 8 // bits), np.uint8)
    period, step = 8 // math.gcd(bits, 8), bits // math.gcd(bits, 8)  # so many codes fill so many bytes
    for place in range(period):
        byte, shift = divmod(place * bits, 8)
        target = codes[..., place::period]
        count = target.shape[-1]
        values = stream[..., byte::step][..., :count] >> shift
        if shift + bits > 8:
            values |= stream[..., byte + 1 :: step][..., :count] << (8 - shift)
        np.bitwise_and(values, 2**bits - 1, out=target)
    return codes


def integer_error(bits: int, group: int) -> float:
    """A rough bound on the relative rms error. The more values share a scale, the larger their extremes."""
    return min(2.0**-bits * min(max(group**0.25, 2.5), 16), 0.5)


@dataclass(frozen=True, eq=False)
class Packed(Tensor):
    """Codes of `bits` bits each, packed along the last axis of `words`. `offset` is the code of zero."""

    words: Tensor
    bits: int
    number: Number = "integer"
    offset: int = 0

    def read(self, rows: slice = slice(None)) -> Floats:
        shape = self.span(rows)[1]
        if not all(shape):
            return np.zeros(shape, np.float32)
        codes = unpack(self.words.read_stored(rows).reshape(*shape[:-1], -1), self.bits)[..., : shape[-1]]
        if self.number == "integer":
            return np.subtract(codes, self.offset, dtype=np.float32)
        import ml_dtypes

        name = {"e2m1": "float4_e2m1fn", "e4m3": "float8_e4m3fn", "e8m0": "float8_e8m0fnu"}[self.number]
        table = np.arange(2**self.bits, dtype=np.uint8).view(getattr(ml_dtypes, name)).astype(np.float32)
        return table[codes]


@dataclass(frozen=True, eq=False)
class Transposed(Tensor):
    """A tensor with its last two axes exchanged. For a matrix, any range of rows reads all of it."""

    inner: Tensor

    def read(self, rows: slice = slice(None)) -> Floats:
        return self.read_stored(rows).astype(np.float32, copy=False)

    def read_stored(self, rows: slice = slice(None)) -> np.ndarray:
        inner = self.inner
        values = inner.read_stored(rows).mT if len(self.shape) > 2 else inner.read_stored().T[rows]
        return np.ascontiguousarray(values)

    @property
    def roundoff(self) -> float | None:
        return self.inner.roundoff


def transposed(tensor: Tensor) -> Tensor:
    return Transposed((*tensor.shape[:-2], tensor.shape[-1], tensor.shape[-2]), tensor.dtype, tensor)


@dataclass(frozen=True, eq=False)
class Scaled(Tensor):
    """`(codes − zero) · scale + shift`, with one zero, scale and shift for each block of the shape `block`.

    `groups` gives each column's block, where the columns of a block are not neighbours.
    """

    codes: Tensor
    scale: Tensor
    block: tuple[int, ...]
    error: float | None
    zero: Tensor | None = None
    shift: Tensor | None = None
    groups: Tensor | None = None
    divides: bool = False

    def read(self, rows: slice = slice(None)) -> Floats:
        values = self.codes.read(rows)
        if not values.size:
            return values
        with np.errstate(all="ignore"):  # a damaged scale gives values that are reported as not finite
            if self.zero:
                values -= self._spread(self.zero, rows)
            if self.divides:
                values /= self._spread(self.scale, rows)
            else:
                values *= self._spread(self.scale, rows)
            if self.shift:
                values += self._spread(self.shift, rows)
        return values

    @property
    def roundoff(self) -> float | None:
        return self.error

    def _spread(self, by_block: Tensor, rows: slice) -> Floats:
        """The value of each block, at every place of the block that lies in these rows."""
        if by_block.size == 1:
            return by_block.read().reshape(())
        start, shape = self.span(rows)
        grid = grid_of(self.shape, self.block)
        places = [np.arange(n) // size for n, size in zip(shape, self.block, strict=True)]
        places[0] = np.arange(start, start + shape[0]) // self.block[0]
        if self.groups:
            places[-1] = read_groups(self.groups, grid[-1])
        first, last = int(places[0][0]), int(places[0][-1])
        values = by_block.read(slice(first, last + 1)).reshape(-1, *grid[1:])
        places[0] -= first
        for axis, place in enumerate(places):
            if values.shape[axis] > 1:
                values = values.take(place, axis)
        return values


def read_groups(groups: Tensor, count: int) -> NDArray[np.intp]:
    """Each column's group, of which there are `count`."""
    index = groups.read_stored().astype(np.intp)
    if index.min() < 0 or index.max() >= count:
        raise TerrainError(f"a g_idx names groups outside the {count} that have scales: the file is corrupt")
    return index


def grid_of(shape: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    """The number of blocks along each axis. The last of them may be cut short."""
    return tuple(-(-n // size) for n, size in zip(shape, block, strict=True))


def block_of(
    shape: tuple[int, ...], grid: tuple[int, ...], declared: Sequence[object] = ()
) -> tuple[int, ...] | None:
    """The shape of a scale's block: one that the config declares, else the even split or the usual 128."""
    if math.prod(grid) == 1:
        return tuple(max(n, 1) for n in shape)
    grid = grid + (1,) * (len(shape) - len(grid))
    if len(grid) != len(shape) or not all(grid) or not all(shape):
        return None
    leading = [1] * (len(shape) - 2)
    even = [n // count if n % count == 0 else 0 for n, count in zip(shape, grid, strict=True)]
    usual = [*leading, 128, 128]
    if all(count in (1, n) for n, count in zip(shape, grid, strict=True)):
        blocks = [even]
    elif stated := [[*leading, *block[-2:]] for block in declared if isinstance(block, list)]:
        blocks = stated
    elif all(size & (size - 1) == 0 for size in even):
        blocks = [even, usual]
    else:  # an even split into blocks of 100 is less likely than a ragged last block of 128
        blocks = [usual, even]
    for block in blocks:
        valid = len(block) == len(shape) and all(isinstance(size, int) and size > 0 for size in block)
        if valid and grid_of(shape, block) == grid:
            return tuple(block)
    return None


def as_scale(scale: Tensor) -> Tensor:
    """A scale that is stored as a byte is a power of two."""
    is_exponent = scale.dtype == "uint8" and len(scale.shape) > 1
    return Packed(scale.shape, "float32", scale, 8, "e8m0") if is_exponent else scale


def is_real(tensor: Tensor) -> bool:
    return "float" in tensor.dtype


def present(checkpoint: Checkpoint, parts: Mapping[str, str]) -> dict[str, str]:
    """Those of a group's optional parts that the checkpoint has."""
    return {key: what for key, what in parts.items() if key in checkpoint.tensors}


def misfit(checkpoint: Checkpoint, key: str, scheme: str) -> TerrainError:
    """The refusal of a group of tensors that has a scheme's names, and not its shapes or types."""
    module = key.rpartition(".")[0] + "."
    beside = [(name, t) for name, t in checkpoint.tensors.items() if name.startswith(module)]
    found = ", ".join(f"{name.removeprefix(module)} {t.dtype} {list(t.shape)}" for name, t in beside[:5])
    return TerrainError(
        f"{key} is quantised as {scheme}, but incomplete or in a variant that is not read ({found}); {CURE}"
    )
