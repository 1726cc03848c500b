"""Plots that have a row for each name: heat maps, bars and trees."""

import math
from collections.abc import Iterator

import terrain

from ..panels import Bars, Branch, Heat, Tree
from . import colours
from .frame import (
    LONGEST_NARROW_TICK,
    MARGIN,
    PERCENT,
    POWERS,
    Json,
    Plot,
    axis,
    crosses,
    frame,
    label,
    named_ticks,
    numbers,
    whole_ticks,
)

MOST_COLUMN_TICKS = 8
MOST_ROW_TICKS = 44
VALUES_WIDTH = 68  # pixels, beside bars
INDENT = 26  # pixels, for a generation in a tree


def heat(panel: Heat) -> Plot:
    z = [numbers(line, 4) for line in panel.z]
    count, width = len(z), max(map(len, z), default=0)
    cells = [cell for line in z for cell in line if cell is not None]
    most = max(map(abs, cells), default=0) or 1
    low, high = panel.range or (-most if min(cells, default=0) < 0 else 0, most)
    scale = [colours.LOW, colours.LEVEL, colours.HIGH] if low < 0 else [colours.LEVEL, colours.HIGH]
    style, gap = PERCENT if panel.percent else ".4~g", int(max(count, width) <= 40)
    x_noun, y_noun = (title.partition(",")[0] for title in (panel.x_title, panel.y_title))
    rows = [f"{y_noun} {name}".strip() for name in panel.rows or range(count)]
    columns = [f"{x_noun} {name}".strip() for name in panel.columns or range(width)]
    value = "value %{customdata}, " if len(panel.values) else ""
    trace: Json = {
        "type": "heatmap",
        "z": z,
        "zmin": low,
        "zmax": high,
        "customdata": [numbers(line) for line in panel.values],
        "text": [[label(f"{column}, {row}") for column in columns] for row in rows],
        "hoverongaps": False,
        "xgap": gap,
        "ygap": gap,
        "colorscale": [[index / (len(scale) - 1), colour] for index, colour in enumerate(scale)],
        "colorbar": {
            "thickness": 10,
            "outlinewidth": 0,
            "title": {"text": label(panel.z_title), "side": "right"},
            "tickformat": PERCENT if panel.percent else "",
            **POWERS,
        },
        "hovertemplate": f"%{{text}}<br>{value}{label(panel.z_title)} %{{z:{style}}}<extra></extra>",
    }
    every_column, every_row = math.ceil(width / MOST_COLUMN_TICKS), math.ceil(count / MOST_ROW_TICKS)
    x_ticks = named_ticks(panel.columns, every=every_column) if panel.columns else whole_ticks(width)
    y_ticks = named_ticks(panel.rows, every=every_row) if panel.rows else whole_ticks(count)
    xaxis = axis(panel.x_title, showgrid=False, constrain="domain", range=[-0.5, width - 0.5], **x_ticks)
    yaxis = axis(panel.y_title, showgrid=False, constrain="domain", range=[count - 0.5, -0.5], **y_ticks)
    height = min(100 + 24 * count, 1100) if panel.rows else min(100 + 14 * count, 520)
    if panel.square:
        yaxis["scaleanchor"], height = "x", 350
    narrow: Json = {"yaxis": named_ticks(panel.rows, LONGEST_NARROW_TICK, every_row)} if panel.rows else {}
    traces = [trace, *crosses(panel.marks, panel.mark_name)]
    return Plot(traces, frame(xaxis, yaxis, panel.zones), max(height, 210), narrow)


def bars(panel: Bars) -> Plot:
    names, values = [bar.name for bar in panel.bars], numbers(bar.value for bar in panel.bars)
    written = terrain.format_percent if panel.percent else terrain.format_number
    signed = any((value or 0) < 0 for value in values)
    sides = [colours.HIGH if (value or 0) > 0 else colours.LOW for value in values]
    trace: Json = {
        "type": "bar",
        "orientation": "h",
        "showlegend": False,
        "y": [*range(len(names))],
        "x": values,
        "hovertext": [f"{label(bar.name)}<br>{written(bar.value)} {label(bar.text)}" for bar in panel.bars],
        "marker": {
            "color": [
                side if bar.strong else colours.FAINT for side, bar in zip(sides, panel.bars, strict=True)
            ]
        },
        "hovertemplate": "%{hovertext}<extra></extra>",
    }
    xaxis = axis(panel.x_title, zeroline=True, zerolinecolor=colours.INK, nticks=4, tickangle=0)
    xaxis |= {"tickformat": PERCENT if panel.percent else "", "range": panel.range}
    yaxis = axis(
        "", showgrid=False, range=[len(names) - 0.5, -0.5], ticklabelstandoff=6, **named_ticks(names)
    )
    # The values stand in a column of their own, where no bar or name can cover them.
    beside = {"xref": "paper", "x": 1, "xanchor": "right", "xshift": VALUES_WIDTH, "showarrow": False}
    column = [
        beside | {"y": y, "text": written(bar.value, signed=signed)} for y, bar in enumerate(panel.bars)
    ]
    layout = frame(xaxis, yaxis) | {"annotations": column, "margin": MARGIN | {"r": VALUES_WIDTH + 4}}
    narrow: Json = {"xaxis": {"nticks": 3}, "yaxis": named_ticks(names, LONGEST_NARROW_TICK)}
    height = 84 + 22 * max(len(names), 2)  # in less, plotly lays the axis's title over its ticks
    return Plot([trace], layout, height, narrow)


def tree(panel: Tree) -> Plot:
    """Like a listing of folders, which fits any width and any length of name. The x axis counts pixels."""
    placed = [*_descend(panel, None, 0)]
    if len(placed) != len(panel.branches):
        raise ValueError("a branch's parent is not in the tree, or is its own descendant")
    rows = {branch.name: row for row, (branch, _) in enumerate(placed)}
    shapes: list[Json] = []
    notes: list[Json] = []
    for row, (branch, generation) in enumerate(placed):
        x = INDENT * generation + 6
        at = {"xref": "paper", "x": 0, "y": row, "showarrow": False}
        words = at | {"xanchor": "left", "xshift": x + 10}
        notes.append(at | {"text": "●", "xanchor": "center", "xshift": x, "font": {"color": colours.LOW}})
        notes.append(words | {"text": label(branch.name), "font": {"color": colours.INK, "size": 14}})
        notes.append(words | {"text": label(branch.text) or " ", "yshift": -16})
        if branch.parent is not None:
            shapes.append(_edge(branch, x, rows[branch.parent], row))
        if branch.parent is not None and branch.directed:
            notes.append(at | {"text": "▸", "xanchor": "center", "xshift": x - 9, "font": {"size": 16}})
    hover: Json = {
        "x": [0.2] * len(placed),
        "y": [*range(len(placed))],
        "text": [f"{label(branch.name)}<br>{label(branch.text)}" for branch, _ in placed],
        "mode": "markers",
        "marker": {"opacity": 0},
        "showlegend": False,
        "hovertemplate": "%{text}<extra></extra>",
    }
    hidden: Json = {"visible": False, "fixedrange": True}
    layout = frame(hidden | {"range": [0, 1]}, hidden | {"range": [len(placed) - 0.3, -0.4]})
    return Plot(
        [hover], layout | {"shapes": shapes, "annotations": notes, "hovermode": "y"}, 44 + 44 * len(placed)
    )


def _descend(panel: Tree, parent: str | None, generation: int) -> Iterator[tuple[Branch, int]]:
    for branch in panel.branches:
        if branch.parent == parent:
            yield branch, generation
            yield from _descend(panel, branch.name, generation + 1)


def _edge(branch: Branch, x: int, parent_row: int, row: int) -> Json:
    return {
        "type": "path",
        "xref": "paper",
        "xsizemode": "pixel",
        "xanchor": 0,
        "path": f"M{x - INDENT},{parent_row}L{x - INDENT},{row}L{x},{row}",
        "layer": "below",
        "line": {"color": colours.FAINT, "width": 1.4, "dash": "solid" if branch.directed else "dot"},
    }
