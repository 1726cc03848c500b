"""How evenly a matrix's rows fill space, by the volumes of random 4-simplices."""

import math
from collections.abc import Iterator

import numpy as np

import terrain
from terrain import Array, Matrix, Statistic, Undefined, Value, metric

FEWEST, MOST = 10, 1_000_000
FEW_ROWS = 384
SPOT_CHECK, FLAT = 64, 1e-4  # simplices, and the squared volume of their rows at unit length
OTHER_CORNERS = (np.arange(5)[:, None] + np.arange(1, 5)) % 5
ZEROS = "too many rows are zeros"


@metric(
    "matrix",
    cv=Statistic("std/mean of the volumes of 4-simplices on random rows: it follows row norms", headline=2),
    cv_se=Statistic("The standard error of cv"),
    cv_unit=Statistic("std/mean of simplex volumes with rows at unit length: it follows the dimension"),
    cv_unit_se=Statistic("The standard error of cv_unit"),
    equivalent_dimension=Statistic("The dimension in which uniform points give this cv_unit", 0.2, True),
)
def pentachoron(w: Matrix, *, samples: int = 1000) -> Iterator[Value]:
    """The paper's coefficient of variation of simplex volumes."""
    if not FEWEST <= samples <= MOST:
        raise terrain.TerrainError(f"pentachoron.samples has to be from {FEWEST} to {MOST:,}")
    rows, width = w.shape
    if rows < 6 or width < 4:
        raise Undefined("simplices need six rows to differ, and four columns")
    grams = vertex_grams(w, terrain.draw_simplices(rows, samples, w.random()))
    yield from simplex_statistics(grams, rows, width)


def simplex_statistics(grams: Array, rows: int, width: int) -> Iterator[Value]:
    """From the 5×5 Gram matrices of simplices on random ones of `rows` points."""
    samples, grams = len(grams), np.asfortranarray(grams)  # each step then runs along the samples
    if not (scale := np.einsum("sii->", grams) / samples):
        raise Undefined(ZEROS)
    grams = grams / scale
    norms = np.sqrt(np.einsum("sii->si", grams))
    # Few rows give few pairs of them, and no number of samples averages that out.
    repeats = math.sqrt(1 + 10 * samples / math.comb(rows, 2))

    cv, errors = variation(terrain.simplex_volumes(grams))
    # Value and chance share their row norms, so only the directions make them differ.
    (chance, first), (_, second) = map(variation, random_volumes(norms, width))
    yield Value("cv", cv, chance, np.linalg.norm(first - second) * math.sqrt((1 + repeats**2) / 2))
    yield Value("cv_se", math.sqrt(errors @ errors))

    whole = norms.all(axis=1)
    note = None if whole.all() else "without the simplices that have a row of zeros"
    if note:
        grams, norms = grams[whole], norms[whole]
    cv, errors = variation(terrain.simplex_volumes(grams / (norms[:, :, None] * norms[:, None, :])))
    chance, spread = terrain.sphere_cv(width), sphere_error(width, samples) * repeats
    yield Value("cv_unit", cv, chance, spread, note)
    yield Value("cv_unit_se", math.sqrt(errors @ errors))
    dimension = terrain.equivalent_dimension(cv)
    note = "no dimension from 4 to a million gives this cv_unit" if math.isnan(dimension) else None
    yield Value("equivalent_dimension", dimension, width, 2 * width * spread / chance, note)


def vertex_grams(w: Matrix, picks: Array) -> Array:
    """The 5×5 Gram matrix of each simplex: from float32 products, unless most are too flat for those."""
    if w.single:
        grams = _vertex_grams(w, picks, rough=True)
        lengths = np.einsum("sii->si", grams[:SPOT_CHECK]).prod(axis=1)
        if np.median(np.linalg.det(grams[:SPOT_CHECK]) - FLAT * lengths) > 0:
            return grams
    return _vertex_grams(w, picks, rough=False)


def _vertex_grams(w: Matrix, picks: Array, rough: bool) -> Array:
    rows, width = w.shape
    all_products = rows < min(width, 2 * len(picks)) or rows <= FEW_ROWS  # the spectrum's own, or cheap
    if all_products and not w.factor_rank:
        corners = np.ascontiguousarray(picks.T)
        entries = w.gram("rows", rough).reshape(-1)[w.backend.put(rows * corners[:, None] + corners)]
        return w.backend.get(w.double(entries)).T
    if rows > picks.size:
        used, where = np.unique(picks, return_inverse=True)
        points, picks = w.take(used), where.reshape(picks.shape)
    else:
        points = w.row_block(slice(None))
    at, step = w.backend.put(picks), max(1, w.backend.block // (5 * width))
    batches = (points[at[start : start + step]] for start in range(0, len(picks), step))
    batches = (batch if rough else w.double(batch) for batch in batches)
    # A corner at a time: a matrix product takes twice as long, and torch would copy all 25 pairs of rows.
    grams = [w.xp.stack([w.xp.vecdot(b[:, i : i + 1], b) for i in range(5)], axis=1) for b in batches]
    return w.backend.get(w.double(w.xp.concat(grams)))


def variation(volumes: Array) -> tuple[float, Array]:
    """The coefficient of variation, and each sample's share of its error (the delta method)."""
    if len(volumes) < FEWEST:
        raise Undefined(ZEROS)
    if (mean := volumes.sum() / len(volumes)) < 1e-10:
        raise Undefined("the simplices are flat: the rows span fewer than four dimensions")
    deviations = volumes / mean - 1
    cv = math.sqrt(deviations @ deviations / len(volumes))
    influence = (deviations**2 - cv**2) / (2 * cv) - cv * deviations if cv else deviations
    return cv, influence / len(volumes)


def random_volumes(norms: Array, width: int) -> Array:
    """Two draws for each simplex, with its corners' norms and with directions at random.

    (4!·V)² = tᵀ·adj(D)·t, where D is the directions' Gram matrix and tᵢ the product of the other four norms.
    """
    others = norms.T[OTHER_CORNERS].prod(axis=1)
    squares = np.einsum("dijs,ijs->ds", adjugates(width, len(norms)), others[:, None] * others)
    return np.sqrt(np.abs(squares)) / math.factorial(4)


@terrain.once
def sphere_error(width: int, samples: int) -> float:
    return float(np.linalg.norm(variation(random_volumes(np.ones((samples, 5)), width)[0])[1]))


@terrain.once
def adjugates(width: int, samples: int) -> Array:
    """`[2, 5, 5, samples]`, of the Gram matrices of five uniform unit vectors. The second draw is reversed."""
    roots = terrain.wishart_roots(np.random.default_rng([width, samples]), samples, 5, width)
    roots /= np.linalg.norm(roots, axis=2, keepdims=True)
    grams = roots @ roots.mT + 1e-14 * np.eye(5)  # in four dimensions they are singular
    each = np.linalg.inv(grams).T * np.linalg.det(grams)
    return np.ascontiguousarray([each, each[..., ::-1]])
