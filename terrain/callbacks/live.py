"""The weights of a model in training, out from under its wrappers and across its ranks."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

import torch

from terrain.callbacks.ranks import is_distributed, is_writer
from terrain.errors import TerrainError

if TYPE_CHECKING:
    from peft import PeftModel

State = Mapping[str, torch.Tensor]


class Snapshot(torch.nn.Module):
    """A state dict with its config, in the form that `terrain.profile` takes."""

    def __init__(self, state: State, config: object) -> None:
        super().__init__()
        self.state, self.config = state, config

    def state_dict(self, *args: object, **kwargs: object) -> State:  # type: ignore[override]
        return self.state


def device_of(model: torch.nn.Module) -> str:
    """The first GPU that holds a part of the model, and otherwise the CPU."""
    return next((str(weight.device) for weight in model.parameters() if weight.is_cuda), "cpu")


def gather(model: torch.nn.Module) -> torch.nn.Module | None:
    """What to measure, on the writer. Every rank has to call this, since each may hold a shard."""
    if not isinstance(model, torch.nn.Module):
        raise TerrainError(f"this {type(model).__name__} is not a torch module")
    while isinstance(inner := _wrapped(model), torch.nn.Module):
        model = inner
    if any(hasattr(weight, "ds_id") for weight in model.parameters()):
        raise TerrainError("DeepSpeed ZeRO-3 keeps no whole weights; use `terrain track` on its checkpoints")
    state = None
    if is_distributed():
        from terrain.callbacks import shards

        state = shards.full_state(model) if shards.is_sharded(model) else None
    if not is_writer():
        return None
    for device in {weight.device for weight in model.parameters() if weight.is_cuda}:
        torch.cuda.synchronize(device)  # terrain's own streams would not wait for the optimiser's step
    for name, module in model.named_modules():
        if isinstance(getattr(module, "peft_config", None), Mapping):
            return _adapter(model, name, cast("PeftModel", module), state or model.state_dict())
    if state is None:
        return model
    return Snapshot(
        state, next((module.config for module in model.modules() if hasattr(module, "config")), {})
    )


def _wrapped(model: torch.nn.Module) -> object:
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return model.module
    return getattr(model, "_orig_mod", None)  # of torch.compile


def _adapter(model: torch.nn.Module, name: str, peft_model: PeftModel, state: State) -> Snapshot:
    """What PEFT would save, and whatever is trained beside it. The frozen base is left out."""
    from peft import get_peft_model_state_dict

    prefix = f"{name}." if name else ""
    inside = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    active = peft_model.active_adapters
    adapter = (active() if callable(active) else active)[0]
    saved = get_peft_model_state_dict(peft_model, inside, adapter, save_embedding_layers=False)
    trained = {key for key, weight in model.named_parameters() if weight.requires_grad}
    beside = {key: value for key, value in state.items() if key in trained and not key.startswith(prefix)}
    return Snapshot(saved | beside, {"lora": peft_model.peft_config[adapter].to_dict()})
