"""What the headers alone show to be broken: tensors that are empty, flattened, misshapen or missing."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from terrain.aliases import Config
from terrain.checkpoint.tensors import Floats, Tensor
from terrain.model.promises import broken_promises
from terrain.model.shapes import NORM, NUMBER, Fault, Faults, Shape, Shapes

_PLACEHOLDER = re.compile(r"dummy|placeholder|extra_state|_device", re.IGNORECASE)
_LEARNED = re.compile(r"(weight|bias|kernel|gamma|beta)$|emb|token|proj", re.IGNORECASE)
_SHORTCUT = re.compile(r"identity|shortcut|downsample")  # which only some blocks need
_WIDTHS = ("hidden_size", "d_model", "n_embd", "dim")
_FEWEST_ROWS = 16  # that a vector has to make up before it is taken for a flattened matrix
# The end of a tensor's name, and that of another which always stands beside it.
_COMPANIONS = {
    "running_mean": "running_var",
    "running_var": "running_mean",
    "conv2.weight": "conv1.weight",
    "bn2.weight": "bn1.weight",
}


@dataclass(frozen=True, eq=False)
class StandIn(Tensor):
    """Takes a faulty tensor's place while adapters are matched, so that the rest keep their roles."""

    def read(self, rows: slice = slice(None)) -> Floats:
        return np.full(self.span(rows)[1], np.nan, np.float32)


def find_faults(shapes: Shapes, config: Config, update: bool) -> dict[str, Fault]:
    """By tensor name. An `update`, such as a LoRA, may leave out any tensor."""
    usual = _usual_shapes(shapes)
    faults = dict(_empty(shapes, usual)) | dict(_flattened(shapes, usual, config))
    if update:
        return faults
    faults |= dict(_lone_biases(_mended(shapes, faults), usual))
    faults |= dict(_gaps_in_layers(_mended(shapes, faults)))
    # In a file that is broken already, these would only name the same damage again.
    if not any(fault.certain for fault in faults.values()):
        faults |= dict(_odd_shapes(shapes)) | dict(_lone_companions(shapes))
    if all(map(NUMBER.search, faults)):
        faults |= dict(broken_promises(_mended(shapes, faults), config))
    return faults


def _mended(shapes: Shapes, faults: Mapping[str, Fault]) -> Shapes:
    return {**shapes, **{name: fault.shape for name, fault in faults.items() if fault.shape}}


def _pattern(name: str) -> str:
    return NUMBER.sub("*", name)


def _usual_shapes(shapes: Shapes) -> dict[str, Shape]:
    """The shape that a name has in every layer where it is whole, if there is only one."""
    found = defaultdict(set)
    for name, shape in shapes.items():
        pattern = _pattern(name)
        # The members of a plain sequence of modules are not layers of one design.
        if math.prod(shape) and not pattern.rpartition(".")[0].endswith("*"):
            found[pattern].add(shape)
    fullest = {pattern: max(seen, key=len) for pattern, seen in found.items()}
    return {p: shape for p, shape in fullest.items() if found[p] <= {shape, (math.prod(shape),)}}


def _empty(shapes: Shapes, usual: Shapes) -> Faults:
    """A sharded save leaves the shape `[0]`. A module built with a side of zero keeps its other sides."""
    text = "it is empty, as when a model is saved under ZeRO-3 or FSDP without gathering its weights."
    empty = [name for name, shape in shapes.items() if not math.prod(shape) and not _PLACEHOLDER.search(name)]
    built_so = {name for name in empty if any(shapes[name]) and _pattern(name) not in usual}
    built_so |= {name.removesuffix("weight") + "bias" for name in built_so}
    lost = [name for name in empty if name not in built_so]
    if any(_LEARNED.search(name) or _pattern(name) in usual for name in lost):  # or else they are buffers
        yield from ((name, Fault("empty", text, usual.get(_pattern(name)))) for name in lost)


def _flattened(shapes: Shapes, usual: Shapes, config: Config) -> Faults:
    sides = Counter(shape[1] for shape in shapes.values() if len(shape) == 2 and shape[1] > 1)
    stated = [config[key] for key in _WIDTHS if type(config.get(key)) is int and config[key] > 1]
    width = stated[0] if stated else max(sides, key=lambda side: sides[side], default=0)
    for name, shape in shapes.items():
        if len(shape) != 1 or not (size := shape[0]):
            continue
        text = f"it has one axis of {size:,} values where a matrix belongs, as when FSDP leaves it flattened."
        in_other_layers = usual.get(_pattern(name), ())
        if sum(side > 1 for side in in_other_layers) > 1:
            yield name, Fault("flattened", text, in_other_layers)
        elif name.endswith(("_flat_param", "flat_param_0")):
            yield name, Fault("flattened", text)
        elif name.endswith("weight") and not NORM.search(name):
            bias = math.prod(shapes.get(name.removesuffix("weight") + "bias", (0,)))
            by_bias = 1 < bias < size and size % bias == 0
            by_width = width and bias != size and size % width == 0 and size >= _FEWEST_ROWS * width
            if by_width and not NUMBER.search(name):
                yield name, Fault("flattened", text, (size // width, width))
            elif by_width or by_bias:
                yield name, Fault("flattened", text)


def _lone_biases(shapes: Shapes, usual: Shapes) -> Faults:
    """Outside the layers, only of a norm: a head's bias stands alone where its weight is tied."""
    modules = Counter(name[: dot.start()] for name in shapes for dot in re.finditer(r"\.", name))
    for name, shape in shapes.items():
        module, _, last = name.rpartition(".")
        inside = NUMBER.search(name) and _pattern(f"{module}.weight") in usual
        if last == "bias" and len(shape) == 1 and modules[module] == 1 and (inside or NORM.search(module)):
            weight = f"{module}.weight"
            yield (
                weight,
                Fault("missing", "it is missing, though its bias is there.", usual.get(_pattern(weight))),
            )


def _lone_companions(shapes: Shapes) -> Faults:
    """The blocks of a convolutional network differ too much for `_gaps_in_layers`."""
    for ending, other in _COMPANIONS.items():
        wanted = [name.removesuffix(ending) + other for name in shapes if name.endswith(f".{ending}")]
        absent = [name for name in wanted if name not in shapes]
        if len(wanted) - len(absent) < max(2, len(absent)):
            continue  # the two are no pair in this model
        for name in absent:
            module = name.removesuffix("weight")  # which may hold its weight in another form
            if not any(key.startswith(module) for key in shapes):
                yield name, Fault("missing", f"it is missing, though the {ending} beside it is there.")


def _stacks(shapes: Shapes) -> dict[str, dict[int, dict[str, Shape]]]:
    """By what precedes a number in the names, then by that number, then by what follows it."""
    stacks: dict[str, dict[int, dict[str, Shape]]] = defaultdict(lambda: defaultdict(dict))
    for name, shape in shapes.items():
        for found in NUMBER.finditer(name):
            stacks[name[: found.start()]][int(found[0])][name[found.end() :]] = shape
    return stacks


def _odd_shapes(shapes: Shapes) -> Faults:
    """One tensor unlike its like in all other layers. A layer that is wider by design differs in several."""
    for stack, layers in _stacks(shapes).items():
        designs = Counter(frozenset(layer.items()) for layer in layers.values())
        [(design, count)] = designs.most_common(1)
        whole = dict(design)
        if count < 3 or count != len(layers) - 1 or len(_modules(whole)) < 2:
            continue
        [(number, layer)] = [(number, layer) for number, layer in layers.items() if layer != whole]
        odd = [rest for rest in whole if layer.get(rest) != whole[rest]]
        if len(odd) == 1 and layer.keys() == whole.keys():
            shape, usual = layer[odd[0]], whole[odd[0]]
            # The first layer may take another width, and the last give one.
            if shape == usual[::-1] or min(layers) < number < max(layers):
                text = f"it is {list(shape)}, and {list(usual)} in the {count} other layers."
                yield f"{stack}{number}{odd[0]}", Fault("reshaped", text)


def _gaps_in_layers(shapes: Shapes) -> Faults:
    """Layers that are a usual layer of their stack, less some tensors and with nothing in their place."""
    normed_input = any("emb" in name and NORM.search(name) for name in shapes)
    for stack, layers in _stacks(shapes).items():
        designs = Counter(frozenset(layer.items()) for layer in layers.values())
        design = max(designs, key=lambda tensors: (designs[tensors], len(tensors)))
        whole = dict(design)
        if len(_modules(whole)) < 2 or 2 * designs[design] < len(layers):
            continue
        lacking = {number: layer for number, layer in layers.items() if layer.items() < whole.items()}
        if any(re.search("attn|attention", rest, re.IGNORECASE) for rest in whole) and len(designs) == 1:
            numbers = range(max(layers)) if max(layers) < 2 * len(layers) else ()
            lacking = {number: {} for number in numbers if number not in layers}
        if len(lacking) > max(1, len(layers) // 4):
            continue
        for number, layer in lacking.items():
            absent = {rest: shape for rest, shape in whole.items() if rest not in layer}
            if all(map(_SHORTCUT.search, absent)):
                continue
            # The ends of a stack often differ by design, and a first layer needs no norm after the table's.
            at_an_end = layer and number in (min(layers), max(layers))
            needs_no_norm = number == min(layers) and normed_input and all(map(NORM.search, absent))
            one_module = len(_modules(absent)) == 1 and any(r.endswith(("weight", "bias")) for r in absent)
            if at_an_end and (needs_no_norm or not one_module):
                continue
            for rest, shape in absent.items():
                text = f"it is missing, though {designs[design]} other layers have it."
                yield f"{stack}{number}{rest}", Fault("missing", text, shape, certain=designs[design] > 1)


def _modules(names: Shapes) -> set[str]:
    return {name.rpartition(".")[0] for name in names}
