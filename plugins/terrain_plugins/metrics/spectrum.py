"""Singular values, and what they say about a matrix."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from terrain import Matrix, Statistic, Undefined, Value, effective_rank, gaussian_spectra, metric, once
from terrain_plugins.metrics._marchenko_pastur import EDGE_SIDE, edge_over_median, gaussian_tails
from terrain_plugins.metrics._tail import FLAT, fit_tail

RESOLVED_CONDITION = 3e5  # a float64 Gram matrix gives five digits of the condition number up to here
Spectral = partial(Statistic, unchanged_by=("order", "rotation"))


@metric(
    "matrix",
    singular_values=Spectral("All singular values, descending"),
    spectral_norm=Spectral("The largest singular value"),
    frobenius_norm=Spectral("The root of the sum of squares"),
    rank=Spectral("Singular values above the rounding noise of the stored type", relative=True),
    stable_rank=Spectral("Σσ²/σmax²: low where one direction dominates", relative=True, headline=5),
    effective_rank=Spectral("How many directions are in use, by entropy", relative=True, headline=9),
    condition_number=Spectral("σmax/σmin", 1.0, relative=True, reciprocal=True),
    rank_90=Spectral("Singular values that hold 90% of Σσ²", relative=True),
    outliers=Spectral("Singular values above the Marchenko–Pastur edge", 1.0),
    alpha=Spectral(
        "Power-law exponent of the tail of σ²: lower is heavier",
        0.1,
        relative=True,
        headline=8,
        reciprocal=True,
    ),
    alpha_ks=Spectral("Kolmogorov–Smirnov distance of that fit", skewed=True),
    alpha_tail=Spectral("Singular values in that tail", 0.1, relative=True, skewed=True),
)
def spectrum(w: Matrix) -> Iterator[Value]:
    """Singular values, ranks and the power-law tail."""
    sigma = w.singular_values
    yield Value("singular_values", values=sigma)
    yield Value("spectral_norm", sigma[0])
    yield Value("frobenius_norm", w.norm)
    if not sigma[0]:
        yield Value("rank", 0, min(*w.shape, w.factor_rank or w.size), 0)
        raise Undefined("the matrix is all zeros")
    chances = chance_levels(min(w.shape), max(w.shape), w.factor_rank)
    noise = w.rank_threshold
    for name, value in (describe(sigma, max(w.shape), noise) | describe_tail(sigma, noise)).items():
        note = None
        if value is None:
            note = "too few distinct singular values" if "alpha" in name else "σmin is within rounding noise"
        elif name == "condition_number" and value > RESOLVED_CONDITION:
            note = "fewer than five digits are resolved"
        chance, spread = chances.get(name, (None, None))
        yield Value(name, value, chance, spread, note)


def describe(sigma: NDArray[np.float64], long_side: int, noise: float) -> dict[str, float | None]:
    """The statistics that do not depend on scale. Singular values up to `noise` count as zeros."""
    resolved = sigma[sigma > noise]
    energy = np.cumsum((sigma / sigma[0]) ** 2)
    median = (sigma[len(sigma) // 2] + sigma[(len(sigma) - 1) // 2]) / 2
    edge = median * edge_over_median(len(sigma) / long_side)
    return {
        "rank": len(resolved),
        "stable_rank": energy[-1],
        "effective_rank": effective_rank(sigma),
        "condition_number": sigma[0] / sigma[-1] if len(resolved) == len(sigma) else None,
        "rank_90": int(np.searchsorted(energy, 0.9 * energy[-1] * (1 - 1e-12))) + 1,
        "outliers": int(np.count_nonzero(resolved > edge)),
    }


def describe_tail(sigma: NDArray[np.float64], noise: float) -> dict[str, float | None]:
    resolved = sigma[sigma > noise]
    distinct = len(resolved) > 1 and sigma[0] - resolved[-1] > max(noise, FLAT * sigma[0])
    fit = fit_tail(resolved) if distinct else (None,) * 3
    return dict(zip(("alpha", "alpha_ks", "alpha_tail"), fit, strict=True))


@once
def chance_levels(short: int, long: int, rank: int | None) -> dict[str, tuple[float, float]]:
    """Each statistic's centre and spread over Gaussian matrices: the median where draws are skewed."""
    spectra = gaussian_spectra((short, long), rank)
    tails = spectra if rank or short <= EDGE_SIDE else gaussian_tails(short, long)
    wholes = [describe(sigma, long, 0.0) for sigma in spectra]
    fits = [describe_tail(tail, 0.0) for tail in tails]
    draws = {name: [draw[name] for draw in group] for group in (wholes, fits) for name in group[0]}
    if tails is not spectra:  # it hangs on σmax alone, which the tails have many more draws of
        draws["stable_rank"] = list(short / tails[:, 0] ** 2)
    levels = {}
    for name in draws:
        if values := [value for value in draws[name] if value is not None]:
            centre = np.median(values) if spectrum.statistics[name].is_skewed else np.mean(values)
            scaled = centre**2 / np.array(values) if spectrum.statistics[name].reciprocal else values
            levels[name] = float(centre), float(np.std(scaled, ddof=1))
    return levels
