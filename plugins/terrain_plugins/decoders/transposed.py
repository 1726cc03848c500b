"""Finds the transposed convolutions of a state dict, which are stored as `[in, out, *kernel]` and unmarked."""

import re
from collections import defaultdict
from collections.abc import Mapping

from terrain import Axes, Checkpoint, decoder

Shape = tuple[int, ...]
_NAMED = re.compile(r"conv(\dd)?_?tr|transposed?_?conv|deconv|conv_t\d", re.IGNORECASE)
_ENLARGES = re.compile(r"upsampl|upscal|up_?conv|(^|\.)ups?\d*\.([0-9]+\.)?$")
_NUMBERED = re.compile(r"(.*\.|)([0-9]{1,6})\.")


@decoder(stage="axes")
def transposed(checkpoint: Checkpoint) -> None:
    """By the bias, the name, the norm that follows, or the other convolutions of the same sequence."""
    if all(len(tensor.shape) < 3 for tensor in checkpoint.tensors.values()):
        return
    names = {key: checkpoint.names.get(key, key) for key in checkpoint.tensors}
    shapes = {name: checkpoint.tensors[key].shape for key, name in names.items()}
    kernels = {
        key: name.removesuffix("weight")
        for key, name in names.items()
        if len(shapes[name]) > 2 and all(shapes[name]) and re.search(r"(^|\.)weight$", name)
        if not (len(shapes[name]) == 3 and re.search("expert|switch_mlp", name, re.IGNORECASE))
    }
    sequences = defaultdict(list)
    for key, module in kernels.items():
        if key not in checkpoint.axes and (axes := _evident(module, shapes) or _by_chain(module, shapes)):
            checkpoint.axes[key] = axes
        if place := _NUMBERED.fullmatch(module):
            sequences[place[1], shapes[f"{module}weight"][2:]].append(key)
    for alike in sequences.values():
        # A plain convolution is the rule, except where all the others with its kernel size are transposed.
        if {checkpoint.axes[key] for key in alike if key in checkpoint.axes} == {"in, out"}:
            for key in alike:
                checkpoint.axes.setdefault(key, _by_input(kernels[key], shapes))


def _evident(module: str, shapes: Mapping[str, Shape]) -> Axes | None:
    first, second, *window = shapes[f"{module}weight"]
    bias = shapes.get(f"{module}bias", ())
    outputs = bias[0] if len(bias) == 1 else _channels(module, 1, shapes)
    if _channels_last(first, second, window, outputs):
        return "unknown"
    if outputs == second != first:
        return "in, out"
    if outputs == first != second and not (second == 1 and _NAMED.search(module)):
        return "out, in"
    if len(bias) == 1 and outputs != first and outputs and outputs % second == 0:
        return "unknown"  # transposed in groups, so that no one axis holds the outputs
    if outputs not in (None, second):
        return None
    # A window of even size changes the resolution, and only a transposed convolution raises it.
    strided = second > 1 and all(side % 2 == 0 for side in window)
    if _NAMED.search(module) or (strided and _ENLARGES.search(module) and "down" not in module):
        return "in, out"
    return "unknown" if strided and module.endswith("resize.") else None


def _by_chain(module: str, shapes: Mapping[str, Shape]) -> Axes | None:
    """In a sequence, a convolution takes as many channels as the one before gives, and so does the next."""
    first, second, *window = shapes[f"{module}weight"]
    signs = []  # true where a neighbour speaks for a transposed one
    for direction, side in ((-1, first), (1, second)):
        if len(shared := {first, second} & set(_next_kernel(module, direction, shapes)[:2])) == 1:
            signs.append(side in shared)
    if first == second or len(set(signs)) != 1:
        return None
    if not signs[0]:
        return "out, in"
    # Groups, or a pixel shuffle, give a plain one a single such sign.
    return "in, out" if len(signs) == 2 or all(side % 2 == 0 for side in window) else None


def _next_kernel(module: str, direction: int, shapes: Mapping[str, Shape]) -> Shape:
    """The shape of the nearest weight that is no vector, before or after a module of a numbered sequence."""
    if not (place := _NUMBERED.fullmatch(module)):
        return ()
    near = (shapes.get(f"{place[1]}{int(place[2]) + direction * step}.weight", ()) for step in (1, 2, 3, 4))
    return next((shape for shape in near if len(shape) > 1), ())


def _channels_last(first: int, second: int, window: list[int], outputs: int | None) -> bool:
    """A small square window where torch has channels, as another framework would store it."""
    if len(window) != 2:
        return False
    height, width = window
    window_inside = second == height in (3, 5, 7) and width >= 32
    window_first = first == second in (3, 5, 7) and height != width and width >= 16 and outputs != first
    return window_inside or window_first


def _by_input(module: str, shapes: Mapping[str, Shape]) -> Axes:
    first, second = shapes[f"{module}weight"][:2]
    inputs = next(filter(None, (_channels(module, -back, shapes) for back in (1, 2, 3))), None)
    if first == second or inputs not in (first, second):
        return "unknown"
    return "in, out" if inputs == first else "out, in"


def _channels(module: str, step: int, shapes: Mapping[str, Shape]) -> int | None:
    """The size of the norm that stands `step` places on in a numbered sequence, if there is one."""
    if place := _NUMBERED.fullmatch(module):
        for vector in ("running_mean", "weight", "bias"):
            shape = shapes.get(f"{place[1]}{int(place[2]) + step}.{vector}")
            if shape and len(shape) > 1 and step > 0:
                return None
            if shape and len(shape) == 1 and (shape[0] > 1 or vector != "weight"):  # a PReLU has one slope
                return shape[0]
    return None
