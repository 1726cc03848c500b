"""What a reading plugin is: it draws conclusions from a finished table."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache

from terrain.aliases import Json
from terrain.errors import TerrainError, first_line
from terrain.registry import plugins
from terrain.results.result import FOLDER, Result


@dataclass(frozen=True)
class Finding:
    """Something wrong with a tensor. `text` is a sentence that says what it means.

    In a comparison, `model` says whose tensor it is. In a run, `step` is the first checkpoint that shows it.

    Example:
        terrain.Finding("too large", row.tensor, "its norm is above 1,000.")
    """

    kind: str
    tensor: str
    text: str
    model: str | None = None
    step: int | None = None


@dataclass
class Conclusions:
    """What a reading says of one result.

    Attributes:
        remarks: Sentences for people.
        findings: What is broken.
        data: Joins the top level of the JSON summary.
        brief: The word that stands for a comparison in a matrix of several.
        failures: The readings that raised an error, and how.
        notices: Shown like findings, but healthy models have them too.
        checked: What was looked at, and for what. Without it, the lack of findings means nothing.
        ignored: The findings that `--ignore` accepted.

    Example:
        terrain.Conclusions(remarks=["Layer 3 is the widest."], data={"widest": 3})
    """

    remarks: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    data: Json = field(default_factory=dict)
    brief: str = ""
    failures: dict[str, str] = field(default_factory=dict)
    notices: list[Finding] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    ignored: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class Reading:
    function: Callable[[Result], Conclusions | None]


def reading(function: Callable[[Result], Conclusions | None]) -> Reading:
    """Make a reading: a plugin that draws conclusions whenever a result is shown.

    Args:
        function: Is given every result, and returns None where it has nothing to say.

    Returns:
        What an entry point of `terrain.readings` names.

    Example:
        @terrain.reading
        def size(result):
            return terrain.Conclusions(remarks=[f"{result.table.num_rows} rows"])
    """
    return Reading(function)


@lru_cache(maxsize=1)
def conclude(result: Result) -> Conclusions:
    """What all readings say. They run when a result is shown, so stored results gain from new ones."""
    total = Conclusions()
    if result.metadata.get("command") == FOLDER:
        return total  # rows of different models are no evidence about one
    for name, plugin in plugins(Reading).working.items():
        try:
            part = plugin.value.function(result) or Conclusions()
        except Exception as error:
            total.failures[f"reading {name}"] = f"{type(error).__name__}: {first_line(error)}"
            continue
        total.remarks += part.remarks
        total.findings += part.findings
        total.notices += part.notices
        total.checked += part.checked
        total.data |= part.data
        total.brief = total.brief or part.brief
    if result.metadata.get("strict"):
        total.findings, total.notices = total.findings + total.notices, []
    for kind, glob in result.metadata.get("ignore", ()):
        _ignore(total, kind, glob)
    return total


def _ignore(total: Conclusions, kind: str, glob: str) -> None:
    accepted = [f for f in total.findings + total.notices if f.kind == kind and fnmatchcase(f.tensor, glob)]
    if not accepted:
        total.remarks.append(f"--ignore '{kind}:{glob}' matches no finding.")
    total.ignored += accepted
    gone = set(accepted)
    total.findings = [finding for finding in total.findings if finding not in gone]
    total.notices = [notice for notice in total.notices if notice not in gone]


def findings_of(result: Result) -> list[Finding]:
    """The findings; an error, and not an empty list, if nothing looked for any or a plugin failed."""
    conclusions = conclude(result)
    failures = result.failures | conclusions.failures
    if failures and not conclusions.findings:
        plugin, cause = next(iter(failures.items()))
        raise TerrainError(f"{result.name} was not checked in full, since the {plugin} failed: {cause}")
    if not (conclusions.findings or conclusions.checked):
        raise TerrainError(f"{result.name} was not checked for damage; use `terrain check`")
    return conclusions.findings
