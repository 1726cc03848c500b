"""Curves in their chance bands, and spectra beside their laws."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..panels import Lines, Series, Spectra
from . import colours
from .frame import PERCENT, Json, Plot, axis, crosses, frame, in_legend, label, numbers, whole_ticks

MOST_CURVES = 80  # spectra drawn at once; the menu of layers reaches all the others
DEEPEST_NOISE = 0.1  # of the median: the axis ends here, however small the last singular values are


def lines(panel: Lines, names: Sequence[str]) -> Plot:
    """`names` are those of all the figure's series, so that each keeps its colour from view to view."""
    traces = [*_chance_levels(panel, names)]
    seen: set[str] = set()
    for series in panel.series:
        traces.append(_curve(panel, series, names.index(series.name), repeat=series.name in seen))
        seen.add(series.name)
    placed = [mark for mark in panel.marks if mark.y is not None]
    on_axis = [mark for mark in panel.marks if mark.y is None]
    traces += crosses(placed, panel.mark_name)
    traces += crosses(on_axis, panel.mark_name, yaxis="y2", showlegend=not placed)

    xs = [x for series in panel.series for x in series.x]
    counted = xs and all(x == int(x) for x in xs) and max(xs) > 1
    xaxis = axis(panel.x_title, showgrid=False, **(whole_ticks(max(xs) - min(xs)) if counted else {}))
    yaxis = axis(panel.y_title, tickformat=PERCENT if panel.percent else "")
    if panel.from_zero:
        yaxis |= {"zeroline": True, "zerolinecolor": colours.FAINT, "rangemode": "tozero"}
    if panel.log_y:
        # Asked for more than three ticks, plotly labels every digit of a decade, and 7, 8 and 9 overlap.
        yaxis |= {"type": "log", "nticks": 3, "tickformat": PERCENT if panel.percent else ".3~g"}
    floor = {"overlaying": "y", "range": [-0.03, 1], "visible": False, "fixedrange": True}
    return Plot(traces, frame(xaxis, yaxis, panel.zones) | ({"yaxis2": floor} if on_axis else {}), 330)


def _curve(panel: Lines, series: Series, index: int, repeat: bool) -> Json:
    colour, style = colours.series_colour(index), f":{PERCENT}" if panel.percent else ""
    chance = f", chance %{{customdata{style}}}" if len(series.chance) else ""
    point = "%{text}" if len(series.text) else "%{fullData.name} at %{x}"
    return {
        **in_legend(series.name, not repeat),
        "x": numbers(series.x, 10),
        "y": numbers(series.y),
        "text": [*map(label, series.text)],
        "customdata": numbers(series.chance),
        "mode": "lines+markers" if series.joined else "markers",
        "marker": {
            "size": 5 if series.joined else 6,
            "opacity": 1 if series.joined else 0.7,
            "symbol": colours.series_symbol(index),
            "color": colour,
        },
        "line": {"color": colour, "width": 1.6, "dash": "dot" if repeat else "solid"},
        "hovertemplate": f"{point}<br>%{{y{style}}}{chance}<extra></extra>",
    }


def _chance_levels(panel: Lines, names: Sequence[str]) -> Iterator[Json]:
    """Series of one shape share a chance level, which is then drawn once, in grey."""
    levels: dict[frozenset[tuple[float, float]], list[Series]] = {}
    for series in sorted(panel.series, key=lambda series: -len(_level(series))):
        if own_level := _level(series):  # a series with a hole shares the level of those without
            shared = next((level for level in levels if own_level <= level), own_level)
            levels.setdefault(shared, []).append(series)
    reached = [y for s in panel.series for y in numbers([*s.y, *s.chance]) if y is not None] or [0.0]
    headroom = (max(reached) - min(reached) or abs(max(reached))) / 2
    for alike in levels.values():
        own = alike[0].name if len(alike) == 1 else None
        colour = colours.series_colour(names.index(own)) if own else colours.FAINT
        for trace in _band(alike[0], colour, top=max(reached) + headroom):
            yield trace | in_legend(own or "chance", shown=False) | {"mode": "lines", "hoverinfo": "skip"}
    if levels:
        key = {"x": [None], "y": [None], "mode": "lines", "line": {"color": colours.FAINT, "dash": "dash"}}
        yield {**key, **in_legend("chance"), "legendrank": 2000}


def _level(series: Series) -> frozenset[tuple[float, float]]:
    points = zip(series.x, numbers(series.chance), strict=False)
    return frozenset((x, chance) for x, chance in points if chance is not None)


def _band(series: Series, colour: str, top: float) -> Iterator[Json]:
    """A band that is open above ends at `top`. The dashes are wide, to show behind a curve that lies on them."""
    chance, low, high = map(numbers, (series.chance, series.low, series.high))
    known = {x: index for index, x in enumerate(series.x) if chance[index] is not None}
    xs, at = numbers(known, 10), [*known.values()]
    if len(known) == 1:
        xs, at = [series.x[at[0]] - 0.3, series.x[at[0]] + 0.3], at * 2
    if low and high:
        upper = [high[index] for index in at]
        if None in upper:
            upper = [top if end is None else min(end, top) for end in upper]
        edges = upper + [low[index] for index in reversed(at)]
        fill = {"fill": "toself", "fillcolor": colour, "opacity": 0.14, "line": {"width": 0}}
        yield {"x": xs + xs[::-1], "y": edges, **fill}
    dashes = {"color": colour, "width": 4, "dash": "7px,6px"}
    yield {"x": xs, "y": [chance[index] for index in at], "line": dashes, "opacity": 0.6}


def spectra(panel: Spectra) -> Plot:
    deepest = max(curve.depth or 0 for curve in panel.curves) or 1
    last = len(panel.curves) - 1
    drawn = set(np.linspace(0, last, min(MOST_CURVES, last + 1)).round().astype(int).tolist())
    traces: list[Json] = [
        {
            "name": label(curve.place),
            "meta": {"tensor": label(curve.tensor), "places": [curve.place]},
            "showlegend": index in (0, last),
            "visible": index in drawn,
            "x": [*panel.laws[curve.law].x],
            "y": numbers(curve.y, 3),
            "mode": "lines",
            "line": {"color": colours.depth_colour((curve.depth or 0) / deepest), "width": 1.4},
            "hovertemplate": "%{meta.tensor}<br>value %{x} is %{y} times the median<extra></extra>",
        }
        for index, curve in enumerate(panel.curves)
    ]
    traces += [
        {
            "name": f"random {law.shape}" if len(panel.laws) == 1 else "random, of the same shape",
            "meta": {"places": [curve.place for curve in panel.curves if curve.law == index]},
            "showlegend": index == 0,
            "x": [*law.x],
            "y": numbers(law.y, 3),
            "mode": "lines",
            "line": {"color": colours.INK, "width": 2, "dash": "dash"},
            "hovertemplate": f"a random {law.shape} matrix: %{{y}}<extra></extra>",
        }
        for index, law in enumerate(panel.laws)
    ]
    every = [*(curve.y for curve in panel.curves), *(law.y for law in panel.laws)]
    values = [y for ys in every for y in ys if y]
    ends = np.log10([max(min(values), DEEPEST_NOISE) / 1.2, max(values) * 1.2]).tolist()
    # With a format, plotly writes out the ticks between powers of ten, at any zoom.
    ticks = {"type": "log", "tickformat": "~r", "nticks": 5}
    xaxis = axis("singular value, by rank", tickangle=0, **ticks)
    yaxis = axis("σ / median σ", range=ends, **ticks)
    return Plot(traces, frame(xaxis, yaxis), 300)
