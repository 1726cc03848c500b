"""Explain a model as a sum of others, and name the method that made it."""

from collections.abc import Hashable, Sequence
from itertools import chain
from typing import TypedDict

import numpy as np

from terrain.checkpoint.tensors import Floats
from terrain.kinship.fingerprint import Fingerprint
from terrain.kinship.fitting import (
    ARITHMETIC,
    Equation,
    Fit,
    equations,
    explains,
    fit_by,
    fit_residual,
    rms,
    standard_errors,
    typical_coefficients,
)
from terrain.model.sites import Address

_COPY = 0.6  # of a type's roundoff: one rounding, and nothing else


class Part(TypedDict):
    """A layer, or one kind of weight in it. `source` names the model and layer that it copies, if it does."""

    component: str | None
    stack: str | None
    layer: int | None
    kind: str | None
    coefficients: dict[str, float]
    residual: float
    source: dict[str, str | int | None] | None


class Merge(TypedDict):
    """docs/json.md describes each field."""

    model: str
    base: str | None
    explained: bool
    method: str | None
    coefficients: dict[str, float]
    errors: dict[str, float | None]
    residual: float
    rounding: float
    nearest: float
    layers: list[Part]
    unexplained: list[str]


def explain(merged: Fingerprint, candidates: Sequence[Fingerprint], base: Fingerprint | None = None) -> Merge:
    """With a `base`, the coefficients are those of each candidate's change from it. A LoRA is such a change."""
    names = [each.name for each in candidates]
    everyone = [*names, *([base.name] if base else [])]
    tensors = equations(merged, candidates, base)
    whole, by_layer = fit_by(tensors, lambda at: None), fit_by(tensors, _layer)
    stacked = _is_stack(by_layer, everyone)
    coarsest_first = chain([whole, by_layer], (fit_by(tensors, key) for key in (_kind, lambda at: at)))
    fit = by_layer if stacked else next(filter(explains, coarsest_first), by_layer)
    explained = stacked or explains(fit)
    overall = whole[0][1]
    method = None
    if explained:
        method = "stack" if stacked else _method(tensors, overall, candidates, base)
    # Coefficients for single tensors are too many to show, so each kind of weight in a layer gets their median.
    by_tensor = fit is not whole and len(fit) == len(tensors)
    shown = [] if fit is whole else fit
    if by_tensor:
        shown, overall = fit_by(tensors, _kind), typical_coefficients(tensors, overall)

    def named(coefficients: Floats) -> dict[str, float]:
        total = coefficients.sum() if method == "slerp" and coefficients.sum() else 1
        return dict(zip(names, (coefficients / total).tolist(), strict=True))

    parts = [
        Part(
            component=group[0].address.component,
            stack=group[0].address.stack,
            layer=group[0].address.layer,
            kind=group[0].address.kind if len({t.address.kind for t in group}) == 1 else None,
            coefficients=named(typical_coefficients(group, coefficients) if by_tensor else coefficients),
            residual=fit_residual(fit_by(group, lambda at: at) if by_tensor else [(group, coefficients)]),
            source=_source(group, everyone),
        )
        for group, coefficients in shown
    ]
    return Merge(
        model=merged.name,
        base=base.name if base else None,
        explained=explained,
        method=method,
        coefficients=named(overall),
        errors=dict(zip(names, standard_errors(tensors, fit_residual(fit)), strict=True)),
        residual=fit_residual(fit),
        rounding=rms([t.roundoff for t in tensors]),
        nearest=min(rms([t.distances[n] for t in tensors]) for n in range(len(everyone))),
        layers=parts,
        unexplained=[] if explained else _left_over(fit),
    )


def _layer(address: Address) -> Hashable:
    return address.component, address.stack, address.layer


def _kind(address: Address) -> Hashable:
    return address._replace(role="", expert=None)


def _left_over(fit: Fit) -> list[str]:
    """The tensors that are beyond their rounding, the worst first."""
    shares = {str(t.address): t.residual(c) / t.limit(c) for group, c in fit for t in group}
    return sorted((name for name in shares if shares[name] > 1), key=shares.__getitem__, reverse=True)


def _source(group: Sequence[Equation], names: Sequence[str]) -> dict[str, str | int | None] | None:
    for number, name in enumerate(names):
        if all(t.distances[number] <= _COPY * t.roundoff for t in group):
            return {"model": name, "layer": group[0].layers[number]}
    return None


def _is_stack(by_layer: Fit, names: Sequence[str]) -> bool:
    """Every layer is a copy, and whatever stands outside the layers is explained too."""
    layers = [group for group, _ in by_layer if group[0].address.layer is not None]
    ends = [tensor for group, _ in by_layer for tensor in group if tensor.address.layer is None]
    copied = bool(layers) and all(_source(group, names) for group in layers)
    return copied and (not ends or explains(fit_by(ends, lambda at: at)))


def _method(
    tensors: Sequence[Equation], overall: Floats, candidates: Sequence[Fingerprint], base: Fingerprint | None
) -> str:
    if any(each.update for each in candidates):
        return "scaled-lora"
    if base:
        return "linear" if len(candidates) > 1 and abs(overall.sum() - 1) < 0.01 else "task-vector"
    return "slerp" if len(candidates) == 2 and _on_the_arc(tensors) else "linear"


def _on_the_arc(tensors: Sequence[Equation]) -> bool:
    """On the arc between two tensors at an angle θ, the coefficients add up to 1 + t(1−t)θ²/2, and not to 1."""
    expected, found, weights = [], [], []
    for tensor in (t for t in tensors if len(t.target) > 256 and t.columns.any(axis=0).all()):
        first, second = tensor.columns.T / np.linalg.norm(tensor.columns, axis=0)[:, None]
        coefficients = np.linalg.lstsq(tensor.columns, tensor.target, rcond=1e-7)[0]
        expected.append(coefficients.prod() * np.sum((first - second) ** 2) / 2)
        found.append(coefficients.sum() - 1)
        weights.append(len(tensor.target) / (tensor.roundoff + ARITHMETIC) ** 2)
    information = float(np.sum(np.multiply(weights, np.square(expected))))
    return information > 9 and 0.5 < np.sum(np.multiply(weights, expected) * found) / information < 1.5
