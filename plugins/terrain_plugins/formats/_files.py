"""Files that lie inside other files."""

import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from terrain import File

_PIECE = 2**20


@dataclass(frozen=True, repr=False, eq=False)
class _Inner(File):
    """It goes by the name of the file that holds it."""

    outer: File

    @property
    def name(self) -> str:
        return self.outer.name

    def __str__(self) -> str:
        return str(self.outer)


@dataclass(frozen=True, repr=False)
class Window(_Inner):
    """`length` bytes of a file, from `start` on."""

    start: int
    length: int

    @property
    def size(self) -> int:
        return self.length

    @property
    def at_hand(self) -> bool:
        return self.outer.at_hand

    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        return self.outer.read(self.start + offset, count)


@dataclass(frozen=True, repr=False)
class Inflated(Window):
    """A deflated entry of a zip file, which has to be read from its start. It takes `packed` bytes there."""

    packed: int

    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        inflater, wanted = zlib.decompressobj(-zlib.MAX_WBITS), bytearray()
        taken = made = 0
        while len(wanted) < count:
            packed = inflater.unconsumed_tail
            if not packed and taken < self.packed:
                packed = self.outer.read(self.start + taken, min(_PIECE, self.packed - taken)).tobytes()
                taken += len(packed)
            try:
                piece = inflater.decompress(packed, 16 * _PIECE)
            except zlib.error as error:
                raise self.corrupt(str(error)) from error
            if not piece and (inflater.eof or not packed):
                raise self.corrupt("a compressed entry ends early")
            wanted += piece[max(offset - made, 0) : offset + count - made]
            made += len(piece)
        return np.frombuffer(wanted, np.uint8)


@dataclass(frozen=True, repr=False)
class ByteSwapped(Window):
    """Big-endian values of `width` bytes each, as little-endian ones."""

    width: int

    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        return super().read(offset, count).reshape(-1, self.width)[:, ::-1].flatten()


@dataclass(frozen=True, repr=False, eq=False)
class Decoded(_Inner):
    """Bytes that have no plain place in the file `outer`, and so are held in memory."""

    content: bytes

    @property
    def size(self) -> int:
        return len(self.content)

    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        return np.frombuffer(self.content, np.uint8, count, offset).copy()
