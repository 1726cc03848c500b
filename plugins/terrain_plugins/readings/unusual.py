"""What departs from its own neighbours. Any trained model departs from chance, so that says little by itself."""

import math
from collections.abc import Iterator, Sequence
from statistics import median
from typing import TypedDict

from terrain import (
    Address,
    Conclusions,
    Result,
    Row,
    Statistic,
    format_number,
    grouped,
    headlines,
    measured,
    reading,
)

FEWEST = 5  # layers or experts, for one of them to stand apart
NEIGHBOURS = 4
SPREADS = 6  # times the usual departure
EFFECTS = 5  # times the least gap that matters for the statistic
MOST = 50  # in the JSON


class Departure(TypedDict):
    metric: str
    statistic: str
    tensor: str
    place: str
    value: float
    neighbours: float
    chance: float
    spreads: float


@reading
def unusual(result: Result) -> Conclusions | None:
    """The matrices of a profile that are most unlike the layers beside them, or their fellow experts."""
    if result.metadata.get("command") != "profile":
        return None
    found: list[Departure] = []
    compared = False
    for metric, name in (key for key in headlines(result) if key[0] != "health"):
        rows = [row for row in measured(result, metric, name) if row.head is None and row.chance is not None]
        for series in families(rows):
            compared = True
            found += departures(series, metric, name, result.statistics[metric, name])
    if not compared:
        return Conclusions(data={"unusual": None})
    worst: dict[str, Departure] = {}
    for departure in sorted(found, key=lambda departure: -departure["spreads"]):
        worst.setdefault(departure["place"], departure)
    return Conclusions([sentence(list(worst.values()))], data={"unusual": list(worst.values())[:MOST]})


def families(rows: Sequence[Row]) -> Iterator[list[Row]]:
    """One role through the layers, or among the experts of one layer."""

    def family(row: Row) -> Address:
        return row.address._replace(layer=None) if row.expert is None else row.address._replace(expert=None)

    for series in grouped((row for row in rows if row.layer is not None), family).values():
        if len(series) >= FEWEST:
            yield sorted(series, key=lambda row: row.layer or 0)


def departures(series: Sequence[Row], metric: str, name: str, statistic: Statistic) -> Iterator[Departure]:
    """Gaps to chance are compared, and not values, since the shapes in one stack may differ."""
    chances = [row.chance or 0.0 for row in series]
    values = [row.value or 0.0 for row in series]
    relative = statistic.relative and min(*values, *chances) > 0
    gaps = [math.log(v / c) if relative else v - c for v, c in zip(values, chances, strict=True)]
    among_experts = series[0].expert is not None
    expected = (
        [median(gaps)] * len(gaps) if among_experts else [beside(gaps, index) for index in range(len(gaps))]
    )
    apart = [abs(gap - usual) for gap, usual in zip(gaps, expected, strict=True)]
    uneven = 1.5 * median(apart)
    for row, chance, usual, distance in zip(series, chances, expected, apart, strict=True):
        noise = (row.chance_sd or 0.0) / (chance if relative else 1)
        least = EFFECTS * statistic.least_effect * (abs(chance) if statistic.relative and not relative else 1)
        spread = max(uneven, noise, least / SPREADS)
        if spread and distance > SPREADS * spread:
            yield {
                "metric": metric,
                "statistic": name,
                "tensor": row.tensor,
                "place": str(row.address),
                "value": row.value or 0.0,
                "neighbours": chance * math.exp(usual) if relative else chance + usual,
                "chance": chance,
                "spreads": distance / spread,
            }


def beside(gaps: Sequence[float], index: int) -> float:
    start = max(0, min(index - NEIGHBOURS // 2, len(gaps) - NEIGHBOURS - 1))
    return median(gaps[other] for other in range(start, start + NEIGHBOURS + 1) if other != index)


def sentence(found: Sequence[Departure]) -> str:
    if not found:
        return "Nothing is unusual: no matrix stands apart from its neighbours."
    top = found[0]
    value, neighbours, chance = map(format_number, (top["value"], top["neighbours"], top["chance"]))
    figures = f"{top['place']}, with {top['statistic']} {value} against their {neighbours} (chance {chance})"
    if len(found) == 1:
        return f"One matrix is unlike its neighbours: {figures}."
    return f"{len(found)} matrices are unlike their neighbours, most of all {figures}."
