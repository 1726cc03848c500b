"""Call metrics, and turn what they yield into rows."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import orjson

from terrain.algebra.matrix import Matrix
from terrain.errors import TerrainError, first_line
from terrain.files import without_home
from terrain.measure import Metric, Statistic, Undefined, Value
from terrain.model.sites import Address, Weight
from terrain.run.choice import Choices

type Cells = dict[str, object]  # by column
Filing = Callable[[Value], Cells | None]  # the columns that place a row; None drops it


@dataclass
class Rows:
    """What a task returns: JSON lines by result and metric, and the metrics that failed for each result.

    `fell_back` says why the task ran on the CPU, if it was meant for a GPU.
    """

    lines: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    device: str = "cpu"
    fell_back: str | None = None
    failures: dict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))

    def measure(
        self,
        result: str,
        metrics: Choices,
        scope: str,
        arguments: Sequence[object],
        matrices: Sequence[Matrix],
        columns: Cells,
        filing: Filing | None = None,
    ) -> None:
        """Run the metrics of one scope. Rows are filed under the first of `matrices`, or the one they name.

        `filing` replaces that rule.
        """
        filing = filing or _by_role(matrices)
        for choice in metrics:
            name, metric = choice.name, choice.metric
            if metric.on != scope:
                continue
            shared = columns | {"metric": name}
            try:
                lines = [
                    _line(as_row(value, metric.statistics), place, shared)
                    for value in metric_values(metric, arguments, matrices, choice.settings)
                    if (place := filing(value))
                ]
                self.lines.setdefault(result, {}).setdefault(name, []).extend(lines)
            except Exception as error:
                if isinstance(error, OSError | TerrainError) or matrices[0].backend.gave_out(error):
                    raise
                cause = f"{type(error).__name__} on {matrices[0].weight.key}: {first_line(error)}"
                self.failures[result].setdefault(f"metric {name}", without_home(cause))


def metric_values(
    metric: Metric, arguments: Sequence[object], matrices: Sequence[Matrix], settings: Mapping[str, object]
) -> list[Value]:
    values: list[Value] = []
    try:
        for matrix in matrices if metric.scope.finite else ():
            if not matrix.finite:
                raise Undefined(f"{matrix.weight.key} has NaN or infinite values")
        for value in metric.function(*arguments, **settings):
            values.append(value)  # one at a time, to keep those that came before an Undefined
    except Undefined as reason:
        done = {value.statistic for value in values}
        values += [
            Value(name, note=str(reason), role=reason.role) for name in metric.statistics if name not in done
        ]
    return values


def place_of(weight: Weight, address: Address) -> Cells:
    """The columns that say which weight a row is about."""
    place: Cells = {
        "tensor": weight.key,
        **address._asdict(),
        "shape": weight.shape,
        "dtype": weight.stored.dtype,
    }
    return place | {"note": weight.note} if weight.note else place


def _by_role(matrices: Sequence[Matrix]) -> Filing:
    places = {matrix.address.role: place_of(matrix.weight, matrix.address) for matrix in reversed(matrices)}
    return lambda value: places.get(value.role, places[matrices[0].address.role])


def _line(row: Cells, place: Cells, shared: Cells) -> str:
    """The row in its place, with the notes of both."""
    cells = {**row, **place, **shared}
    if "note" in row and "note" in place:
        cells["note"] = f"{row['note']}; {place['note']}"
    return orjson.dumps(cells).decode()


def as_row(value: Value, statistics: Mapping[str, Statistic]) -> Cells:
    if value.statistic not in statistics:
        raise ValueError(f"it yields {value.statistic!r}, which its decorator does not declare")
    number, chance, spread = _number(value.value), _number(value.chance), _number(value.chance_sd)
    row: Cells = {
        "statistic": value.statistic,
        "value": number,
        "chance": chance,
        "chance_sd": spread,
        "note": value.note,
    }
    if value.head is not None:
        row["head"] = int(value.head)
    if value.other_head is not None:
        row["other_head"] = int(value.other_head)
    if value.values is not None:
        row["values"] = np.asarray(value.values).tolist()
    elif number is None:
        row["note"] = value.note or "undefined for these values"
    if number is not None and chance is not None:
        row["beyond"] = statistics[value.statistic].beyond(number, chance, spread or 0.0)
    return {column: cell for column, cell in row.items() if cell is not None}


def _number(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
