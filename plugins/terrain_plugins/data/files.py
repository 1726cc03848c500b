"""Reading and hashing files, with every failure turned into one line that names the file."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import terrain

MOST_TEXT_BYTES = 2**30
NOT_UTF8 = "is not UTF-8 text; save it as UTF-8 ('CSV UTF-8' in Excel)"


def read_text(path: Path) -> str:
    if path.stat().st_size > MOST_TEXT_BYTES:
        raise ValueError("is over 1 GB, and a text file is read whole; give a part of it")
    text = path.read_text(encoding="utf-8-sig")
    if "\0" in text:  # UTF-16 without a byte-order mark would pass as UTF-8
        raise ValueError(f"holds NUL bytes, so it {NOT_UTF8}")
    return text


def digest(*parts: object) -> str:
    """A short stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise terrain.TerrainError(f"{path}: {NOT_UTF8}") from error
    except json.JSONDecodeError as error:
        raise terrain.TerrainError(f"{path}: is not valid JSON: {error}") from error
    except OSError as error:
        raise terrain.TerrainError(f"{path}: {error.strerror or error}") from error
    except ValueError as error:
        raise terrain.TerrainError(f"{path}: {error}") from error
