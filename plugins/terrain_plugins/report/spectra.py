"""Singular values beside the Marchenko–Pastur law."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

import terrain
from terrain import Result, Row
from terrain_plugins.metrics._marchenko_pastur import quantiles

from .drawing.curves import MOST_CURVES
from .gaps import kind_name
from .panels import Law, Spectra, Spectrum
from .parts import Figure, View
from .places import Depths

Floats = NDArray[np.float64]
POINTS = 20  # spaced evenly, and as many spaced by ratio, which keeps each of the largest values
MOST_PANELS = 12
GUIDE = (
    "Each line is one matrix's singular values, largest first, over their median; choose a role and a layer to "
    "see one alone. The dashed line is a random matrix of that shape (Marchenko–Pastur): values above it on "
    "the left stand out of the noise."
)


def spectra_figure(result: Result, depths: Depths) -> Figure:
    rows = [row for row in result.rows("spectrum", "singular_values") if result.array(row).any()]
    groups = {strand.title: found for strand, found in depths.strands(rows).items()}
    loose = terrain.grouped((row for row in rows if row.layer is None), lambda row: row.kind)
    groups |= {f"{kind_name(kind)}, outside the layers": found for kind, found in loose.items()}
    views = []
    for title, found in groups.items():
        roles = terrain.grouped(found, lambda row: row.role)
        if len(roles) > MOST_PANELS:
            roles = {"every matrix": found}
        crowded = any(len(own) > MOST_CURVES for own in roles.values())
        caption = f"At most {MOST_CURVES} matrices are drawn at once, evenly spaced." if crowded else ""
        views.append(View(title, caption, [_panel(result, depths, *item) for item in roles.items()]))
    return Figure("spectra", "Spectra against Marchenko–Pastur", GUIDE, views)


def _panel(result: Result, depths: Depths, title: str, rows: Sequence[Row]) -> Spectra:
    update = result.metadata["models"][0]["update"]
    one_role = len({row.role for row in rows}) == 1
    shapes: dict[tuple[int, int, int], int] = {}
    curves = []
    for row in sorted(rows, key=depths.x):
        sigma, shape = result.array(row), result.shape(row)
        sigma = sigma[sigma > 0] if update else sigma  # a LoRA is read against random factors of its rank
        short, long = sorted([shape[0], math.prod(shape[1:])])
        index = shapes.setdefault((short, long, len(sigma)), len(shapes))
        depth = None if row.layer is None else depths.x(row)
        place = _place(row, depths) if one_role and depth is not None else row.tensor
        curves.append(Spectrum(row.tensor, place, depth, index, _sampled(sigma)))
    laws = [
        Law(f"{short} × {long}", (_picks(count) + 1).tolist(), _sampled(law(short, long, count)))
        for short, long, count in shapes
    ]
    return Spectra(title, curves, laws)


def _place(row: Row, depths: Depths) -> str:
    layer = f"{row.stack if row.component in depths.unets else 'layer'} {row.layer}"
    return layer if row.expert is None else f"{layer}, expert {row.expert}"


@cache
def _picks(count: int) -> NDArray[np.int64]:
    places = np.r_[np.geomspace(1, count, POINTS), np.linspace(1, count, POINTS)]
    return np.unique(np.rint(places)).astype(np.int64) - 1


def _sampled(sigma: Floats) -> list[float | None]:
    """Over the median, or over the largest value where half of them are zeros."""
    median = float(np.median(sigma))
    scale = median if median > 1e-6 * sigma[0] else float(sigma[0])
    return [value or None for value in (sigma[_picks(len(sigma))] / scale).tolist()]


@cache
def law(short: int, long: int, count: int) -> Floats:
    """The singular values that a Gaussian matrix tends to, descending and up to scale."""
    if count < short:
        return terrain.gaussian_spectra((short, long), count).mean(axis=0)[:count]
    return quantiles(short, long)
