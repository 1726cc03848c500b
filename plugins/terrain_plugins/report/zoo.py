"""Several results side by side. Chance differs with shape, so only gaps to it are compared."""

from collections.abc import Mapping

import terrain
from terrain import Result, Row, Statistic

from .depth import UNDEFINED, reasons
from .gaps import (
    MAIN_KINDS,
    MAIN_WEIGHTS,
    Key,
    format_gap,
    kind_name,
    main_rows,
    mean_gap,
    name,
    undefined_rows,
)
from .panels import Bar, Bars, Lines, Mark, Series
from .parts import Figure, Table, View
from .places import KINDS, Depths
from .sections import Section
from .tables import MEANS

Zoo = Mapping[str, Result]
# Profiles and comparisons have different statistics, so each stands beside its own kind.
NOUNS = {"profile": "models", "compare": "comparisons"}


def overview(results: Zoo) -> Section:
    made = Section(f"{len(results)} results")
    for command, noun in NOUNS.items():
        zoo = {label: result for label, result in results.items() if result.metadata["command"] == command}
        if len(zoo) > 1 and (statistics := _shared_statistics(zoo)):
            made.add(_side_by_side(zoo, statistics, noun))
            made.add(_by_depth(zoo, statistics, noun))
            made.add(_gaps_table(zoo, statistics, noun))
    return made


def _shared_statistics(zoo: Zoo) -> dict[Key, Statistic]:
    """Every result's headlines that have a chance level, and depart from it somewhere."""
    found: dict[Key, Statistic] = {}
    for result in zoo.values():
        for key in terrain.headlines(result):
            if any(row.value != row.chance for row in _compared(result, key)):
                found.setdefault(key, result.statistics[key])
    return found


def _compared(result: Result, key: Key, kind: str | None = None) -> list[Row]:
    """The rows with a chance level: those of one kind, or else the main ones."""
    rows = terrain.measured(result, *key) if kind else main_rows(result, key)
    return [row for row in rows if row.chance is not None and kind in (None, row.kind)]


def _gaps_table(zoo: Zoo, statistics: Mapping[Key, Statistic], noun: str) -> Table:
    rows = [
        [label, *(format_gap(mean_gap(_compared(result, key), s), s) for key, s in statistics.items())]
        for label, result in zoo.items()
    ]
    header = ["result", *map(name, statistics)]
    return Table(f"The {noun}' mean gaps to chance", header, rows, note=MEANS, folded=True)


def _side_by_side(zoo: Zoo, statistics: Mapping[Key, Statistic], noun: str) -> Figure:
    guide = (
        "Each bar is the mean gap to chance, so zero is what random matrices of the same shapes give. "
        "It is grey unless most of its values are beyond chance."
    )
    views = [View(MAIN_WEIGHTS, "", _bars(zoo, statistics, None))]
    views += [View(kind_name(kind), "", _bars(zoo, statistics, kind)) for kind in KINDS]
    return Figure(noun, f"The {noun} side by side", guide, views)


def _bars(zoo: Zoo, statistics: Mapping[Key, Statistic], kind: str | None) -> list[Bars]:
    panels = []
    for key, statistic in statistics.items():
        bars = []
        for label, result in zoo.items():
            if rows := _compared(result, key, kind):
                found = terrain.beside_chance(rows)
                text = f"({found['above']} above and {found['below']} below chance, of {len(rows)})"
                most_beyond = 2 * (found["above"] + found["below"]) > len(rows)
                bars.append(Bar(label, mean_gap(rows, statistic), text, most_beyond))
        if bars:
            panels.append(Bars(name(key), bars, "gap to chance", statistic.relative))
    return panels


def _by_depth(zoo: Zoo, statistics: Mapping[Key, Statistic], noun: str) -> Figure:
    guide = (
        "The gap to chance from the first layer (0) to the last (1), as a mean over roles and heads. "
        "A model's second stack, such as its decoder, is dotted. Click a name to hide it."
    )
    depths = {label: Depths(result) for label, result in zoo.items()}
    views = [View(name(key), s.meaning, _curves(zoo, depths, key, s)) for key, s in statistics.items()]
    return Figure(f"{noun}-depth", f"The {noun} by relative depth", guide, views)


def _curves(zoo: Zoo, depths: Mapping[str, Depths], key: Key, statistic: Statistic) -> list[Lines]:
    series: dict[str, list[Series]] = {kind: [] for kind in MAIN_KINDS}
    marks: dict[str, list[Mark]] = {kind: [] for kind in MAIN_KINDS}
    for label, result in zoo.items():
        if not (compared := _compared(result, key)):
            continue
        rows = compared + undefined_rows(result, key)
        for strand, found in depths[label].strands(rows).items():
            layers = terrain.grouped(found, depths[label].x)
            if strand.kind not in MAIN_KINDS or len(layers) < 2:
                continue
            places, where = sorted(layers), " ".join(filter(None, [label, strand.component, strand.stack]))
            holes = terrain.grouped((row for row in found if row.value is None), depths[label].x)
            # A mean over the roles that are left would pass for the layer's.
            gaps = [None if x in holes else mean_gap(layers[x], statistic) for x in places]
            text = [f"{where}, layer {x}" for x in places]
            series[strand.kind].append(Series(label, [round(x / places[-1], 4) for x in places], gaps, text))
            marks[strand.kind] += [
                Mark(x / places[-1], None, f"{label}, {reasons(own)}") for x, own in holes.items()
            ]
    return [
        Lines(
            kind_name(kind),
            series[kind],
            "relative depth",
            "gap to chance",
            marks[kind],
            UNDEFINED,
            percent=statistic.relative,
            from_zero=True,
        )
        for kind in MAIN_KINDS
        if series[kind]
    ]
