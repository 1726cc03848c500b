"""Several results side by side. Chance differs with shape, so only gaps to it are compared."""

from collections.abc import Mapping

import terrain
from terrain import Result, Row, Statistic

from .figure import Figure, Panel, View, figure
from .numbers import Key, kind_name, mean_gap, name, rounded
from .places import KINDS, MAIN_KINDS, Depths

Zoo = Mapping[str, Result]


def shared_statistics(zoo: Zoo) -> dict[Key, Statistic]:
    """Every result's headlines that have a chance level, and depart from it somewhere."""
    found: dict[Key, Statistic] = {}
    for result in zoo.values():
        for key in terrain.headlines(result):
            if any(row.chance is not None and row.value != row.chance for row in compared(result, key)):
                found.setdefault(key, result.statistics[key])
    return found


def compared(result: Result, key: Key, kind: str | None = None) -> list[Row]:
    """The rows with a chance level. Unless `kind` asks for them, small tables and tokens do not sway a mean."""
    rows = [row for row in terrain.measured(result, *key) if row.chance is not None]
    if kind:
        return [row for row in rows if row.kind == kind]
    return [row for row in rows if row.kind in MAIN_KINDS] or rows


def zoo_figures(zoo: Zoo, noun: str) -> list[Figure]:
    if len(zoo) < 2:
        return []
    statistics = shared_statistics(zoo)
    bars = [View("attention, MLP and convolution", "", _bars(zoo, statistics, None))]
    bars += [View(kind_name(kind), "", _bars(zoo, statistics, kind)) for kind in KINDS]
    depths = {label: Depths(result) for label, result in zoo.items()}
    curves = (View(name(k), s.meaning, _curves(zoo, depths, k, s)) for k, s in statistics.items())
    return [
        *figure(
            "zoo",
            f"The {noun} side by side",
            "Each bar is the mean gap to chance, so zero is what random matrices of the same shapes give. "
            "It is grey unless most of its values are beyond chance.",
            bars,
        ),
        *figure(
            "zoo-depth",
            f"The {noun} by relative depth",
            "The gap to chance from the first layer (0) to the last (1), as a mean over roles. "
            "A model's second stack, such as its decoder, is dotted.",
            curves,
        ),
    ]


def _bars(zoo: Zoo, statistics: Mapping[Key, Statistic], kind: str | None) -> list[Panel]:
    panels = []
    for key, statistic in statistics.items():
        bars = []
        for label, result in zoo.items():
            if rows := compared(result, key, kind):
                found = terrain.beside_chance(rows)
                bars.append(
                    {
                        "name": label,
                        "gap": rounded(mean_gap(rows, statistic)),
                        "beyond": 2 * (found["above"] + found["below"]) > len(rows),
                        "text": f"{found['above']} above and {found['below']} below chance, of {len(rows)}",
                    }
                )
        if bars:
            panels.append({"type": "bars", "title": name(key), "percent": statistic.relative, "bars": bars})
    return panels


def _curves(zoo: Zoo, depths: Mapping[str, Depths], key: Key, statistic: Statistic) -> list[Panel]:
    kinds: dict[str, list[Panel]] = {kind: [] for kind in MAIN_KINDS}
    for label, result in zoo.items():
        for track, rows in depths[label].tracks(compared(result, key)).items():
            layers = terrain.grouped(rows, depths[label].x)
            if track.kind in kinds and len(layers) > 1:
                places, where = sorted(layers), " ".join(filter(None, [label, track.component, track.stack]))
                kinds[track.kind].append(
                    {
                        "name": label,
                        "x": [rounded(x / places[-1], 3) for x in places],
                        "y": [rounded(mean_gap(layers[x], statistic)) for x in places],
                        "text": [f"{where}, layer {x}" for x in places],
                    }
                )
    axes = {
        "xTitle": "relative depth",
        "yTitle": "gap to chance",
        "percent": statistic.relative,
        "gaps": True,
    }
    return [
        {"type": "lines", "title": kind_name(kind), **axes, "series": series}
        for kind, series in kinds.items()
        if series
    ]
