"""Run a library's model, and record its projections and its attention as torch computes them.

The record is made of torch's own operations. It is therefore the same for `Linear` and `Conv1D`, for fused and
separate weights, and for any scale, mask or position bias. No adapter has a say in it.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _python_dispatch

from terrain.errors import first_line
from terrain.kit.inputs import inputs
from terrain.model.building import build

Values = NDArray[Any]
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_Mode: Any = _python_dispatch.TorchDispatchMode  # which has no annotations


@dataclass(eq=False)
class Projection:
    """`given @ weight.T`, for `[tokens, in]` and `[out, in]`. `step` counts the attentions before it."""

    name: str
    weight: Values
    given: Values
    step: int

    @cached_property
    def _sorted(self) -> Values:
        return np.sort(self.weight, axis=None)

    def holds(self, view: Values) -> bool:
        """Weights are random, so a few values identify one, however it was renamed or cut on saving."""
        sample = view.flat[np.linspace(0, view.size - 1, 6).astype(int)]
        places = np.searchsorted(self._sorted, sample).clip(max=self.weight.size - 1)
        return bool(np.array_equal(self._sorted[places], sample))


@dataclass
class Attended:
    """What went into one softmax attention and what came out, each `[batch·heads, tokens, head size]`."""

    q: Values
    k: Values
    v: Values
    out: Values
    heads: int


@dataclass
class Trace:
    projections: list[Projection] = field(default_factory=list)
    attentions: list[Attended] = field(default_factory=list)
    error: str | None = None  # why a part of the model did not run

    def uses(self, view: Values) -> list[Projection]:
        return [projection for projection in self.projections if projection.holds(view)]


class _EqualPositions(_Mode):  # type: ignore[misc]
    """Every angle is zero, so rotary embeddings turn nothing; and every sigmoid gate is open."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in ("cos", "sin", "polar"):
            args = (*args[:-1], torch.zeros_like(args[-1]))
        result = func(*args, **(kwargs or {}))
        return torch.ones_like(result) if name == "sigmoid" else result


class _Recorder(_Mode):  # type: ignore[misc]
    """An attention is a product of two activations, a softmax, and another such product."""

    def __init__(self, model: Any, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        self.names = {_storage(p): name for name, p in model.named_parameters()}
        self.scored: tuple[Any, Any] | None = None
        self.softmax: tuple[int, ...] | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name in _PRODUCTS:
            self._product(args[-2], args[-1], result)
        elif name in ("_softmax", "_safe_softmax") and self.scored:
            self.softmax = tuple(result.shape)
        return result

    def _product(self, left: Any, right: Any, result: Any) -> None:
        if name := self.names.get(_storage(right)):
            if right.ndim == 2 or len(right) == 1 or right.stride(0) == 0:
                weight, given = (right if right.ndim == 2 else right[0]).T, left.flatten(0, -2)
                step = len(self.trace.attentions)
                self.trace.projections.append(Projection(name, weight.detach().numpy(), _copy(given), step))
            self.scored = self.softmax = None
        elif self.scored and self.softmax and left.shape[-1] == self.scored[1].shape[1]:
            heads = self.softmax[1] if len(self.softmax) == 4 else len(left)
            self.trace.attentions.append(Attended(*self.scored, _copy(right), _copy(result), heads))
            self.scored = self.softmax = None
        elif left.ndim == 3:
            self.scored, self.softmax = (_copy(left), _copy(right.mT)), None


def _storage(tensor: Any) -> int:
    return tensor.untyped_storage().data_ptr()


def _copy(tensor: Any) -> Values:
    return tensor.detach().float().numpy().copy()


def build_plain(config: Mapping[str, Any]) -> Any:
    """The model with Gaussian matrices, no biases, and no norms inside its attention."""
    with _EqualPositions():  # some models work out their rotations when they are built
        model = build(config)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(False)
        if parameter.ndim > 1:
            parameter.normal_(0, max(parameter[0].numel(), len(parameter)) ** -0.5, generator=generator)
        elif name.endswith("bias"):
            parameter.zero_()
    for module in model.modules():
        children = list(module.children())
        projects = any(p.ndim == 2 for child in children for p in child.parameters(recurse=False))
        if projects and re.search("attention|attn", type(module).__name__, re.IGNORECASE):
            for child in children:
                if "norm" in type(child).__name__.lower():
                    child.register_forward_hook(_bypass)
    return model


def _bypass(module: Any, given: tuple[Any, ...], result: Any) -> Any:
    return given[0] if given and getattr(result, "shape", None) == given[0].shape else result


def run(model: Any) -> Trace:
    """Run the whole model, and then by itself each tower that this left out."""
    trace = Trace()
    towers = [module for module in model.modules() if module is model or hasattr(module, "main_input_name")]
    for tower in towers:
        used = {projection.name for projection in trace.projections}
        own = {id(parameter) for parameter in tower.parameters()}
        if any(id(parameter) in own for name, parameter in model.named_parameters() if name in used):
            continue
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
                torch.default_generator.manual_seed(0)
                arguments = inputs(tower)
                with _EqualPositions(), _Recorder(model, trace):
                    tower(**arguments)
        except Exception as error:  # the inputs are a guess; what ran before the error still counts
            trace.error = f"{type(tower).__name__} does not run on made-up inputs ({first_line(error)})"
    return trace
