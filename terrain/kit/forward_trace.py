"""Run a library's model, and record its projections and its attention as torch computes them.

The record is made of torch's own operations. It is therefore the same for `Linear` and `Conv1D`, for fused and
separate weights, and for any scale, mask or position bias. No adapter has a say in it.
"""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn import Module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from terrain.aliases import Config
from terrain.checkpoint.tensors import Floats
from terrain.errors import TerrainError, first_line
from terrain.kit.inputs import inputs
from terrain.kit.part_inputs import part_inputs
from terrain.kit.shrinking import MOST_PARAMETERS
from terrain.model.building import LibraryModel, build

Forward = Callable[[], object]
Keywords = Mapping[str, object]
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


@dataclass(eq=False)
class Projection:
    """`given @ weight.T`, for `[tokens, in]` and `[out, in]`. `step` counts the attentions before it."""

    name: str
    weight: Floats
    given: Floats
    step: int

    @cached_property
    def _sorted(self) -> Floats:
        return np.sort(self.weight, axis=None)

    def holds(self, sample: Floats) -> bool:
        places = self._sorted[:-1].searchsorted(sample)
        return bool((self._sorted[places] == sample).all())


@dataclass
class Attended:
    """What went into one softmax attention and what came out, each `[batch·heads, tokens, head size]`."""

    q: Floats
    k: Floats
    v: Floats
    out: Floats
    heads: int
    module: str = ""  # the part of the model that was run; empty for the whole


@dataclass
class Normed:
    """One call of a norm, with `[tokens, width]` in and out. `after` counts the projections before it."""

    name: str
    given: Floats
    result: Floats
    after: int


@dataclass
class Trace:
    projections: list[Projection] = field(default_factory=list)
    attentions: list[Attended] = field(default_factory=list)
    norms: list[Normed] = field(default_factory=list)
    error: str | None = None  # why a part of the model did not run

    def uses(self, view: Floats) -> list[Projection]:
        """Weights are random, so a few values identify one, however it was renamed or cut on saving."""
        sample = view.flat[np.linspace(0, view.size - 1, 6).astype(int)]
        return [p for p in self.projections if p.weight.size >= view.size and p.holds(sample)]


class _Mode(TorchDispatchMode):
    """Sees each of torch's operations while it is entered."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]


class _EqualPositions(_Mode):
    """Every angle is zero, so rotary embeddings turn nothing; and every sigmoid gate is open."""

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: tuple[Tensor, ...] = (), kwargs: Keywords | None = None
    ) -> object:
        name = func.overloadpacket.__name__
        if name in ("cos", "sin", "polar"):
            args = (*args[:-1], torch.zeros_like(args[-1]))
        result = func(*args, **(kwargs or {}))
        return torch.ones_like(result) if name == "sigmoid" else result


class _Recorder(_Mode):
    """An attention is a product of two activations, a softmax, and another such product."""

    def __init__(self, model: Module, trace: Trace, module: str) -> None:
        super().__init__()
        self.trace, self.module = trace, module
        self.names = {_storage(p): name for name, p in model.named_parameters()}
        self.scored: list[tuple[Tensor, Tensor]] = []
        self.softmax: tuple[int, ...] | None = None

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: tuple[Tensor, ...] = (), kwargs: Keywords | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name in _PRODUCTS:
            self._product(args[-2], args[-1], result)
        elif name == "convolution" and args[1].shape[1:].numel() == args[0].shape[1] and not args[6]:
            self._project(args[0].movedim(1, -1), args[1].flatten(1))  # a 1×1 kernel is a matrix
        elif name in ("_softmax", "_safe_softmax") and self.scored:
            self.softmax = tuple(result.shape)
        return result

    def _project(self, given: Tensor, weight: Tensor) -> None:
        if name := self.names.get(_storage(weight)):
            step, tokens = len(self.trace.attentions), _copy(given.flatten(0, -2))
            self.trace.projections.append(Projection(name, weight.detach().numpy(), tokens, step))

    def _product(self, left: Tensor, right: Tensor, result: Tensor) -> None:
        if _storage(right) in self.names:
            if right.ndim == 2 or len(right) == 1 or right.stride(0) == 0:
                self._project(left, (right if right.ndim == 2 else right[0]).T)
            self.softmax = None
        elif self.softmax and (scored := self._scores_of(left)):
            heads = self.softmax[1] if len(self.softmax) == 4 else len(left)
            q, k, v, out = map(_copy, (*scored, right, result))
            self.trace.attentions.append(Attended(q, k, v, out, heads, self.module))
            self.scored, self.softmax = [], None
        elif left.ndim == 3:
            self.scored.append((left.clone(), right.mT.clone()))
            self.softmax = None

    def _scores_of(self, shares: Tensor) -> tuple[Tensor, Tensor] | None:
        """The first product of that shape. Those that follow it add relative positions."""
        return next(((q, k) for q, k in self.scored if (*q.shape[:2], k.shape[1]) == shares.shape), None)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _copy(tensor: Tensor) -> Floats:
    return tensor.detach().float().numpy().copy()


def build_plain(config: Config) -> LibraryModel:
    """The model with Gaussian matrices, uneven gains, no biases, and no norms inside its attention."""
    with _EqualPositions():  # some models work out their rotations when they are built
        model = build(config)
    _make_plain(model)
    return model


def copy_plain(module: Module) -> Module:
    """The same for a copy of the caller's module, which is left as it is."""
    size = sum(parameter.numel() for parameter in module.parameters())
    if size > MOST_PARAMETERS:
        raise TerrainError(f"the module has {size / 1e6:.0f}M parameters; give one with fewer layers")
    try:
        model = copy.deepcopy(module).cpu().float().eval()
    except Exception as error:  # it may hold anything
        raise TerrainError(f"the module cannot be copied to the CPU ({first_line(error)})") from error
    _make_plain(model)
    return model


def _make_plain(model: Module) -> None:
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(False)
        if re.search(r"bias(_[uv])?$", name):
            parameter.zero_()
        elif parameter.ndim > 1 and parameter.numel() and parameter.is_floating_point():
            parameter.normal_(0, max(parameter[0].numel(), len(parameter)) ** -0.5, generator=generator)
        elif parameter.ndim == 1 and _is_norm(model.get_submodule(name.rpartition(".")[0])):
            parameter.add_(torch.rand(parameter.shape, generator=generator) - 0.5)
    for module in filter(_is_attention, model.modules()):
        for child in module.children():
            if _is_norm(child):
                child.register_forward_hook(_bypass)


def _is_norm(module: Module) -> bool:
    return "norm" in type(module).__name__.lower()


def _is_attention(module: Module) -> bool:
    """By its class's name, and with projections of its own."""
    if not re.search("attention|attn|MLA", type(module).__name__, re.IGNORECASE):
        return False
    is_container = re.search("(Layer|Block[23]D|Model)$", type(module).__name__)
    if is_container and any(map(_is_attention, module.children())):
        return False
    return any(p.ndim > 1 for child in module.children() for p in child.parameters(recurse=False))


def _bypass(module: Module, given: tuple[Tensor, ...], result: Tensor) -> Tensor:
    """Only the gain is left, made positive so that it turns no feature round."""
    if not given or getattr(result, "shape", None) != given[0].shape:
        return result
    gain = getattr(module, "weight", None)
    if isinstance(gain, Tensor) and gain.shape == result.shape[-1:]:
        return given[0] * gain.abs()
    return given[0]


def run(model: Module) -> Trace:
    """Run the whole model, and then by itself each tower, layer and attention that this left out."""
    trace = Trace()
    reached: set[str] = set()
    for name, module in model.named_modules():
        if _is_norm(module):
            module.register_forward_hook(partial(_record_norm, trace, name), prepend=True)
    attentions = [f"{name}." for name, module in model.named_modules() if _is_attention(module)]
    for name, module in model.named_modules():
        start = f"{name}." if name else ""
        inside = [path for path in attentions if path.startswith(start)]
        missed = [path for path in inside if not any(key.startswith(path) for key in reached)]
        if module is model or hasattr(module, "main_input_name"):
            if not any(key.startswith(start) for key in reached):
                reached |= _try(model, trace, name, partial(_run_tower, module))
        elif missed and (start in missed or name.rpartition(".")[2].isdigit()):
            options = part_inputs(module, name, alone=start in missed)
            if best := _best_of((partial(module, **arguments) for arguments in options), model, trace, name):
                reached |= _try(model, trace, name, best)
    return trace


def _best_of(runs: Iterable[Forward], model: Module, trace: Trace, name: str) -> Forward | None:
    """The first that runs to its end, or else the one that computes most attentions before it breaks off."""
    best, most, norms = None, 0, len(trace.norms)
    for forward in runs:
        _try(model, attempt := Trace(), name, forward)
        del trace.norms[norms:]
        if not attempt.error:
            return forward
        if len(attempt.attentions) > most:
            best, most = forward, len(attempt.attentions)
    return best


def _record_norm(trace: Trace, name: str, module: Module, given: tuple[Tensor, ...], result: Tensor) -> None:
    if not given or getattr(result, "shape", None) != given[0].shape:
        return
    # Any other result with four axes is a picture.
    of_heads = result.ndim == 4 and re.search(r"attn|attention", name)
    if result.ndim in (2, 3) or of_heads:
        before, after = (_copy(tensor.flatten(0, -2)) for tensor in (given[0], result))
        trace.norms.append(Normed(name, before, after, len(trace.projections)))


def _run_tower(tower: Module) -> None:
    example = getattr(tower, "example_input_array", None)
    if example is None:
        tower(**inputs(tower))
    elif isinstance(example, Mapping):
        tower(**example)
    elif isinstance(example, tuple):
        tower(*example)
    else:
        tower(example)


def _try(model: Module, trace: Trace, name: str, forward: Forward) -> set[str]:
    """Add a run to the trace, and give the names of the weights that it is evidence for."""
    first = len(trace.projections)
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
            torch.default_generator.manual_seed(0)
            with _EqualPositions(), _Recorder(model, trace, name):
                forward()
    except Exception as error:  # the inputs are a guess; what ran before the error still counts
        if not trace.error:
            trace.error = f"{name or 'the model'} does not run on made-up inputs ({first_line(error)})"
        return {p.name for p in trace.projections[first:] if p.step < len(trace.attentions)}
    return {p.name for p in trace.projections[first:]}
