"""What a metric plugin is."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

Scope = Literal["matrix", "tensor", "attention", "layers", "pair", "tensor_pair", "merge"]
PROFILE_SCOPES = ("matrix", "tensor", "attention", "layers")
PAIR_SCOPES = ("pair", "tensor_pair")
SPREADS = 4


@dataclass(frozen=True)
class Statistic:
    """One number that a metric reports.

    A gap to chance matters from `least_effect` on, as a share of chance if `relative`. Summaries show the
    statistics whose `headline` is above 0, the highest first. A `reciprocal` statistic is skewed, and 1/value
    is not: its gap is measured on that scale, and its `chance_sd` is chance² times the spread of 1/value.
    """

    meaning: str
    least_effect: float = 0.02
    relative: bool = False
    headline: int = 0
    reciprocal: bool = False

    def band(self, chance: float, chance_sd: float) -> tuple[float, float]:
        """The values that count as chance: those within four spreads of it, or too close to matter."""
        least = self.least_effect * (abs(chance) if self.relative else 1)
        low, high = chance - SPREADS * chance_sd, chance + SPREADS * chance_sd
        if self.reciprocal:
            low, high = chance**2 / high, chance**2 / low if low > 0 else math.inf
        return min(low, chance - least), max(high, chance + least)

    def beyond(self, value: float, chance: float, chance_sd: float) -> int:
        """+1 above that band, −1 below it, and 0 inside."""
        low, high = self.band(chance, chance_sd)
        return 1 if value > high else -1 if value < low else 0


@dataclass(frozen=True)
class Value:
    """One row of results. `role` says which of an attention block's tensors it is filed under."""

    statistic: str
    value: float | None = None
    chance: float | None = None
    chance_sd: float | None = None
    note: str | None = None
    values: Any = None
    head: int | None = None
    role: str = "q"


class Undefined(Exception):
    """Raised by a metric: its remaining statistics are null, for the reason given."""

    def __init__(self, reason: str, role: str = "q") -> None:
        super().__init__(reason)
        self.role = role


@dataclass(frozen=True)
class Metric:
    function: Callable[..., Iterable[Value]]
    on: Scope
    statistics: Mapping[str, Statistic]

    @property
    def settings(self) -> dict[str, Any]:
        """The function's keyword-only parameters, with their defaults."""
        parameters = inspect.signature(self.function).parameters.values()
        return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.function) or "").partition("\n")[0]


def metric(on: Scope, /, **statistics: Statistic) -> Callable[[Callable[..., Iterable[Value]]], Metric]:
    """Make a metric of a function that yields a `Value` for each of the statistics named here.

    `on` says what the function receives:
    - "matrix": a finite `Matrix`; "tensor": any stored tensor, vectors and non-finite ones too
    - "attention": an `Attention`
    - "layers": a matrix, and the one with its role in the layer before, or None
    - "pair", "tensor_pair": the two models' matrices, or any two tensors, at one address
    - "merge": those two tensors and the base model's
    """
    if on not in get_args(Scope):
        raise ValueError(f"a metric is on one of {', '.join(get_args(Scope))}, not on {on!r}")
    return lambda function: Metric(function, on, statistics)
