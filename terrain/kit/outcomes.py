"""What checks report."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Status = Literal["passed", "failed", "not checked"]


class Answer(NamedTuple):
    status: Status
    message: str


def passed(message: str) -> Answer:
    return Answer("passed", message)


def failed(message: str) -> Answer:
    return Answer("failed", message)


def not_checked(message: str) -> Answer:
    return Answer("not checked", message)


@dataclass(frozen=True)
class Outcome:
    """One check of one plugin. `model` is what an adapter was tried on.

    Example:
        [outcome.message for outcome in kit.check("bert") if outcome.status != "passed"]
    """

    kind: str
    plugin: str
    model: str | None
    check: str
    status: Status
    message: str

    @property
    def subject(self) -> str:
        """What was checked, as in "adapter bert on model"."""
        return f"{self.kind} {self.plugin}" + (f" on {self.model}" if self.model else "")

    def __str__(self) -> str:
        return f"{self.subject}: {self.check} {self.status}: {self.message}"


class Report(list[Outcome]):
    """Outcomes, in the order in which the checks ran.

    Example:
        kit.check("bert").require("attention")
    """

    @property
    def failures(self) -> list[Outcome]:
        """The outcomes that failed. One that is "not checked" is not among them."""
        return [outcome for outcome in self if outcome.status == "failed"]

    def require(self, *checks: str) -> None:
        """Raise AssertionError if any check failed, or if one of those named did not run and pass."""
        __tracebackhide__ = True  # pytest then shows the caller's line
        problems = [
            str(o) for o in self if o.status == "failed" or (o.check in checks and o.status != "passed")
        ]
        problems += [f"there is no check {name}" for name in checks if all(o.check != name for o in self)]
        if problems:
            raise AssertionError("\n".join(problems))
