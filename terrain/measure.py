"""What a metric plugin is."""

from __future__ import annotations  # or `inspect.signature` fails on the names under TYPE_CHECKING

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from terrain.aliases import Json
from terrain.signatures import parameters_of

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from terrain.model.sites import Address

SPREADS = 4
_ROUNDING = 1e-12  # a gap that float64 arithmetic can leave
Symmetry = Literal["order", "rotation", "rescaling"]
SYMMETRIES: tuple[Symmetry, ...] = get_args(Symmetry)


class Scope(NamedTuple):
    """Which command runs a metric, and on what. docs/plugins.md gives each scope's arguments."""

    command: str
    models: int = 1  # how many it compares
    finite: bool = False  # it is spared NaN and infinite values, whose rows are null
    vectors: bool = False  # it is given biases and gains too


SCOPES = {
    "matrix": Scope("profile", finite=True),
    "tensor": Scope("profile", vectors=True),
    "attention": Scope("profile"),
    "layers": Scope("profile", finite=True),
    "model": Scope("profile"),
    "pair": Scope("compare", 2, finite=True),
    "tensor_pair": Scope("compare", 2, vectors=True),
    "merge": Scope("compare", 3, vectors=True),
    "neurons": Scope("probe"),
    "residual": Scope("probe"),
    "ablation": Scope("probe"),
    "layer_pairs": Scope("probe", 2),
}


def scopes_of(command: str) -> tuple[str, ...]:
    """The scopes that a command runs, except those that need a third model as a base."""
    return tuple(name for name, s in SCOPES.items() if s.command == command and s.models <= 2)


PROFILE_SCOPES, PAIR_SCOPES = scopes_of("profile"), scopes_of("compare")


@dataclass(frozen=True)
class Statistic:
    """One number that a metric reports.

    Attributes:
        meaning: One line, for screens and pages.
        least_effect: The smallest gap to chance that matters.
        relative: Whether `least_effect` is a share of the chance level.
        headline: Summaries show the statistics for which this is above 0, the highest first.
        reciprocal: Whether it is skewed and 1/value is not. Its gap is then judged on 1/value, so give as
            `chance_sd` the standard deviation of 1/value, multiplied by the square of the chance level.
        unchanged_by: The changes to the weights that leave it alone, as they do the model's function: the
            "order" of neurons, a "rotation" of the residual stream, and "rescaling" a norm's gain against the
            matrices that read it. `terrain plugin check` tests each.
        skewed: Whether its chance level and its summaries are medians. `reciprocal` implies it.

    Example:
        terrain.Statistic("Share of positive weights", least_effect=0.01, unchanged_by=["order"])
    """

    meaning: str
    least_effect: float = 0.02
    relative: bool = False
    headline: int = 0
    reciprocal: bool = False
    unchanged_by: Collection[Symmetry] = ()
    skewed: bool = False

    def __post_init__(self) -> None:
        if not set(self.unchanged_by) <= set(SYMMETRIES):
            raise ValueError(
                f"unchanged_by takes a list of {', '.join(SYMMETRIES)}, not {self.unchanged_by!r}"
            )
        # A stored result has a list, and has to give an equal statistic.
        object.__setattr__(self, "unchanged_by", tuple(s for s in SYMMETRIES if s in self.unchanged_by))

    @property
    def is_skewed(self) -> bool:
        """Whether its chance level and its summaries are medians."""
        return self.skewed or self.reciprocal

    def band(self, chance: float, chance_sd: float) -> tuple[float, float]:
        """The values that count as chance: those within four standard deviations, or too close to matter."""
        least = max(self.least_effect * (abs(chance) if self.relative else 1), _ROUNDING)
        low, high = chance - SPREADS * chance_sd, chance + SPREADS * chance_sd
        if self.reciprocal:
            # The band is symmetric in 1/value, so its ends change places.
            low, high = chance**2 / high, (chance**2 / low if low > 0 else math.inf)
        return min(low, chance - least), max(high, chance + least)

    def beyond(self, value: float, chance: float, chance_sd: float) -> int:
        """+1 above that band, −1 below it, and 0 inside."""
        low, high = self.band(chance, chance_sd)
        if value > high:
            return 1
        return -1 if value < low else 0


@dataclass(frozen=True)
class Value:
    """One row of results.

    Attributes:
        statistic: One of the names that the metric declares.
        value: None or NaN is stored as a null.
        chance: What it would be without the structure in question.
        chance_sd: Its standard deviation in that case.
        note: A remark, such as why there is no value.
        values: A list that belongs to the row, such as a spectrum.
        head: The attention head that it is about.
        role: Which of an attention block's weights the row is filed under.
        at: For a metric of the whole model, the weight that the row is filed under.
        other: A second weight that the row is about.
        other_head: A head of that second weight.

    Example:
        yield terrain.Value("positive", share, chance=0.5, chance_sd=0.5 / w.size**0.5)
    """

    statistic: str
    value: float | None = None
    chance: float | None = None
    chance_sd: float | None = None
    note: str | None = None
    values: ArrayLike | None = None
    head: int | None = None
    role: str = "q"
    at: Address | None = None
    other: Address | None = None
    other_head: int | None = None


class Undefined(Exception):
    """Raised by a metric: its remaining statistics are null, for the reason given.

    Example:
        raise terrain.Undefined("the matrix is all zeros")
    """

    def __init__(self, reason: str, role: str = "q") -> None:
        super().__init__(reason)
        self.role = role


@dataclass(frozen=True)
class Metric:
    """See `terrain.metric`, which makes one."""

    function: Callable[..., Iterable[Value]]
    on: str
    statistics: Mapping[str, Statistic]
    by_default: bool = True

    @property
    def scope(self) -> Scope:
        return SCOPES[self.on]

    @property
    def settings(self) -> Json:
        """The function's keyword-only parameters, with their defaults."""
        parameters = parameters_of(self.function).values()
        return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.function) or "").partition("\n")[0]


def metric(
    on: str, /, *, by_default: bool = True, **statistics: Statistic
) -> Callable[[Callable[..., Iterable[Value]]], Metric]:
    """Make a metric of a function that yields a `Value` for each of the statistics named here.

    Args:
        on: The scope, which says what the function receives: a key of `SCOPES`, such as "matrix".
        by_default: If false, it runs only when `--metrics` names it.
        statistics: What it reports, by name.

    Returns:
        A decorator, whose result is what an entry point of `terrain.metrics` names.

    Example:
        @metric("matrix", rms=Statistic("The typical size of a weight"))
        def size(w):
            yield Value("rms", w.rms)
    """
    if on not in SCOPES:
        raise ValueError(f"a metric is on one of {', '.join(SCOPES)}, not on {on!r}")
    return lambda function: Metric(function, on, statistics, by_default)
