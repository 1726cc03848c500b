"""Computing a thing once, while several threads are at work."""

import functools
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import TYPE_CHECKING, TypeVar, cast

__all__ = ["cached_property", "once"]
F = TypeVar("F", bound=Callable[..., object])

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """Python 3.11's has one lock for all instances, so that only one thread could decompose at a time."""

        def __init__(self, function: Callable[..., object]) -> None:
            super().__init__(function)
            self.lock = nullcontext()


def once(function: F) -> F:
    """Cache a costly function, such as a chance level. Threads that ask at the same time wait for one call.

    Args:
        function: Takes hashable arguments by position.

    Returns:
        The cached function.

    Example:
        @terrain.once
        def chance(rows, columns):
            return terrain.gaussian_spectra((rows, columns))[:, 0].mean()
    """
    cached = functools.lru_cache(maxsize=256)(function)
    locks: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)

    @functools.wraps(function)
    def wrapper(*arguments: Hashable) -> object:
        with locks[arguments]:
            return cached(*arguments)

    return cast(F, wrapper)
