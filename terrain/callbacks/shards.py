"""The whole weights of a model under FSDP, gathered so that a failure on one rank leaves none waiting.

torch's own full state dict runs hooks and makes copies between its collectives. A rank that fails there skips
the rest of them, and the others hang. Here all that can fail comes before the collectives, or is put off until
after them.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as Wrapper
from torch.distributed.tensor import DTensor

from terrain.callbacks.ranks import failing_together, is_writer

State = dict[str, torch.Tensor]
Part = Callable[[], State]  # some whole weights, which last until the next part is gathered
_WRAPPERS = re.compile(r"(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")
_BUFFERS = 3  # of the size of what is gathered: to receive it, to put it in order, and for the part before


def is_sharded(model: torch.nn.Module) -> bool:
    return bool(Wrapper.fsdp_modules(model)) or any(isinstance(w, DTensor) for w in model.parameters())


def full_state(model: torch.nn.Module) -> State:
    """In the writer's main memory, where a model that needs sharding has room. Every rank has to call this."""
    with failing_together():
        parts = _by_wrapper(model) if Wrapper.fsdp_modules(model) else _by_tensor(model)
    state: State = {}
    failure = None
    for part in parts:
        if is_writer() and not failure:
            try:
                state |= {name: _copy(weight) for name, weight in part().items()}
            except Exception as error:
                failure, state = error, {}
    if failure:
        raise failure
    return state


def _copy(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach().to("cpu", copy=True)


def _require_room(device: torch.device, size: int) -> None:
    """Run out of memory now, and not inside a collective."""
    torch.empty(_BUFFERS * size, dtype=torch.uint8, device=device)


def _by_tensor(model: torch.nn.Module) -> Iterator[Part]:
    """For `fully_shard`. Nothing is communicated until the parts are asked for."""
    state = {name: w for name, w in get_model_state_dict(model).items() if isinstance(w, torch.Tensor)}
    largest = max(state.values(), key=_size)
    _require_room(largest.device, _size(largest))
    whole = ({name: w.full_tensor() if isinstance(w, DTensor) else w} for name, w in state.items())
    return (one.copy for one in whole)


def _size(weight: torch.Tensor) -> int:
    return weight.numel() * weight.element_size()


def _by_wrapper(model: torch.nn.Module) -> Iterator[Part]:
    """For the older wrapper. Nothing is communicated until the parts are asked for."""
    wrappers = {name: module for name, module in model.named_modules() if isinstance(module, Wrapper)}
    for wrapper in wrappers.values():
        size = sum(map(_size, wrapper.params)) * wrapper.world_size
        _require_room(wrapper.compute_device or torch.device("cpu"), size)

    def parts() -> Iterator[Part]:
        if not isinstance(model, Wrapper):
            yield partial(_own_state, model, "")
        for name, wrapper in wrappers.items():
            with Wrapper.summon_full_params(wrapper, recurse=False, writeback=False):
                yield partial(_own_state, wrapper.module, f"{name}." if name else "")

    return parts()


def _own_state(module: torch.nn.Module, prefix: str) -> State:
    """Its state dict, less that of the wrappers inside it, which would communicate."""
    state: State = {}
    module._save_to_state_dict(state, _WRAPPERS.sub("", prefix), keep_vars=False)
    for name, child in module.named_children():
        if not isinstance(child, Wrapper):
            state |= _own_state(child, f"{prefix}{name}.")
    return {name: weight for name, weight in state.items() if isinstance(weight, torch.Tensor)}
