"""Turn what users can cause into one line."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import click

from terrain.errors import TerrainError
from terrain.terminal import plain


def complain(message: str) -> None:
    click.echo(f"error: {plain(message)}", err=True)


@contextmanager
def explained() -> Iterator[list[Exception]]:
    """Print a fault of the input or the system, and add it to the list that is yielded."""
    failed: list[Exception] = []
    try:
        yield failed
    except BrokenPipeError:
        raise
    except (TerrainError, OSError, MemoryError) as error:
        failed.append(error)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            complain(f"{error.strerror}; make room, and the same command goes on from here")
        elif isinstance(error, OSError) and error.filename:
            complain(f"{error.filename}: {error.strerror}")
        else:
            complain(str(error) or "out of memory")
