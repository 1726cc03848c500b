"""What the processes of a distributed run agree on. One of them, the writer, measures."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from terrain.errors import TerrainError, first_line


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_writer() -> bool:
    return not is_distributed() or dist.get_rank() == 0


def from_the_writer(answer: bool) -> bool:
    """Every rank has to call this."""
    answers = [answer]
    if is_distributed():
        dist.broadcast_object_list(answers, src=0)
    return answers[0]


@contextmanager
def failing_together() -> Iterator[None]:
    """If the block fails on any rank it fails on all, so that none goes on to wait for the others.

    Every rank has to enter it, and the block itself must not communicate.
    """
    failure = None
    try:
        yield
    except Exception as error:
        failure = f"{type(error).__name__} on rank {dist.get_rank()}: {first_line(error)}"
    failures: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(failures, failure)
    if first := next(filter(None, failures), None):
        raise TerrainError(first)
