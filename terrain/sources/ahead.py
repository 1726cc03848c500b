"""Fetches the ranges that a task will read while it computes on the earlier ones."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import numpy as np

from terrain.sources.ranges import Bytes, DistantFile, Span

CONNECTIONS = 16
PIECE = 8 * 2**20  # the bytes of one request
AHEAD = 64 * 2**20  # that a task fetches before it needs them
BEHIND = 64 * 2**20  # that it keeps, besides the tensor in hand, for a metric that makes a second pass
SMALL = 2**16  # a range of this size that was not foreseen, such as a norm's gain, is fetched once a task


@cache
def connections() -> ThreadPoolExecutor:
    """The threads that all requests of this process share."""
    return ThreadPoolExecutor(CONNECTIONS, "terrain-fetch")


def _pieces(span: Span) -> list[Span]:
    stop = span.offset + span.length
    return [Span(span.file, at, min(PIECE, stop - at)) for at in range(span.offset, stop, PIECE)]


def _start(piece: Span) -> Future[Bytes]:
    assert isinstance(piece.file, DistantFile)
    return connections().submit(piece.file.fetch, piece.offset, piece.length)


class _Plan:
    """The spans that one task will read, in order and cut into pieces, and the pieces that it holds."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self.wholes = {piece: span for span in spans for piece in _pieces(span)}
        self.order = list(self.wholes)
        self.by_file = defaultdict(list)
        for piece in sorted(self.order, key=lambda piece: piece.offset):
            self.by_file[piece.file].append(piece)
        self.position = {piece: number for number, piece in enumerate(self.order)}
        self.unforeseen: dict[Span, Bytes] = {}
        self.started = 0  # the pieces before this one have been asked for once
        self.waiting: dict[Span, Future[Bytes]] = {}
        self.used: dict[Span, Future[Bytes]] = {}  # the one that was used last comes last

    def find(self, file: DistantFile, offset: int) -> Span | None:
        """The piece that holds a byte."""
        pieces = self.by_file.get(file, [])
        after = bisect_right(pieces, offset, key=lambda piece: piece.offset)
        if not after:
            return None
        piece = pieces[after - 1]
        return piece if offset < piece.offset + piece.length else None

    def take(self, piece: Span) -> Bytes:
        """A piece's bytes. The pieces after it are asked for, and old ones are let go."""
        holder = self.used if piece in self.used else self.waiting
        future = self.used[piece] = holder.pop(piece) if piece in holder else _start(piece)
        self.look_ahead(self.position[piece])
        others = [old for old in self.used if self.wholes[old] != self.wholes[piece]]
        excess = sum(old.length for old in others) - BEHIND
        for old in others:
            if excess > 0:
                excess -= old.length
                del self.used[old]
        return future.result()

    def look_ahead(self, position: int) -> None:
        """Pieces that the task has passed over count too, or they could add up to all of its weights."""
        ahead = sum(piece.length for piece in self.waiting if self.position[piece] > position)
        room = min(AHEAD - ahead, 4 * AHEAD - sum(piece.length for piece in self.waiting))
        while self.started < len(self.order) and room > 0:
            piece = self.order[self.started]
            self.started += 1
            if piece not in self.used:
                self.waiting[piece] = _start(piece)
                room -= piece.length


_PLAN: ContextVar[_Plan | None] = ContextVar("plan", default=None)


@contextmanager
def reading_ahead(spans: Iterable[Span]) -> Iterator[None]:
    """Within this, the thread's reads of distant files find these spans fetched, in about this order."""
    plan = _Plan(span for span in spans if isinstance(span.file, DistantFile))
    token = _PLAN.set(plan)
    try:
        plan.look_ahead(-1)
        yield
    finally:
        _PLAN.reset(token)
        for future in plan.waiting.values():
            future.cancel()


def read_distant(file: DistantFile, offset: int, count: int) -> Bytes:
    """From the pieces that the thread's plan has, and otherwise by requests side by side."""
    plan, values, done = _PLAN.get(), np.empty(count, np.uint8), 0
    while plan and done < count and (piece := plan.find(file, offset + done)):
        part = plan.take(piece)[offset + done - piece.offset :][: count - done]
        values[done : done + len(part)] = part
        done += len(part)
    wanted = Span(file, offset + done, count - done)
    if plan and 0 < wanted.length <= SMALL:
        if wanted not in plan.unforeseen:
            if len(plan.unforeseen) * SMALL >= BEHIND:
                plan.unforeseen.clear()
            plan.unforeseen[wanted] = file.fetch(wanted.offset, wanted.length)
        values[done:] = plan.unforeseen[wanted]
        return values
    rest = _pieces(wanted)
    for part in connections().map(lambda piece: file.fetch(piece.offset, piece.length), rest):
        values[done : done + len(part)] = part
        done += len(part)
    return values
