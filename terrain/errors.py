"""The one exception that users see."""

from collections.abc import Iterable
from difflib import get_close_matches


class TerrainError(Exception):
    """A fault in the input or the environment, explained in one line.

    Example:
        raise terrain.TerrainError(f"{key} has no scale; download the model again")
    """


def unknown(what: str, name: str, known: Iterable[str], advice: str = "") -> TerrainError:
    """An error for a name that is not among `known`, with the near ones if there are any."""
    names = sorted(known)
    near = get_close_matches(name.lower(), names, cutoff=0.6)
    if near:
        advice = f"Did you mean {' or '.join(near)}?"
    elif not advice:
        advice = f"Choose from: {', '.join(names)}."
    return TerrainError(f"unknown {what} {name!r}. {advice}")


def first_line(error: BaseException) -> str:
    """A library's exception, cut down to fit inside a one-line message."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
