"""Fit the corner of every tensor of a model, by least squares, as a sum of the candidates' corners."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from terrain.checkpoint.tensors import Floats
from terrain.kinship.corners import Corner, relative_change
from terrain.kinship.fingerprint import Fingerprint, Place
from terrain.kinship.relation import Relation
from terrain.model.sites import Address

ARITHMETIC = 1e-5  # what float32 sums leave


@dataclass(frozen=True)
class Equation:
    """`target` ≈ `columns` @ coefficients, both as shares of the merged tensor's norm."""

    address: Address
    target: Floats
    columns: Floats
    roundoff: float
    distances: list[float]  # to each whole candidate, and then the base
    layers: list[int | None]

    def residual(self, coefficients: Floats) -> float:
        return float(np.linalg.norm(self.target - self.columns @ coefficients))

    def limit(self, coefficients: Floats) -> float:
        """A merge computed in its stored type is rounded a few times over."""
        return self.roundoff * max(1.0, float(np.linalg.norm(coefficients))) + ARITHMETIC


Fit = list[tuple[list[Equation], Floats]]  # groups of tensors, and each group's coefficients


def equations(
    merged: Fingerprint, candidates: Sequence[Fingerprint], base: Fingerprint | None
) -> list[Equation]:
    sides = [*candidates, *([base] if base else [])]
    finders = [_finder(merged, side) for side in sides]
    tensors = []
    for address, corner in merged.corners.items():
        found = [find(address, corner) for find in finders]
        target = corner.values.ravel().astype(np.float64)
        values = [
            np.zeros_like(target) if each is None else each[1].values.ravel().astype(np.float64)
            for each in found
        ]
        distances = [relative_change(target, each) for each in values]
        norm = max(np.linalg.norm(each) for each in [target, *values]) or 1.0
        if base:
            start = values.pop()
            target = target - start
            wholes = (
                each is not None and not side.update for each, side in zip(found, candidates, strict=False)
            )
            values = [each - start * whole for each, whole in zip(values, wholes, strict=True)]
        # The candidates are taken as they are stored, so only a coarser one's rounding adds to the merge's own.
        stored = [
            corner,
            *(each[1] for each, side in zip(found, sides, strict=True) if each and not side.update),
        ]
        roundoff = max(corner.roundoff or 0.0, *(min(each.roundoff or 0.0, 2.0**-8) for each in stored))
        layers = [each and each[0] for each in found]
        tensors.append(
            Equation(address, target / norm, np.stack(values, 1) / norm, roundoff, distances, layers)
        )
    return tensors


def _finder(
    merged: Fingerprint, side: Fingerprint
) -> Callable[[Address, Corner], tuple[int | None, Corner] | None]:
    """Finds a tensor's counterpart, and its layer, in one candidate."""
    sources = {} if side.update else Relation(merged, side).sources
    corners = {at._replace(component=None) if _single(side) else at: c for at, c in side.corners.items()}
    if side.update and not any(at.role == "head" for at in merged.corners):
        # An update to a tied head went into the token table.
        corners = {at._replace(role="token"): c for at, c in corners.items() if at.role == "head"} | corners

    def find(address: Address, own: Corner) -> tuple[int | None, Corner] | None:
        source = sources.get(Place.of(address), Place.of(address))
        component = None if _single(side) else source.component
        found = corners.get(address._replace(component=component, stack=source.stack, layer=source.layer))
        if not found or found.values.shape != own.values.shape:
            return None
        # Outside the layers a vocabulary may have been resized, which leaves the leading rows where they were.
        return (source.layer, found) if address.layer is None or found.shape == own.shape else None

    return find


def _single(side: Fingerprint) -> bool:
    return side.places[0].component == side.places[-1].component if side.places else True


def fit_by(tensors: Sequence[Equation], key: Callable[[Address], Hashable]) -> Fit:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[key(tensor.address)].append(tensor)
    fit = []
    for group in groups.values():
        gram, products = _normal(group)
        fit.append((group, np.linalg.lstsq(gram, products, rcond=1e-13)[0]))
    return fit


def typical_coefficients(tensors: Sequence[Equation], joint: Floats) -> Floats:
    """The median of the tensors' own coefficients, where they tell the candidates apart.

    One `joint` fit would not do: a bias that differs much between the candidates outweighs all the matrices.
    """
    telling = [
        coefficients
        for [tensor], coefficients in fit_by(tensors, lambda at: at)
        if np.linalg.matrix_rank(tensor.columns, tol=tensor.limit(coefficients)) == len(coefficients)
    ]
    return np.median(telling, axis=0) if telling else joint


def _normal(tensors: Sequence[Equation]) -> tuple[Floats, Floats]:
    """Each value counts the same, at its tensor's scale."""
    gram = np.sum([len(t.target) * t.columns.T @ t.columns for t in tensors], axis=0)
    return gram, np.sum([len(t.target) * t.columns.T @ t.target for t in tensors], axis=0)


def standard_errors(tensors: Sequence[Equation], residual: float) -> list[float | None]:
    """Standard errors of the overall coefficients; None where two candidates cannot be told apart."""
    gram = _normal(tensors)[0]
    if np.linalg.matrix_rank(gram, rtol=1e-13) < len(gram):
        return [None] * len(gram)
    return (residual * np.sqrt(np.abs(np.diag(np.linalg.inv(gram))))).tolist()


def rms(values: Sequence[float]) -> float:
    return math.sqrt(sum(value**2 for value in values) / len(values))


def fit_residual(fit: Fit) -> float:
    return rms([tensor.residual(coefficients) for group, coefficients in fit for tensor in group])


def explains(fit: Fit) -> bool:
    """No tensor is left far beyond its rounding, and all together are within it."""
    shares = [t.residual(c) / t.limit(c) for group, c in fit for t in group]
    return bool(shares) and max(shares) <= 2 and rms(shares) <= 1
