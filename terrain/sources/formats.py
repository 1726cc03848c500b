"""What a format plugin is. It stands here, since choosing a folder's files needs to know the formats."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from terrain.errors import TerrainError
from terrain.registry import plugins
from terrain.sources.ranges import File

EXPORTS = 50  # formats of a higher rank are read only where a folder has nothing else
_MAGIC_BYTES = 512
Gather = Callable[[str, Collection[str]], Sequence[str]]


@dataclass(frozen=True)
class Format:
    """See `terrain.file_format`, which makes one."""

    function: Callable[..., object]
    magic: bytes | None
    suffixes: tuple[str, ...]
    gather: Gather | None
    rank: int

    def recognises(self, file: File) -> bool:
        """Whether the file starts as this format's do."""
        return self.matches(_start(file))

    def matches(self, start: bytes) -> bool:
        return self.magic is not None and bool(re.match(self.magic, start, re.DOTALL))


def _start(file: File) -> bytes:
    return file.read(0, min(_MAGIC_BYTES, file.size)).tobytes()


def recognise(file: File) -> Format:
    """A file's format, by its first bytes, since a suffix may mislead."""
    start = _start(file)
    for found in formats():
        if found.matches(start):
            return found
    raise TerrainError(f"no installed format reads {file}; see `terrain list`")


def formats() -> list[Format]:
    """The installed formats, the preferred one first."""
    return sorted((plugin.value for plugin in plugins(Format).working.values()), key=lambda found: found.rank)


def suffixes() -> list[str]:
    """The suffixes of files that hold weights, the preferred one first."""
    return [suffix for found in formats() for suffix in found.suffixes]


def rank(name: str) -> int | None:
    """The rank of the format that a file's suffix stands for; None if it stands for none."""
    if "." not in name:
        return None
    return next((found.rank for found in formats() if suffix_of(name) in found.suffixes), None)


def suffix_of(name: str) -> str:
    return name.rpartition(".")[2].lower()


def gathered(name: str, names: Collection[str]) -> tuple[Format, Sequence[str]] | None:
    """The format that reads the file `name` together with others of `names`, and all those files."""
    for found in formats():
        if found.gather and (members := found.gather(name, names)):
            return found, members
    return None
