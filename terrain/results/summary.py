"""What a result says, as plain data: each statistic beside chance, by stack and role."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import asdict
from statistics import fmean, median

from terrain.aliases import Json
from terrain.measure import Statistic
from terrain.results.history import at_step
from terrain.results.readings import conclude
from terrain.results.result import Result, Row

_INNER = ("key", "metrics", "steps", "checks", "alignment")  # of the metadata: readings say what these mean


def grouped[K: Hashable](rows: Iterable[Row], key: Callable[[Row], K]) -> dict[K, list[Row]]:
    """Sort rows into groups.

    Args:
        rows: Of any statistics.
        key: Gives a row's group.

    Returns:
        Each group's rows, in the order in which they came.

    Example:
        terrain.grouped(rows, lambda row: row.role)["q"]
    """
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def measured(result: Result, metric: str, statistic: str) -> list[Row]:
    """Pick the rows of one statistic that have a value.

    Args:
        result: Of any command.
        metric: The metric's name.
        statistic: The name of one of its statistics.

    Returns:
        Those of whole blocks, or where there are none, those of heads.

    Example:
        terrain.measured(result, "spectrum", "alpha")
    """
    rows = [row for row in result.rows(metric, statistic) if row.value is not None]
    return [row for row in rows if row.head is None] or rows


def centre_of(rows: Sequence[Row], column: str) -> float | None:
    """Of the same kind as the statistic's chance level: the median if it is skewed, and otherwise the mean."""
    cells = [cell for row in rows if (cell := getattr(row, column)) is not None]
    if not cells:
        return None
    return median(cells) if rows[0].skewed else fmean(cells)


def beside_chance(rows: Sequence[Row]) -> Json:
    """Summarise rows beside their chance level, which varies with shape and so is taken over the same rows.

    Args:
        rows: Of one statistic.

    Returns:
        `value` and `chance` (means, or medians if the statistic is skewed), their `gap`, the `count` of rows,
        and how many are `above` and `below` chance.

    Example:
        terrain.beside_chance(terrain.measured(result, "spectrum", "effective_rank"))["gap"]
    """
    compared = [row for row in rows if row.chance is not None] or rows
    value, chance = centre_of(compared, "value"), centre_of(compared, "chance")
    return {
        "count": len(compared),
        "value": value,
        "chance": chance,
        "gap": None if value is None or chance is None else value - chance,
        "above": sum(row.beyond == 1 for row in rows),
        "below": sum(row.beyond == -1 for row in rows),
    }


def by_layer(rows: Iterable[Row]) -> dict[int, float]:
    """The mean value in each layer, in order of depth."""
    layers = grouped((row for row in rows if row.layer is not None), lambda row: row.layer or 0)
    return {layer: centre_of(layers[layer], "value") or 0.0 for layer in sorted(layers)}


def furthest(rows: Iterable[Row], statistic: Statistic) -> Row | None:
    """The row that is furthest beyond chance."""

    def distance(row: Row) -> float:
        value, chance = row.value or 0.0, row.chance or 0.0
        return abs(value - chance) / (max(abs(chance), abs(value)) if statistic.relative else 1)

    return max((row for row in rows if row.beyond), key=distance, default=None)


def headlines(result: Result) -> list[tuple[str, str]]:
    """Choose the statistics to show first. A metric that names none has its first one shown.

    Args:
        result: Of any command.

    Returns:
        The metric and name of each that has values, the most telling first.

    Example:
        metric, statistic = terrain.headlines(result)[0]
    """
    statistics = result.statistics
    chosen = [key for key in statistics if statistics[key].headline > 0]
    for metric in result.metadata.get("metrics", ()):
        own = [key for key in statistics if key[0] == metric]
        if not any(statistics[key].headline for key in own):
            chosen += own[:1]
    return [
        key for key in sorted(chosen, key=lambda key: -statistics[key].headline) if measured(result, *key)
    ]


def summary(result: Result) -> Json:
    """Say what a result shows, as plain data.

    Args:
        result: Of any command.

    Returns:
        All that `--json` prints. A run's `statistics` are those of its last step.

    Example:
        terrain.summary(terrain.check("t5-small"))["findings"]
    """
    conclusions, last = conclude(result), at_step(result)
    return {
        "path": result.path and os.path.relpath(result.path),
        "displaced": result.displaced and os.path.relpath(result.displaced),
        "reused": result.reused,
        **conclusions.data,
        "remarks": conclusions.remarks,
        "findings": [asdict(finding) for finding in conclusions.findings],
        "notices": [asdict(notice) for notice in conclusions.notices],
        "ignored": [asdict(finding) for finding in conclusions.ignored],
        "checked": " ".join(conclusions.checked) or None,
        **{key: value for key, value in result.metadata.items() if key not in _INNER},
        "failures": result.failures | conclusions.failures,
        "statistics": [_statistic(last, *key) for key in result.statistics if measured(last, *key)],
    }


def _statistic(result: Result, metric: str, name: str) -> Json:
    rows, statistic = measured(result, metric, name), result.statistics[metric, name]
    extreme = furthest(rows, statistic)
    kinds = grouped(rows, lambda row: row.kind)
    roles = grouped(rows, lambda row: (row.model, row.component, row.stack, row.kind, row.role))
    return {
        "metric": metric,
        "statistic": name,
        "meaning": statistic.meaning,
        **beside_chance(rows),
        "furthest": extreme and {"tensor": extreme.tensor, "value": extreme.value, "chance": extreme.chance},
        "kinds": {kind: beside_chance(group) for kind, group in kinds.items()},
        "groups": [
            dict(zip(("model", "component", "stack", "kind", "role"), place, strict=True))
            | beside_chance(group)
            | {"by_layer": by_layer(group)}
            for place, group in roles.items()
        ],
    }
