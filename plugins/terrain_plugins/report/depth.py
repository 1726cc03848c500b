"""Each statistic from the first layer to the last, in its chance band."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import terrain
from terrain import Result, Row, Statistic

from .figure import Figure, Panel, View, figure
from .numbers import Key, matrices, name, ordered_keys, rounded
from .places import MAIN_KINDS, Depths

BAND = "The dashed line is chance, and a point outside the band around it is beyond chance."


def depth_figure(result: Result, depths: Depths) -> list[Figure]:
    keys = ordered_keys(result)
    if not depths.unets:
        views = (_view(result, depths, key) for key in keys)
        return figure(
            "depth", "Through the layers", f"A line for each role, first layer to last. {BAND}", views
        )
    keys.sort(key=lambda key: result.metadata["metrics"][key[0]]["on"] != "attention")
    guide = f"Blocks in the order that an image meets them: down to the bottleneck, and up again. {BAND}"
    return figure("path", "The down, mid and up path", guide, (_view(result, depths, key) for key in keys))


def _view(result: Result, depths: Depths, key: Key) -> View:
    statistic, rows = result.statistics[key], matrices(result, terrain.measured(result, *key))
    per_block = result.metadata["metrics"][key[0]]["on"] == "attention"
    tracks = depths.tracks(rows)
    main = {track: found for track, found in tracks.items() if track.kind in MAIN_KINDS}
    panels: list[Panel] = []
    for track, found in (main or tracks).items():
        series = [
            {"name": key[0] if per_block else role, **_series(terrain.grouped(own, depths.x), statistic)}
            for role, own in terrain.grouped(found, lambda row: row.role).items()
        ]
        panels.append({"type": "lines", **depths.axis(track), "yTitle": key[1], "series": series})
    if not panels:  # a model without an adapter has no layers
        points = _series({index: [row] for index, row in enumerate(rows)}, statistic)
        panels.append(
            {
                "type": "lines",
                "title": "Tensors outside any layer",
                "xTitle": "tensor (point at one for its name)",
                "yTitle": key[1],
                "series": [{"name": key[1], **points}],
            }
        )
    averaged = {"heads": any(r.head is not None for r in rows), "experts": any(r.expert for r in rows)}
    means = " and ".join(what for what, present in averaged.items() if present)
    caption = statistic.meaning + (f" (the mean over a layer's {means})" if means else "")
    return View(name(key), caption, panels)


def _series(points: dict[int, list[Row]], statistic: Statistic) -> dict[str, Any]:
    places = sorted(points)
    means = [terrain.beside_chance(points[x]) for x in places]
    series = {
        "x": places,
        "y": [rounded(mean["value"], 5) for mean in means],
        "text": [_label(points[x]) for x in places],
    }
    if any(mean["chance"] is not None for mean in means):
        series["chance"] = [rounded(mean["chance"], 5) for mean in means]
        spreads = (fmean(row.chance_sd or 0 for row in points[x]) for x in places)
        bands = [_band(mean["chance"], sd, statistic) for mean, sd in zip(means, spreads, strict=True)]
        series["low"], series["high"] = ([rounded(ends[side], 5) for ends in bands] for side in (0, 1))
    return series


def _band(chance: float | None, spread: float, statistic: Statistic) -> tuple[float | None, float | None]:
    """An upper end of None is open."""
    if chance is None:
        return None, None
    low, high = statistic.band(chance, spread)
    return low, None if math.isinf(high) else high


def _label(rows: Sequence[Row]) -> str:
    first = rows[0]
    other = f" against {first.other_tensor}" if first.other_tensor not in (None, first.tensor) else ""
    return first.tensor + other + (f" (mean of {len(rows)})" if len(rows) > 1 else "")
