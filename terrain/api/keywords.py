"""The verbs' keyword arguments: their types, and the refusal of a mistyped one."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from inspect import signature
from numbers import Integral, Real
from types import UnionType
from typing import TYPE_CHECKING, Any, Literal, TypeAliasType, TypedDict, get_args, get_origin

import numpy as np

from terrain.aliases import Config, Json
from terrain.errors import TerrainError, unknown
from terrain.measure import Metric
from terrain.model.layer_choice import Layers
from terrain.model.loading import Heads, Model
from terrain.results.store import Out

if TYPE_CHECKING:
    import torch

Names = str | Sequence[str] | None
# A preset, Hub id or path; a module or a state dict; or what `inspect` returned.
type ModelLike = str | os.PathLike[str] | torch.nn.Module | Mapping[str, object] | Model


class ReadingKeywords(TypedDict, total=False):
    """The keyword arguments that say how to read a model."""

    revision: str | None
    subfolder: str | None
    component: str | None
    heads: Heads
    adapter: str | os.PathLike[str] | None


class Keywords(ReadingKeywords, total=False):
    """Those of `terrain.profile` and its kin, for editors and type checkers. docs/python.md describes each."""

    metrics: str | Metric | Sequence[str | Metric] | None
    only: Names
    layers: Layers
    view: Literal["stored", "folded"]
    settings: Config
    seed: int
    precision: Literal["auto", "float64"]
    stream: bool
    device: str
    workers: int | None
    memory: float | None
    scheduler: str | None
    out: Out
    force: bool


def check_keywords(
    verb: Callable[..., object], given: Mapping[str, object], types: Mapping[str, Any]
) -> Json:
    """Refuse a name that the verb lacks, and a value of another type than its annotation's.

    Returns the arguments as plain values, which can be read twice and written to a result's metadata.
    """
    own = [name for name, p in signature(verb).parameters.items() if p.kind is p.KEYWORD_ONLY]
    for name, value in given.items():
        if name not in types:
            for option, annotation in types.items():
                if name in get_args(annotation):
                    raise TerrainError(f"unknown option {name!r}. Did you mean {option}={name!r}?")
            raise unknown("option", name, [*own, *types])
        if get_origin(types[name]) is Literal:
            if value not in get_args(types[name]):
                raise unknown(name, str(value), get_args(types[name]))
            continue
        classes = _classes(types[name])
        # NumPy's numbers will do for Python's, and any collection of names for a list.
        kin = {int: Integral, float: Real, bool: Integral, Sequence: Iterable}
        if not isinstance(value, tuple(kin.get(kind, kind) for kind in classes)):
            wanted = " or ".join(kind.__name__.removesuffix("Type") for kind in classes)
            raise TerrainError(f"the option {name} takes {wanted}, and not {value!r:.60}")
    return {name: _plain(value) for name, value in given.items()}


def _classes(annotation: Any) -> list[type]:
    """Those that an annotation allows, through its aliases and unions."""
    if isinstance(annotation, TypeAliasType):
        return _classes(annotation.__value__)
    if isinstance(annotation, UnionType):
        return [kind for choice in get_args(annotation) for kind in _classes(choice)]
    return [get_origin(annotation) or annotation]


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return list(value) if isinstance(value, Iterator) else value
