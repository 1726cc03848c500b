"""The parameters of other people's functions."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping


def parameters_of(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    """By name. An annotation may name something that only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
