"""What a name resolves to."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

# "headers" leaves safetensors files on the Hub, which can serve their headers alone; "config" leaves all weights.
Download = Literal["all", "headers", "config"]


@dataclass(frozen=True)
class Preset:
    """A short name's place on the Hugging Face Hub."""

    repo: str
    subfolder: str | None = None


@dataclass(frozen=True)
class Source:
    """One model's files.

    `origin` says which model this is, and `fingerprint` changes whenever its weights or config do.
    `index` maps tensors to shards, where the model has such a file.
    """

    name: str
    origin: str
    fingerprint: str
    folder: Path
    files: tuple[Path, ...]
    config: dict[str, Any]
    index: dict[str, str]
    repo: str | None = None
    revision: str | None = None
    subfolder: str | None = None
    component: str | None = None
