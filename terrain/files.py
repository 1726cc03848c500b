"""Small file operations that several steps share."""

import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from terrain import limits
from terrain.aliases import Json
from terrain.errors import TerrainError, first_line


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Write a file so that nobody sees it half written.

    Args:
        path: Its folder is made if need be.

    Returns:
        A temporary path, which replaces `path` once the block succeeds.

    Example:
        with terrain.atomic_path("notes.txt") as draft:
            draft.write_text("done")
    """
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def read_json(path: Path) -> Json:
    """The object in a config or index file."""
    return parse_json(str(path), path.stat().st_size, path.read_bytes)


def parse_json(label: str, size: int, read: Callable[[], bytes]) -> Json:
    """As `read_json`, for bytes from anywhere. They are not read if `size` is past the limit."""
    limits.check(f"the size of {label}", size, limits.JSON_BYTES)
    try:
        content = json.loads(read())
    except (ValueError, RecursionError) as error:
        raise TerrainError(f"{label} is not valid JSON: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise TerrainError(f"{label} should hold a JSON object")
    return content


def digest(*parts: object) -> str:
    """A hash of plain data that is the same in every process."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def without_home(text: str) -> str:
    """For a library's message that goes into a result: a path in it would give away the user's name."""
    return text.replace(str(Path.home()) + os.sep, "~" + os.sep)
