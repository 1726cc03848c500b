"""Among several profiles, the roles in which one model departs from all the others."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import NamedTuple, TypedDict

from terrain.measure import SPREADS
from terrain.results.result import Result
from terrain.results.summary import centre_of, grouped, headlines, measured

FEWEST = 3  # models, for one of them to stand apart
RANGES = 2  # times the range of the others
EFFECTS = 5  # times the least gap that matters for the statistic


class OddOne(TypedDict):
    """`others` and `others_chance` are medians, and `apart` is in units of the least distance that counts."""

    metric: str
    statistic: str
    place: str
    value: float
    chance: float
    others: float
    others_chance: float
    apart: float


class _Figure(NamedTuple):
    """Of one role over a model's layers. `least` is the least distance from another model that counts."""

    value: float
    chance: float
    least: float


def odd_ones(results: Sequence[Result]) -> list[list[OddOne]]:
    """For each profile, its departures from the others, the furthest first."""
    figures: dict[tuple[str, str, str], dict[int, _Figure]] = defaultdict(dict)
    for index, result in enumerate(results):
        for key, figure in _figures(result):
            figures[key][index] = figure
    found: list[list[OddOne]] = [[] for _ in results]
    for (metric, name, place), models in figures.items():
        for index, own in models.items() if len(models) >= FEWEST else ():
            others = [figure for other, figure in models.items() if other != index]
            relative = results[index].statistics[metric, name].relative
            if (apart := _apart(own, others, relative)) > 1:
                found[index].append(
                    OddOne(
                        metric=metric,
                        statistic=name,
                        place=place,
                        value=own.value,
                        chance=own.chance,
                        others=median(other.value for other in others),
                        others_chance=median(other.chance for other in others),
                        apart=apart,
                    )
                )
    return [sorted(departures, key=lambda departure: -departure["apart"]) for departures in found]


def _figures(result: Result) -> Iterator[tuple[tuple[str, str, str], _Figure]]:
    for metric, name in (key for key in headlines(result) if key[0] != "health"):
        statistic = result.statistics[metric, name]
        rows = [r for r in measured(result, metric, name) if r.chance is not None and r.layer is not None]
        by_role = result.metadata["metrics"][metric]["on"] != "attention"
        places = grouped(rows, lambda row: f"{row.kind} {row.role}" if by_role else row.kind)  # noqa: B023
        for place, group in places.items():
            value, chance = centre_of(group, "value") or 0.0, centre_of(group, "chance") or 0.0
            if statistic.relative and min(value, chance) <= 0:
                continue
            uneven = 1.5 * median(abs((row.value or 0.0) - value) for row in group)
            noise = fmean(row.chance_sd or 0.0 for row in group)
            spread = max(uneven / value, noise / chance) if statistic.relative else max(uneven, noise)
            least = max(EFFECTS * statistic.least_effect, SPREADS * spread / math.sqrt(len(group)))
            yield (metric, name, place), _Figure(value, chance, least)


def _apart(own: _Figure, others: Sequence[_Figure], relative: bool) -> float:
    """Both the value and its gap to chance must depart, since a model's width alone can move either."""
    scale = math.log if relative else float
    values = [scale(figure.value) for figure in (own, *others)]
    gaps = [scale(figure.value) - scale(figure.chance) for figure in (own, *others)]
    distances = []
    for mine, *theirs in (values, gaps):
        low, high = min(theirs), max(theirs)
        bar = max(RANGES * (high - low), *(figure.least for figure in (own, *others)))
        distances.append(max(low - mine, mine - high) / bar if bar else 0.0)
    return min(distances)
