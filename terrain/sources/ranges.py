"""The one interface through which the bytes of a checkpoint are read, wherever they are."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from terrain import limits
from terrain.errors import TerrainError, first_line

Bytes = NDArray[np.uint8]
_STREAM_BUFFER = 2**18


class File(ABC):
    """Bytes that can be read by range: a local file, or one on the Hub.

    It is picklable and hashable, and holds nothing open. `str` names it for a message, and `repr` holds no
    folder, so that it is the same on every machine.

    Example:
        length = int.from_bytes(file.read_header(0, 8), "little")
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """The file's name, without its folder."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of bytes."""

    @abstractmethod
    def read(self, offset: int, count: int) -> Bytes:
        """Exactly `count` bytes from `offset` on, in a new array. Raises TerrainError if there are fewer."""

    @property
    def at_hand(self) -> bool:
        """False where only the headers of a remote file should be fetched."""
        return True

    def read_many(self, ranges: Sequence[tuple[int, int]]) -> list[Bytes]:
        """As `read`, for each offset and count. A remote file fetches them side by side."""
        return [self.read(offset, count) for offset, count in ranges]

    def read_header(self, offset: int, count: int) -> bytes:
        """As `read`, for a length that the file itself states: one past the limit or the end is refused."""
        limits.check(f"the size of the header of {self}", count, limits.HEADER_BYTES)
        if offset < 0 or count < 0 or offset + count > self.size:
            raise self.corrupt("its header runs past its end")
        return self.read(offset, count).tobytes()

    def open(self) -> BinaryIO:
        """A seekable stream, for a header of unknown length or a library that wants a file object."""
        return io.BufferedReader(_Stream(self), _STREAM_BUFFER)

    def corrupt(self, cause: str) -> TerrainError:
        """The error to raise for a file that breaks the rules of its format."""
        return TerrainError(f"{self} is cut short or corrupt ({cause}); download or save it again")

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Report whatever a parser raises as this file's corruption. A format's own function runs inside it."""
        try:
            yield
        except TerrainError:
            raise
        except ImportError as error:
            raise TerrainError(f"the format of {self} needs a package that is missing ({error})") from error
        except Exception as error:
            if isinstance(error, OSError) and error.filename:
                raise
            raise self.corrupt(first_line(error)) from error

    def __repr__(self) -> str:
        return f"File({self.name!r})"


@dataclass(frozen=True, repr=False)
class LocalFile(File):
    """A file on a disk.

    Example:
        terrain.LocalFile(Path("model.safetensors")).read_header(0, 8)
    """

    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def read(self, offset: int, count: int) -> Bytes:
        # A plain read: the pages of a memory map would stay resident, and add up to the whole model.
        raw = np.empty(count, np.uint8)
        done = 0
        with open(self.path, "rb", buffering=0) as stream:  # a buffer costs further system calls
            stream.seek(offset)
            while done < count and (more := stream.readinto(raw.data[done:])):
                done += more
        if done != count:
            raise TerrainError(f"{self} is cut short, or changed while it was being read")
        return raw

    def open(self) -> BinaryIO:
        return self.path.open("rb")

    def __str__(self) -> str:
        return str(self.path)


class DistantFile(File):
    """A file so far away that its ranges are worth asking for ahead, and several at a time."""

    @abstractmethod
    def fetch(self, offset: int, count: int) -> Bytes:
        """One range, straight from where the file is."""


class Span(NamedTuple):
    """A range of a file's bytes.

    Example:
        def spans(self):
            yield terrain.Span(self.file, self.offset, self.length)
    """

    file: File
    offset: int
    length: int


class _Stream(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self.file, self.position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self.position, self.file.size)[whence]
        if position < 0:
            raise OSError("cannot seek before the start of a file")
        self.position = position
        return position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        count = max(min(len(buffer), self.file.size - self.position), 0)
        if count:
            buffer[:count] = self.file.read(self.position, count).data
        self.position += count
        return count
