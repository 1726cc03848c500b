"""Where two models differ: by layer and role, and in the weights outside the layers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import terrain
from terrain import Result, Row, Statistic

from .depth import UNDEFINED, reasons
from .gaps import Key, gap, kind_name, mean_gap, name, undefined_rows
from .maps import colour_range
from .panels import Bar, Bars, Heat, Mark
from .parts import Figure, View
from .places import Depths, Strand
from .tables import rows_table

MOST_ROWS = 40  # of a map, or of bars
CHANGES = [("delta", "relative_change"), ("delta", "rank"), ("delta", "effective_rank")]
SIZES = ("relative_change", "size_a", "size_b")
GUIDE = (
    "A cell for each weight, by role and by the first model's layer, and a bar for each weight outside the "
    "layers. The stronger the colour, the larger. A cross marks a weight that has no value."
)


@dataclass(frozen=True)
class Shade:
    """What a colour stands for: the gap to chance of a merge's cosine, or a size or rank itself."""

    statistic: Statistic
    against_chance: bool
    percent: bool

    def of(self, rows: Sequence[Row]) -> float | None:
        return mean_gap(rows, self.statistic) if self.against_chance else _mean(rows)

    def strength(self, rows: Sequence[Row]) -> float:
        """For choosing what to show first. A weight without a value may hide any change."""
        return max(float("inf") if row.value is None else abs(self.of([row]) or 0) for row in rows)

    @property
    def title(self) -> str:
        return "gap" if self.against_chance else "value"


def change_figure(result: Result, depths: Depths, related: bool) -> Figure:
    """For related models, and for two changes from one base."""
    keys = [key for key in result.statistics if result.metadata["metrics"][key[0]]["on"] == "merge"]
    keys += [key for key in CHANGES if related and key in result.statistics]
    views = [view for key in keys for view in _views(result, depths, key)]
    return Figure("change", "Where the models differ", GUIDE, views)


def _views(result: Result, depths: Depths, key: Key) -> Iterator[View]:
    """Matrices and vectors apart. The vectors come first if only they have changed."""
    # Only a broken weight has no size of change. Ranks and cosines are absent wherever nothing changed.
    rows = terrain.measured(result, *key)
    if key[1] in SIZES:
        rows = [*dict.fromkeys(result.rows(*key) + undefined_rows(result, key))]
    labels = terrain.grouped(
        rows, lambda row: name(key) + ("" if len(result.shape(row)) > 1 else ", of vectors")
    )
    for label in sorted(labels, key=lambda label: (all(row.value == 0 for row in labels[label]), label)):
        yield _view(label, labels[label], depths, key, result.statistics[key])


def _view(label: str, rows: list[Row], depths: Depths, key: Key, statistic: Statistic) -> View:
    against = key[0] != "delta" and any(row.chance is not None for row in rows)
    shade = Shade(statistic, against, percent=key[1] in SIZES)
    stacks: dict[Strand, list[Row]] = {}
    for strand, found in depths.strands(rows).items():  # along a UNet's path, each kind counts its own blocks
        whole = strand if depths.zones(strand) else Strand(strand.component, strand.stack, "")
        stacks.setdefault(whole, []).extend(found)
    maps = [_map(strand, found, depths, shade) for strand, found in stacks.items()]
    cells = [cell for panel in maps for line in panel.z for cell in line]
    scale = colour_range(cells, rows, statistic if against else None)
    outside = [row for row in rows if row.layer is None]
    inside = [row for row in rows if row.layer is not None]
    panels: list[Heat | Bars] = [replace(panel, range=scale) for panel in maps]
    caption = statistic.meaning
    if any(row.value != 0 for row in outside):
        if inside and all(row.value == 0 for row in inside):
            panels, caption = [], f"{caption}. It is 0 for all {len(inside)} in the layers."
        panels.append(_bars(outside, shade, scale))
    elif outside:
        caption += f". It is 0 for all {len(outside)} outside the layers."
    return View(label, caption, panels, rows_table(rows, percent=shade.percent))


def _map(strand: Strand, rows: list[Row], depths: Depths, shade: Shade) -> Heat:
    roles = terrain.grouped(rows, lambda r: r.role if r.kind == "other" else f"{kind_name(r.kind)} {r.role}")
    strongest = sorted(roles, key=lambda role: -shade.strength(roles[role]))[:MOST_ROWS]
    labels = [role for role in roles if role in strongest]
    layers = [terrain.grouped(roles[label], depths.x) for label in labels]
    grid = [[line.get(x, []) for x in range(max(map(depths.x, rows)) + 1)] for line in layers]
    marks = [
        Mark(x, y, reasons(absent))
        for y, line in enumerate(grid)
        for x, cell in enumerate(line)
        if (absent := [row for row in cell if row.value is None])
    ]
    return Heat(
        (strand.title or "layers") + _part_of(len(roles), "roles"),
        [[shade.of(cell) for cell in line] for line in grid],
        x_title=depths.x_title(strand),
        z_title=shade.title,
        rows=labels,
        values=[[_mean(cell) for cell in line] for line in grid] if shade.against_chance else (),
        marks=marks,
        mark_name=UNDEFINED,
        zones=depths.zones(strand),
        percent=shade.percent,
    )


def _bars(rows: list[Row], shade: Shade, scale: tuple[float, float]) -> Bars:
    bars = []
    for row in sorted(rows, key=lambda row: -shade.strength([row]))[:MOST_ROWS]:
        label = row.tensor + (f" ({UNDEFINED})" if row.value is None else "")
        bars.append(Bar(label, shade.of([row]), row.note or "", not shade.against_chance or bool(row.beyond)))
    reach = max(scale[1], *(abs(gap(row.value, row.chance, shade.statistic) or 0) for row in rows))
    title = "outside the layers" + _part_of(len(rows), "weights")
    return Bars(title, bars, shade.title, shade.percent, (-reach, reach) if shade.against_chance else None)


def _part_of(count: int, noun: str) -> str:
    return f" (the largest {MOST_ROWS} of {count} {noun})" if count > MOST_ROWS else ""


def _mean(rows: Sequence[Row]) -> float | None:
    return terrain.beside_chance([row for row in rows if row.value is not None])["value"]
