"""What `qk` and `ov` share: each head's product AᵀB, studied through head-size matrices alone."""

import math
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

import terrain
from terrain import Array, Attention, Matrix, Undefined, Value

UNEQUAL = "the two sides differ in width, so the product is not square"
NO_HEADS = "the number of heads is unknown; give it with --heads"
UNFOLDED = "on the stored weights: the adapter names no fixed norm to fold"
INFERRED = "the head count is inferred: it is that of the published model which the file resembles"
TURNS = 4
FUNCTIONAL: tuple[terrain.Symmetry, ...] = ("order", "rotation", "rescaling")


def require_weights(a: Matrix, b: Matrix, role: str) -> None:
    for matrix in (a, b):
        if matrix.factor_rank:
            raise Undefined("a product of two updates says nothing about the model", role)
        if not matrix.finite:
            raise Undefined(f"{matrix.weight.key} has NaN or infinite values", role)


def folds(wanted: bool, a: Matrix, b: Matrix, role: str) -> tuple[bool, str | None]:
    """Whether to fold the norms into two matrices, and the note for their rows if that cannot be done."""
    if not (wanted and a.weight.foldable and b.weight.foldable):
        return False, UNFOLDED if wanted else None
    for gain in (*a.weight.wiring.gains, *b.weight.wiring.gains):
        if not np.isfinite(gain.read()).all():
            raise Undefined(f"its norm {gain.key} is missing, or has NaN or infinite values", role)
    return True, None


def positivity(eigenvalues: Array) -> Array:
    """Σλ/Σ|λ|, along the last axis."""
    return eigenvalues.real.sum(axis=-1) / np.abs(eigenvalues).sum(axis=-1)


def is_latent(block: Attention) -> bool:
    return any(matrix.weight.is_product for matrix in (block.q, block.k, block.v))


def head_values(
    block: Attention, a: Array, b: Array, role: str, remark: str | None, symmetry: bool = False
) -> Iterator[Value]:
    """For `by_head` arrays a and b. AᵀB has the eigenvalues of B·Aᵀ, and the singular values of FₐᵀF_b."""
    _, size, width = a.shape
    remark = "; ".join(filter(None, [remark, INFERRED if block.heads_inferred else None])) or None
    root_a, root_b = (terrain.gram_root(block.head_products(x, x)) for x in (a, b))
    sigma = terrain.singular_values(root_a.mT @ root_b)
    latent = is_latent(block)

    def rows(name: str, values: Array, chance: Array, spread: Array) -> Iterator[Value]:
        for head, (value, mean, sd) in enumerate(np.broadcast(values, chance, spread)):
            note = remark if sigma[head, 0] else "the head's product is zero"
            yield Value(name, value, mean, sd, note, head=head, role=role)

    if latent:
        chance = turned_chance(root_a, root_b, terrain.effective_rank)
    else:
        chance = rank_chance(size, width, b.shape[2])
    yield from rows("effective_rank", terrain.effective_rank(sigma), *chance)
    if width != b.shape[2]:
        for name in ("positivity", "symmetry") if symmetry else ("positivity",):
            yield from (Value(name, note=UNEQUAL, head=head, role=role) for head in range(len(sigma)))
        return
    core, energy = block.head_products(b, a), (sigma**2).sum(axis=1)
    eigenvalues = np.linalg.eigvals(core)
    total = np.abs(eigenvalues).sum(axis=1)
    spread = np.sqrt(energy / width) / total if latent else positivity_spread(size, width)
    yield from rows("positivity", positivity(eigenvalues), 0, spread)
    if symmetry:
        symmetries = 0.5 + 0.5 * (core * core.mT).sum(axis=(1, 2)) / energy
        yield from rows("symmetry", symmetries, *symmetry_chance(size, width))


def turned_chance(root_a: Array, root_b: Array, statistic: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Each head's mean and sd of a statistic of σ, with its two sides turned against each other at random.

    It is the chance level of latent attention, whose products of factors are not Gaussian even when new.
    """
    size = root_a.shape[-1]
    turns = np.linalg.qr(np.random.default_rng(size).standard_normal((TURNS, size, size)))[0]
    draws = np.array([statistic(terrain.singular_values(root_a.mT @ turn @ root_b)) for turn in turns])
    mean = draws.mean(axis=0)
    shares = (draws.var(axis=0, ddof=1) / mean**2)[mean > 0]  # so few draws are pooled over the heads
    return mean, mean * math.sqrt(shares.sum() / max(len(shares), 1) * (1 + 1 / TURNS))


@terrain.once
def rank_chance(size: int, width: int, other_width: int) -> tuple[float, float]:
    ranks = terrain.effective_rank(terrain.gaussian_spectra((width, other_width), size))
    return float(ranks.mean()), float(ranks.std(ddof=1))


@cache
def positivity_spread(size: int, width: int) -> float:
    """The trace's sd over Σ|λ|. For Gaussian factors, |λ|² at the quantile f goes as f·(1 − r + r·f)."""
    small, large = sorted((size, width))
    f, r = (np.arange(256) + 0.5) / 256, small / large
    return 1 / (small * float(np.sqrt(f * (1 - r + r * f)).mean()))


def symmetry_chance(size: int, width: int) -> tuple[float, float]:
    """The mean and sd. The diagonal holds 1/width of a random form and is symmetric, as is half of the rest."""
    return 0.5 + 0.5 / width, math.sqrt(0.5 + 0.5 / size) / width
