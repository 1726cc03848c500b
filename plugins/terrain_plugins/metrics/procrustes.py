"""How well one model's matrix can be turned onto another's."""

import math
from collections.abc import Iterator

import numpy as np

import terrain
from terrain import Array, Matrix, Statistic, Undefined, Value, metric

ROWS_AT_A_TIME = 2048
NEARLY_PARALLEL = 1 - 1e-5  # above this cosine, float32's error is a visible share of the angle
Shape = tuple[int, int]


@metric(
    "pair",
    raw_cosine=Statistic("Cosine of the flattened matrices", headline=7),
    aligned_cosine=Statistic("The best cosine after rotating the input side", headline=9),
    spectral_correlation=Statistic(
        "Pearson correlation of the sorted singular values", headline=8, unchanged_by=["order", "rotation"]
    ),
    spectral_distance=Statistic(
        "Wasserstein distance of the spectra, each at unit rms",
        headline=2,
        unchanged_by=["order", "rotation"],
    ),
)
def procrustes(a: Matrix, b: Matrix) -> Iterator[Value]:
    """Cosines before and after the best rotation, and the likeness of the spectra."""
    if not (a.max_abs and b.max_abs):
        raise Undefined("one of the two matrices is all zeros")
    spectra = a.rough_singular_values, b.rough_singular_values
    norms = a.norm * b.norm
    if a.shape == b.shape:
        yield Value("raw_cosine", raw_cosine(a, b), 0, 1 / math.sqrt(a.size))
    else:
        yield Value("raw_cosine", note=f"the shapes differ: {list(a.shape)} and {list(b.shape)}")
    if a.shape[0] == b.shape[0]:
        yield Value(
            "aligned_cosine", nuclear_norm(a, b) / norms, *terrain.aligned_chance(*spectra, a.shape[0])
        )
    else:
        yield Value("aligned_cosine", note=f"the row counts differ: {a.shape[0]} and {b.shape[0]}")
    chances = chance_levels(a.shape, a.factor_rank, b.shape, b.factor_rank)
    value = correlation(*spectra)
    note = "a spectrum is flat" if math.isnan(value) else None
    yield Value("spectral_correlation", value, *chances[0], note=note)
    yield Value("spectral_distance", distance(*spectra), *chances[1])


def raw_cosine(a: Matrix, b: Matrix) -> float:
    """The verdict reads an angle from it, so equal matrices have to give 1 to float64's digits."""
    cosine = a.inner(b) / (a.norm * b.norm)
    if cosine < NEARLY_PARALLEL or not (a.single or b.single):
        return cosine
    sums = np.zeros(3)
    for first, second in zip(a.blocks(), b.blocks(), strict=True):
        x, y = a.double(first).reshape(-1), b.double(second).reshape(-1)
        sums += [float(x @ y), float(x @ x), float(y @ y)]
    inner, a_squared, b_squared = sums
    return inner / math.sqrt(a_squared * b_squared)


def nuclear_norm(a: Matrix, b: Matrix) -> float:
    """Of AᵀB. No rotation is formed, and a wide matrix is first reduced to its short side."""
    rough = a.single and b.single
    blocks = zip(a.narrow_blocks(ROWS_AT_A_TIME, rough), b.narrow_blocks(ROWS_AT_A_TIME, rough), strict=True)
    products = (x.mT @ y for x, y in blocks)
    total = next(products)
    for product in products:
        total += product
    total /= a.norm * b.norm
    tall = total if total.shape[0] >= total.shape[1] else total.mT
    if rough:
        gram = a.backend.gram([tall], tall.shape[1], single=True)
        squares = np.maximum(a.backend.get(a.backend.eigenvalues(gram)), 0)
        # As if every one were off by float32's roundoff of their rms. Real errors are a fifth of that at most.
        found, most = (np.sqrt(squares + error).sum() for error in (0, 2**-24 * np.sqrt(np.mean(squares**2))))
        if most - found < 1e-4 * found:
            return float(found) * a.norm * b.norm
    return float(a.xp.sum(terrain.singular_values(a.double(tall), resolution=1e-8))) * a.norm * b.norm


def correlation(a: Array, b: Array) -> float:
    """On the quantiles of the shorter spectrum."""
    quantiles = np.linspace(0, 1, min(len(a), len(b)))
    a, b = (np.interp(quantiles, np.linspace(0, 1, len(s)), s / s[0]) for s in (a, b))
    return float(np.corrcoef(a, b)[0, 1]) if min(np.ptp(a), np.ptp(b)) > 1e-6 else math.nan


def distance(a: Array, b: Array) -> float:
    """The area between the two quantile functions."""
    cuts = np.union1d(np.arange(len(a) + 1) * len(b), np.arange(len(b) + 1) * len(a))
    a, b = (s / np.sqrt(np.mean(s**2)) for s in (a, b))
    return float(np.abs(a[cuts[:-1] // len(b)] - b[cuts[:-1] // len(a)]) @ np.diff(cuts) / cuts[-1])


@terrain.once
def chance_levels(a: Shape, rank_a: int | None, b: Shape, rank_b: int | None) -> list[tuple[float, float]]:
    first, second = terrain.gaussian_spectra(a, rank_a), terrain.gaussian_spectra(b, rank_b)
    # Equal shapes share their draws, so each meets the next.
    pairs = list(zip(first, np.roll(second, -1, axis=0), strict=False))
    draws = ([measure(x, y) for x, y in pairs] for measure in (correlation, distance))
    return [(float(np.mean(values)), float(np.std(values, ddof=1))) for values in draws]
