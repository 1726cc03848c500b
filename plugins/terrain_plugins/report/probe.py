"""The page of a probe: layer × layer maps, and each statistic by depth."""

from collections.abc import Iterator, Sequence

import terrain
from terrain import Result, Row
from terrain_plugins.readings.activations import stack_name, stack_of
from terrain_plugins.readings.agreement import TITLES, pair_metrics
from terrain_plugins.report import Figure, Heat, Lines, Mark, Part, Series, View

Layer = tuple[str | None, str | None, int | None, str | None]  # model, stack, number and module
CHANCE_DECIMALS = 12  # the chance that a neuron never fires may be 1e-270, which would become the axis's unit


def page(result: Result) -> Iterator[Part]:
    maps = [view for metric in pair_metrics(result) for view in _map(result, metric)]
    if maps:
        guide = (
            "Each cell compares one layer of each side on the same samples. The cross is the best pair, which "
            "is judged against the best pair of each shuffle."
        )
        yield Figure("layer-pairs", "Layer by layer", guide, maps)
    keys = [key for key in terrain.headlines(result) if key[0] not in pair_metrics(result)]
    if keys:
        guide = "Each curve is a stack of layers. Chance, which is dashed, is what Gaussian activations give."
        yield Figure("activations", "Activations by depth", guide, [_by_depth(result, *key) for key in keys])


def _sides(row: Row) -> tuple[Layer, Layer]:
    first = row.model, row.stack, row.layer, row.tensor
    second = row.other_model, row.other_stack, row.other_layer, row.other_tensor
    return first, second


def _map(result: Result, metric: str) -> Iterator[View]:
    cells = {_sides(row): row.value for row in result.rows(metric, "score") if row.other_tensor}
    if not any(value is not None for value in cells.values()):
        return
    rows, columns = (list(dict.fromkeys(side)) for side in zip(*cells, strict=True))
    title, marks, caption = TITLES.get(metric, metric), [], result.statistics[metric, "score"].meaning + "."
    for best in (row for row in result.rows(metric, "best") if row.value is not None):
        first, second = _sides(best)
        value, chance = map(terrain.format_number, (best.value, best.chance))
        marks.append(Mark(columns.index(second), rows.index(first), f"{value}, and {chance} when shuffled"))
        caption += f" The best pair has {value}, and the best of a shuffle {chance} on average."
    heat = Heat(
        result.name,
        [[cells.get((row, column)) for column in columns] for row in rows],
        x_title=f"layer of {columns[0][0]}",
        y_title=f"layer of {rows[0][0]}",
        z_title=title,
        rows=_labels(rows),
        columns=_labels(columns),
        range=(0, max(0.1, *(value or 0 for value in cells.values()))),
        marks=marks,
        mark_name="best pair",
        square=True,
    )
    yield View(title, caption, [heat])


def _labels(layers: Sequence[Layer]) -> list[str]:
    """The shortest names that tell them apart."""
    numbers = [str(number) for _, _, number, _ in layers]
    with_stacks = [f"{stack} {number}" for _, stack, number, _ in layers]
    modules = [str(module) for *_, module in layers]
    return next((names for names in (numbers, with_stacks) if len(set(names)) == len(names)), modules)


def _by_depth(result: Result, metric: str, statistic: str) -> View:
    curves = [
        Series(
            stack_name(result, stack),
            [row.layer or 0 for row in rows],
            [row.value for row in rows],
            [row.tensor for row in rows],
            [row.chance and round(row.chance, CHANCE_DECIMALS) for row in rows],
        )
        for stack, rows in terrain.grouped(result.rows(metric, statistic), stack_of).items()
    ]
    label = f"{metric} {statistic}"
    spans_decades = metric in ("massive", "dimension")
    lines = Lines(
        label, curves, x_title="layer", y_title=statistic, log_y=spans_decades, from_zero=statistic == "never"
    )
    return View(label, result.statistics[metric, statistic].meaning + ".", [lines])
