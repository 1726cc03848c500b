"""Heat maps of a profile: heads by layer, and layers against each other."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import median

import numpy as np

import terrain
from terrain import Floats, Result, Row, Statistic

from .depth import UNDEFINED, reasons
from .gaps import Key, gap, kind_name, name, undefined_rows
from .panels import Heat, Mark
from .parts import Figure, View
from .places import Depths, Strand
from .tables import rows_table

NOISE_SPREADS = 16
NOISE_EFFECTS = 8


def colour_range(
    cells: Iterable[float | None], rows: Sequence[Row], statistic: Statistic | None
) -> tuple[float, float]:
    """One scale for a view's panels. With a `statistic`, the cells are its gaps to chance.

    The scale then spans several times the noise, so that cells at chance stay pale even where all of them are.
    """
    known = [cell for cell in cells if cell is not None]
    most = max(map(abs, known), default=0)
    if statistic is None:
        lowest = -most if min(known, default=0) < 0 else 0
        return lowest, most or 1
    spreads = [gap((row.chance or 0) + (row.chance_sd or 0), row.chance, statistic) or 0 for row in rows]
    most = max(most, NOISE_SPREADS * median(spreads or [0]), NOISE_EFFECTS * statistic.least_effect) or 1
    return -most, most


def heads_figure(result: Result, depths: Depths) -> Figure:
    keys = dict.fromkeys([*terrain.headlines(result), *result.statistics])
    guide = "A cell for each head. Red is above chance, blue below, and a cell that fades out is at chance."
    return Figure("heads", "Every head", guide, [_heads(result, depths, key) for key in keys])


def _heads(result: Result, depths: Depths, key: Key) -> View:
    statistic = result.statistics[key]
    rows = [row for row in result.rows(*key) if row.head is not None and row.value is not None]
    if not rows:
        return View(name(key), "", [])
    absent = undefined_rows(result, key)
    against = any(row.chance is not None for row in rows)
    panels = []
    for strand, found in depths.strands(rows + absent).items():
        cells = {(row.head, depths.x(row)): row for row in found}
        heads = range(max(row.head or 0 for row in found) + 1)
        layers = range(max(map(depths.x, found)) + 1)
        if len(heads) * len(layers) < 2:
            continue
        grid = [[cells.get((head, x)) for x in layers] for head in heads]
        values = [[row and row.value for row in line] for line in grid]
        holes = [(head, x, row) for (head, x), row in cells.items() if row.value is None]
        marks = [Mark(x, heads[-1] / 2 if head is None else head, reasons([row])) for head, x, row in holes]
        panel = Heat(
            strand.title,
            values,
            depths.x_title(strand),
            "head",
            marks=marks,
            mark_name=UNDEFINED,
            zones=depths.zones(strand),
        )
        if against:
            gaps = [[row and gap(row.value, row.chance, statistic) for row in line] for line in grid]
            panel = replace(panel, z=gaps, values=values, z_title="gap", percent=statistic.relative)
        panels.append(panel)
    every = (cell for panel in panels for line in panel.z for cell in line)
    scale = colour_range(every, rows, statistic if against else None)
    caption = statistic.meaning + ("" if against else " (it has no chance level, so the colour is the value)")
    caption += f". Highest: {_head(max(rows, key=_value))}. Lowest: {_head(min(rows, key=_value))}."
    table = rows_table(rows + absent)
    return View(name(key), caption, [replace(panel, range=scale) for panel in panels], table)


def _value(row: Row) -> float:
    return row.value or 0


def _head(row: Row) -> str:
    block = Strand(row.component, row.stack, row.kind).title
    return f"{block}, layer {row.layer}, head {row.head} ({terrain.format_number(row.value, extra_digits=2)})"


def similarity_figure(result: Result, depths: Depths) -> Figure:
    rows = [row for row in result.rows("sketch", "gram") if row.kind != "other" and result.array(row).any()]
    together: list[Heat] = []
    apart: dict[str, list[Heat]] = {}
    for strand, found in depths.strands(rows).items():
        size = max(map(depths.x, found)) + 1
        roles = terrain.grouped(found, lambda row: row.role)
        cosines = {role: _cosines(result, depths, own, size) for role, own in roles.items()}
        cosines = {role: matrix for role, matrix in cosines.items() if np.isfinite(matrix).any()}
        for role, matrix in cosines.items():
            apart.setdefault(f"{kind_name(strand.kind)} {role}", []).append(_square(depths, strand, matrix))
        if cosines:
            mean = np.ma.masked_invalid([*cosines.values()]).mean(axis=0).filled(np.nan)
            together.append(_square(depths, strand, mean))
    guide = (
        "Two layers are red where they use the same directions of the residual stream, whatever the order of "
        "their neurons. Chance is 0. Blank cells are a layer with itself, or layers of different widths."
    )
    caption = "Cosine of centred Gram matrices, estimated from sketches to about 0.05"
    views = [
        View(label, caption, panels) for label, panels in {"mean of all roles": together, **apart}.items()
    ]
    return Figure("similarity", "Layer against layer", guide, views)


def _cosines(result: Result, depths: Depths, rows: Sequence[Row], size: int) -> Floats:
    """Sketches of different widths come from different projections, and do not compare."""

    def width(row: Row) -> int:
        return result.shape(row)[0 if row.role in ("o", "down") else 1]

    matrix = np.full((size, size), np.nan)
    for alike in terrain.grouped(rows, width).values():
        layers = terrain.grouped(alike, depths.x)
        sketches = np.array([np.mean([result.array(row) for row in own], axis=0) for own in layers.values()])
        sketches /= np.linalg.norm(sketches, axis=1, keepdims=True)
        matrix[np.ix_([*layers], [*layers])] = sketches @ sketches.T
    np.fill_diagonal(matrix, np.nan)
    return matrix


def _square(depths: Depths, strand: Strand, matrix: Floats) -> Heat:
    x_title, zones = depths.x_title(strand), depths.zones(strand)
    z, y_title = matrix.round(2).tolist(), x_title.partition(",")[0]
    return Heat(strand.title, z, x_title, y_title, "cosine", range=(-1, 1), zones=zones, square=True)
