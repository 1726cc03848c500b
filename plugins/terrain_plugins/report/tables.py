"""The tables of a result's statistics."""

from collections.abc import Sequence

import terrain
from terrain import Result, Row, Statistic

from .gaps import MAIN_WEIGHTS, format_gap, kind_name, main_rows, mean_gap, name, ordered_keys
from .parts import Table
from .places import Strand

MOST_ROWS = 6000  # under one view of a figure
MEANS = f"Means are over the {MAIN_WEIGHTS} weights, or over all where there are none."
_COLUMNS = ["mean", "chance", "mean gap", "beyond chance"]


def headlines_table(result: Result) -> Table:
    """A comparison has a second row for the other weights, since the whole change may lie there."""
    rows = []
    for key in terrain.headlines(result):
        statistic, main = result.statistics[key], main_rows(result, key)
        centre = " (medians)" if statistic.is_skewed else ""
        rows.append([name(key), statistic.meaning + centre, *_cells(main, statistic)])
        kinds = {row.kind for row in main}
        others = [row for row in terrain.measured(result, *key) if row.kind not in kinds]
        if others and result.is_comparison:
            meaning = "The same for embeddings and other weights"
            rows.append([f"{name(key)}, elsewhere", meaning, *_cells(others, statistic)])
    return Table("Beside chance", ["statistic", "meaning", *_COLUMNS], rows, words=2, note=MEANS)


def statistics_table(result: Result) -> Table:
    rows = [
        [name(key), kind_name(kind), *_cells(own, result.statistics[key])]
        for key in ordered_keys(result)
        for kind, own in terrain.grouped(terrain.measured(result, *key), lambda row: row.kind).items()
    ]
    return Table("Every statistic, by kind of weight", ["statistic", "kind", *_COLUMNS], rows, 2, folded=True)


def _cells(rows: list[Row], statistic: Statistic) -> list[str]:
    found = terrain.beside_chance(rows)
    sides = [f"{found[side]} {side}" for side in ("above", "below") if found[side]]
    beyond = "–" if found["chance"] is None else f"{', '.join(sides) or 'none'} (of {found['count']})"
    means = [terrain.format_number(found[column]) for column in ("value", "chance")]
    return [*means, format_gap(mean_gap(rows, statistic), statistic), beyond]


def rows_table(rows: Sequence[Row], percent: bool = False) -> Table:
    """The rows behind a view, from the highest value down. Those without a value come last, with the reason."""
    ranked = sorted(rows, key=lambda row: (row.value is None, -(row.value or 0)))
    note = ""
    if len(ranked) > MOST_ROWS:
        ranked = ranked[: MOST_ROWS // 2] + ranked[-MOST_ROWS // 2 :]
        note = f"The highest and lowest {MOST_ROWS // 2:,} of {len(rows):,}. The CSV report has them all."

    def written(value: float | None) -> str:
        return terrain.format_percent(value) if percent else terrain.format_number(value, extra_digits=2)

    cells = [
        [_place(row), row.tensor, written(row.value), written(row.chance), _standing(row)] for row in ranked
    ]
    return Table("rows", ["place", "tensor", "value", "chance", "beyond chance"], cells, 2, note)


def _place(row: Row) -> str:
    numbered = {"layer": row.layer, "expert": row.expert, "head": row.head}
    parts = [f"{noun} {number}" for noun, number in numbered.items() if number is not None]
    return ", ".join([Strand(row.component, row.stack, row.kind).title, *parts])


def _standing(row: Row) -> str:
    if row.value is None:
        return row.note or "–"
    return {1: "above", -1: "below", 0: "no", None: "–"}[row.beyond]
