"""Computing a thing once, while several threads are at work."""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import cast


def once[F: Callable[..., object]](function: F) -> F:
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
