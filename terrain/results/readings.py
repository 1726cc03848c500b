"""What a reading plugin is: it draws conclusions from a finished table."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from terrain.errors import first_line
from terrain.registry import plugins
from terrain.results.result import Result


@dataclass(frozen=True)
class Finding:
    """Something wrong with a tensor. `text` is a sentence that says what it means."""

    kind: str
    tensor: str
    text: str


@dataclass
class Conclusions:
    """`remarks` are sentences for people; `data` joins the top level of the JSON summary.

    `brief` is the word that stands for a comparison in a matrix of several.
    """

    remarks: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    brief: str = ""
    failures: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Reading:
    function: Callable[[Result], Conclusions | None]


def reading(function: Callable[[Result], Conclusions | None]) -> Reading:
    """Make a reading of a function that is given every result, and returns None where it has nothing to say."""
    return Reading(function)


@lru_cache(maxsize=1)
def conclude(result: Result) -> Conclusions:
    """What all readings say. They run when a result is shown, so stored results gain from new ones."""
    total = Conclusions()
    for name, plugin in plugins(Reading).working.items():
        try:
            part = plugin.value.function(result) or Conclusions()
        except Exception as error:
            total.failures[f"reading {name}"] = f"{type(error).__name__}: {first_line(error)}"
            continue
        total.remarks += part.remarks
        total.findings += part.findings
        total.data |= part.data
        total.brief = total.brief or part.brief
    return total
