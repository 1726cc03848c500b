"""Texts and pictures, and what a reader plugin is."""

from __future__ import annotations  # or `inspect.signature` fails on the names under TYPE_CHECKING

import os
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING

from terrain.aliases import Json
from terrain.errors import TerrainError
from terrain.files import digest
from terrain.registry import OWN_PACKAGE, plugins

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PAIRED = 2048  # samples that keep a row for the metrics on pairs of layers
_NAMES_KEPT = 100


@dataclass(frozen=True)
class Sample:
    """A text, a picture, or both.

    Attributes:
        text: What a text model reads.
        picture: Loads the picture as an RGB square with the given side.
        picture_key: Changes whenever the picture does.

    Example:
        Sample("A dog runs", lambda side: photo.resize((side, side)), "dog-1")
    """

    text: str | None = None
    picture: Callable[[int], Image] | None = None
    picture_key: str = ""


@dataclass(frozen=True)
class Samples:
    """A data set. Either all of its items have a text or none has, and likewise a picture.

    Attributes:
        items: The samples.
        skipped: What was left out, each with the reason.
        part: What chose the items, if they are only a part of the file.

    Example:
        Samples([Sample("A dog runs"), Sample("A cat sleeps")])
    """

    items: Sequence[Sample]
    skipped: Mapping[str, str] = field(default_factory=dict)
    part: str | None = None

    @property
    def has_texts(self) -> bool:
        """Whether a text model can read the items."""
        return self.items[0].text is not None

    @property
    def has_pictures(self) -> bool:
        """Whether a vision model can read the items."""
        return self.items[0].picture is not None

    def drawn(self, most: int | None, seed: int) -> Samples:
        """At most that many. Where a run will use only the first ones, they are put in random order."""
        count = min(most or len(self.items), len(self.items))
        if len(self.items) <= min(count, MOST_PAIRED):
            return self
        return replace(self, items=random.Random(seed).sample(self.items, count))

    def record(self) -> Json:
        """What a result file says about the data."""
        skipped = {
            PureWindowsPath(name).name if PureWindowsPath(name).anchor else name: reason
            for name, reason in list(self.skipped.items())[:_NAMES_KEPT]
        }
        return {
            "fingerprint": digest([(item.text, item.picture_key) for item in self.items]),
            "samples": len(self.items),
            "texts": self.has_texts,
            "pictures": self.has_pictures,
            "part": self.part,
            "skipped_count": len(self.skipped),
            "skipped": skipped,
        }


@dataclass(frozen=True)
class DataFiles:
    """What the user gave as `--data`, `--images` and `--split`.

    Example:
        DataFiles(Path("captions.csv"), images=Path("photos"))
    """

    path: Path
    images: Path | None = None
    split: Path | None = None

    @property
    def name(self) -> str:
        """The last part of the path, which names the result."""
        return Path(os.path.abspath(self.path)).name.encode(errors="replace").decode()


@dataclass(frozen=True)
class Reader:
    function: Callable[[DataFiles], Samples | None]


def reader(function: Callable[[DataFiles], Samples | None]) -> Reader:
    """Make a reader of data, for the entry-point group `terrain.readers`.

    Args:
        function: Returns the samples, or None if the files are not of its kind. terrain's own is asked last.

    Returns:
        The plugin, for an entry point to name.

    Example:
        @reader
        def verses(data):
            if data.path.suffix == ".poem":
                return Samples([Sample(verse) for verse in data.path.read_text().split("\\n\\n")])
    """
    return Reader(function)


def read_samples(data: DataFiles) -> Samples:
    for plugin in sorted(plugins(Reader).working.values(), key=lambda plugin: plugin.package == OWN_PACKAGE):
        if (samples := plugin.value.function(data)) is not None:
            if not samples.items:
                raise TerrainError(f"{data.path}: holds no samples")
            return samples
    raise TerrainError(f"{data.path}: no installed reader opens it")
