"""Heat maps: heads by layer, layers against each other, and the change by layer and role."""

from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np

import terrain
from terrain import Result, Row

from .figure import Figure, Panel, View, figure
from .numbers import Key, gap, kind_name, name, rounded
from .places import Depths, Track
from .spectra import Floats

NOISE_SPAN = 16  # standard deviations
MOST_ROLES = 40  # rows of a change map
CHANGES = [("delta", "relative_change"), ("delta", "rank"), ("delta", "effective_rank")]


def heads_figure(result: Result, depths: Depths) -> list[Figure]:
    keys = dict.fromkeys([*terrain.headlines(result), *result.statistics])
    guide = "A cell for each head. Red is above chance, blue below, and a cell that fades out is at chance."
    return figure("heads", "Every head", guide, (_heads(result, depths, key) for key in keys))


def _heads(result: Result, depths: Depths, key: Key) -> View:
    statistic = result.statistics[key]
    rows = [row for row in result.rows(*key) if row.head is not None and row.value is not None]
    against = any(row.chance is not None for row in rows)
    panels = []
    for track, found in depths.tracks(rows).items():
        cells = {(row.head or 0, depths.x(row)): row for row in found}
        if len(cells) < 2:
            continue
        xs, ys = (range(max(cell[axis] for cell in cells) + 1) for axis in (1, 0))
        grid = [[cells.get((y, x)) for x in xs] for y in ys]
        values = [[row and rounded(row.value, 3) for row in line] for line in grid]
        panel = {"type": "heat", **depths.axis(track), "yTitle": "head", "z": values, "zTitle": "value"}
        if against:
            gaps = [[r and rounded(gap(r.value, r.chance, statistic), 3) for r in line] for line in grid]
            panel |= {"z": gaps, "values": values, "zTitle": "gap", "percent": statistic.relative}
        panels.append(panel)
    caption = statistic.meaning + ("" if against else " (it has no chance level, so the colour is the value)")
    # The scale spans several times the noise, so that heads at chance stay pale even where all of them are.
    spreads = [gap((row.chance or 0) + (row.chance_sd or 0), row.chance, statistic) or 0 for row in rows]
    least = NOISE_SPAN * median(spreads or [0])
    return View(name(key), caption, _on_one_scale(panels, against, least))


def similarity_figure(result: Result, depths: Depths) -> list[Figure]:
    rows = [row for row in result.rows("sketch", "gram") if row.kind != "other" and result.array(row).any()]
    together: list[Panel] = []
    apart: dict[str, list[Panel]] = {}
    for track, found in depths.tracks(rows).items():
        size = max(map(depths.x, found)) + 1
        roles = terrain.grouped(found, lambda row: row.role)
        cosines = {role: _cosines(result, depths, own, size) for role, own in roles.items()}
        cosines = {role: matrix for role, matrix in cosines.items() if np.isfinite(matrix).any()}
        for role, matrix in cosines.items():
            apart.setdefault(f"{kind_name(track.kind)} {role}", []).append(_square(depths, track, matrix))
        if cosines:
            mean = np.ma.masked_invalid([*cosines.values()]).mean(axis=0).filled(np.nan)
            together.append(_square(depths, track, mean))
    guide = (
        "Two layers are red where they use the same directions of the residual stream, whatever the order of "
        "their neurons. Chance is 0. Blank cells are a layer with itself, or layers of different widths."
    )
    caption = "Cosine of centred Gram matrices, estimated from sketches to about 0.05"
    views = [
        View(label, caption, panels) for label, panels in {"mean of all roles": together, **apart}.items()
    ]
    return figure("similarity", "Layer against layer", guide, views)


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


def _square(depths: Depths, track: Track, matrix: Floats) -> Panel:
    axis = depths.axis(track)
    z = [[None if cell != cell else cell for cell in line] for line in matrix.round(2).tolist()]
    scale = {"zTitle": "cosine", "range": [-1, 1], "square": True}
    return {"type": "heat", **axis, "yTitle": axis["xTitle"].partition(",")[0], "z": z, **scale}


def change_figure(result: Result, depths: Depths, verdict: str | None) -> list[Figure]:
    """For related models, and for two changes from one base."""
    keys = [key for key in result.statistics if result.metadata["metrics"][key[0]]["on"] == "merge"]
    keys += CHANGES if verdict in ("fine-tuned", "transformed") else []
    views = []
    for key in keys:
        sizes = terrain.grouped(terrain.measured(result, *key), lambda row: len(result.shape(row)) > 1)
        for label, rows in ((name(key), sizes.get(True)), (f"{name(key)}, of vectors", sizes.get(False))):
            if rows:
                views.append(View(label, result.statistics[key].meaning, _by_role(depths, key, rows)))
    guide = (
        "A cell for each weight, by role and by the first model's layer. The stronger the colour, the larger."
    )
    return figure("change", "Where the models differ", guide, views)


def _by_role(depths: Depths, key: Key, rows: Sequence[Row]) -> list[Panel]:
    """One map for each stack, except along a UNet's path, where each kind counts its own blocks."""
    stacks: dict[Track, list[Row]] = {}
    for track, found in depths.tracks(rows).items():
        whole = track if "zones" in depths.axis(track) else Track(track.component, track.stack, "")
        stacks.setdefault(whole, []).extend(found)
    # A merge's cosine and sign agreement are read against chance; sizes and ranks against zero.
    against = key[0] != "delta" and any(row.chance is not None for row in rows)
    panels = []
    for track, found in stacks.items():
        roles = terrain.grouped(
            found, lambda r: r.role if r.kind == "other" else f"{kind_name(r.kind)} {r.role}"
        )
        labels = [*roles][:MOST_ROLES]
        xs = range(max(map(depths.x, found)) + 1)
        cells = [terrain.grouped(roles[label], depths.x) for label in labels]
        means = [[terrain.beside_chance(line.get(x, [])) for x in xs] for line in cells]
        values, gaps = ([[rounded(m[what], 3) for m in line] for line in means] for what in ("value", "gap"))
        panel = {"type": "heat", **depths.axis(track), "rows": labels, "z": values, "zTitle": "value"}
        if len(roles) > MOST_ROLES:
            panel["title"] += f" (the first {MOST_ROLES} of {len(roles)} roles)"
        panel |= {"z": gaps, "values": values, "zTitle": "gap"} if against else {}
        panels.append(panel | {"percent": key[1] in ("relative_change", "size_a", "size_b")})
    return _on_one_scale(panels, signed=against)


def _on_one_scale(panels: list[dict[str, Any]], signed: bool, least: float = 0) -> list[Panel]:
    cells = [cell for panel in panels for line in panel["z"] for cell in line if cell is not None]
    most = max([least, *map(abs, cells)]) or 1
    low = -most if signed or min(cells, default=0) < 0 else 0
    return [panel | {"range": [low, most]} for panel in panels]
