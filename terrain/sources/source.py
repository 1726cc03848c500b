"""What a name resolves to."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from terrain.aliases import Json
from terrain.errors import TerrainError
from terrain.files import digest

# All but "all" leave the weights on the Hub. "headers" reads only their headers there. "stream" reads their
# values too, and stores not even the config.
Download = Literal["all", "stream", "headers", "config"]
Stamp = tuple[int, int, int, int]


@dataclass(frozen=True)
class Preset:
    """A short name's place on the Hugging Face Hub.

    Example:
        terrain.Preset("stabilityai/stable-diffusion-xl-base-1.0", subfolder="unet")
    """

    repo: str
    subfolder: str | None = None


@dataclass(frozen=True)
class Source:
    """One model's files.

    `origin` says which model this is, and `fingerprint` changes whenever its weights or config do.
    `index` maps tensors to shards, where the model has such a file. `stamps` has one for each local file.
    `beside` names the other checkpoints of its folder, and `adapters_beside` the unapplied updates there.

    Example:
        [file.name for file in terrain.locate("t5-small").files]
    """

    name: str
    origin: str
    fingerprint: str
    folder: Path
    files: tuple[Path, ...]
    config: Json
    index: dict[str, str]
    repo: str | None = None
    revision: str | None = None
    subfolder: str | None = None
    component: str | None = None
    stamps: tuple[Stamp, ...] = ()
    warnings: tuple[str, ...] = ()  # sentences, where these may not be the weights that the name stands for
    beside: tuple[str, ...] = ()
    adapters_beside: tuple[str, ...] = ()
    streamed: bool = False  # the files that are not in the Hub cache are read by range requests

    def require_unchanged(self) -> None:
        """Raise if a file is no longer the one whose header was read: its rows could mix two models."""
        for file, before in zip(self.files, self.stamps, strict=False):
            if not file.exists() or stamp(file) != before:
                raise TerrainError(
                    f"{file} was changed or removed while it was being read; run again once it is written"
                )


def stamp(file: Path) -> Stamp:
    """The change time, unlike the modification time, cannot be set back by a copy or an editor."""
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def local_origin(path: str) -> str:
    """Name a local file in a result that people share, without saying where it is.

    Args:
        path: Absolute.

    Returns:
        A digest, the same for the same path.

    Example:
        terrain.local_origin(str(Path("data.txt").resolve()))
    """
    return f"local:{digest(path)}"
