"""Each statistic from the first layer to the last, in its chance band."""

import math
from collections.abc import Mapping, Sequence

import terrain
from terrain import Result, Row, Statistic

from .gaps import MAIN_KINDS, Key, matrices, name, ordered_keys, undefined_rows
from .panels import Lines, Mark, Series
from .parts import Figure, View
from .places import Depths
from .tables import rows_table

UNDEFINED = "no value"  # the legend's word for a cross
BAND = (
    "The dashed line is chance, and a point outside the band around it is beyond chance. "
    "A cross marks a weight that has no value; point at it for the reason."
)


def depth_figure(result: Result, depths: Depths) -> Figure:
    keys = ordered_keys(result)
    if not depths.unets:
        views = [_view(result, depths, key) for key in keys]
        return Figure(
            "depth", "Through the layers", f"A line for each role, first layer to last. {BAND}", views
        )
    keys.sort(key=lambda key: result.metadata["metrics"][key[0]]["on"] != "attention")
    guide = f"Blocks in the order that an image meets them: down to the bottleneck, and up again. {BAND}"
    return Figure("path", "The down, mid and up path", guide, [_view(result, depths, key) for key in keys])


def reasons(rows: Sequence[Row]) -> str:
    """Why these rows have no value."""
    first = rows[0]
    more = f" (and {len(rows) - 1} more)" if len(rows) > 1 else ""
    return f"{_label(first)}: {first.note}{more}"


def _view(result: Result, depths: Depths, key: Key) -> View:
    statistic, measured = result.statistics[key], terrain.measured(result, *key)
    by_head = measured[0].head is not None
    absent = [row for row in undefined_rows(result, key) if by_head or row.head is None]
    rows = matrices(result, measured + absent)
    per_block = result.metadata["metrics"][key[0]]["on"] == "attention"
    strands = depths.strands(rows)
    main = {strand: found for strand, found in strands.items() if strand.kind in MAIN_KINDS}
    panels = []
    for strand, found in (main or strands).items():
        series = []
        for role, own in terrain.grouped(found, lambda row: row.role).items():
            layers = terrain.grouped(own, depths.x)
            label = key[0] if per_block else role
            series.append(_dots(layers, statistic) if by_head else _curve(label, layers, statistic))
        holes = terrain.grouped((row for row in found if row.value is None), depths.x)
        marks = [Mark(x, None, reasons(own)) for x, own in holes.items()]
        panels.append(
            Lines(
                strand.title, series, depths.x_title(strand), key[1], marks, UNDEFINED, depths.zones(strand)
            )
        )
    if not panels:  # a model without an adapter has no layers
        rows.sort(key=lambda row: row.position)
        curve = _curve(key[1], {index: [row] for index, row in enumerate(rows)}, statistic)
        marks = [Mark(index, None, reasons([row])) for index, row in enumerate(rows) if row.value is None]
        x_title = "tensor (point at one for its name)"
        panels.append(Lines("Tensors outside any layer", [curve], x_title, key[1], marks, UNDEFINED))
    caption = statistic.meaning
    if by_head:
        caption += " (a dot for each head)"
    elif any(row.expert for row in rows):
        caption += " (the mean over a layer's experts, in the band of such a mean)"
    return View(name(key), caption, panels, rows_table(rows))


def _curve(role: str, layers: Mapping[int, list[Row]], statistic: Statistic) -> Series:
    """The mean in each layer."""
    places = sorted(layers)
    return _series(role, places, [layers[x] for x in places], statistic, joined=True)


def _dots(layers: Mapping[int, list[Row]], statistic: Statistic) -> Series:
    """Heads of opposite sign would cancel in a mean, so each stands alone."""
    heads = [(x, row) for x in sorted(layers) for row in layers[x]]
    return _series("heads", [x for x, _ in heads], [[row] for _, row in heads], statistic, joined=False)


def _series(role: str, xs: list[int], points: list[list[Row]], statistic: Statistic, joined: bool) -> Series:
    """Each point is the mean of its rows."""
    defined = [[row for row in rows if row.value is not None] for rows in points]
    means = [terrain.beside_chance(rows) for rows in defined]
    values, chance = ([mean[column] for mean in means] for column in ("value", "chance"))
    text = [_label(rows[0]) + (f" (mean of {len(rows)})" if len(rows) > 1 else "") for rows in points]
    if all(level is None for level in chance):
        return Series(role, xs, values, text, joined=joined)
    bands = [_band(level, rows, statistic) for level, rows in zip(chance, defined, strict=True)]
    low, high = zip(*bands, strict=True)
    return Series(role, xs, values, text, chance, low, high, joined)


def _band(
    chance: float | None, rows: Sequence[Row], statistic: Statistic
) -> tuple[float | None, float | None]:
    """Where the mean of so many independent rows lies by chance. An upper end of None is open."""
    if chance is None:
        return None, None
    spread = math.hypot(*(row.chance_sd or 0 for row in rows)) / len(rows)
    low, high = statistic.band(chance, spread)
    return low, None if math.isinf(high) else high


def _label(row: Row) -> str:
    other = f" against {row.other_tensor}" if row.other_tensor not in (None, row.tensor) else ""
    return row.tensor + other + ("" if row.head is None else f", head {row.head}")
