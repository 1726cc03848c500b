"""Models that are already in memory: a torch module, or a state dict of tensors or arrays."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from terrain.aliases import Json
from terrain.checkpoint.live_adapters import live_adapters
from terrain.checkpoint.nesting import unnest
from terrain.checkpoint.tensors import ROUNDOFF, Checkpoint, Floats, Tensor
from terrain.errors import TerrainError


@dataclass(frozen=True, eq=False)
class MemoryTensor(Tensor):
    """A torch tensor on any device. Reading copies, so the original cannot be changed."""

    values: torch.Tensor = field(repr=False)

    def read(self, rows: slice = slice(None)) -> Floats:
        return self.copy_to("cpu", rows).numpy()

    def copy_to(self, device: str, rows: slice) -> torch.Tensor:
        """What `read` gives, as a torch tensor on a device."""
        part = self.values[rows] if self.shape else self.values
        dtype = torch.float64 if self.dtype == "float64" else torch.float32
        return part.to(device, dtype, copy=True, memory_format=torch.contiguous_format)

    def read_stored(self, rows: slice = slice(None)) -> np.ndarray:
        if self.values.is_floating_point():
            return self.read(rows)
        part = self.values[rows] if self.shape else self.values
        return part.to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()

    @property
    def storage(self) -> Hashable:
        values = self.values  # on the meta device it has no address, but its storage has
        if values.layout != torch.strided:
            return id(self)
        return values.untyped_storage()._cdata, values.storage_offset(), self.shape, values.stride()

    @property
    def at_hand(self) -> bool:
        return not self.values.is_meta


def from_memory(model: object) -> Checkpoint:
    """A `torch.nn.Module` or a state dict."""
    if not isinstance(model, torch.nn.Module | Mapping):
        raise TerrainError(f"this {type(model).__name__} is not a model or a state dict")
    checkpoint = unnest(model, _expand)
    for key, tensor in checkpoint.tensors.items():
        if isinstance(tensor, MemoryTensor) and (
            tensor.values.layout != torch.strided or tensor.values.is_quantized
        ):
            raise TerrainError(f"{key} is sparse or quantised by PyTorch; give dense float weights")
        if isinstance(tensor, MemoryTensor) and hasattr(tensor.values, "__tensor_flatten__"):
            kind = type(tensor.values).__name__
            raise TerrainError(f"{key} is a {kind}, which wraps other tensors; save the model as safetensors")
    if isinstance(model, torch.nn.Module):
        checkpoint.config = _config(model)
        if adapters := live_adapters(model):
            checkpoint.config["lora"] = adapters
        for name, module in model.named_modules():
            # In groups, a transposed convolution has its outputs along neither axis alone.
            transposed = getattr(module, "transposed", None)
            if isinstance(transposed, bool) and getattr(module, "groups", 1) == 1:
                for part, values in module.state_dict(prefix=f"{name}." if name else "").items():
                    if isinstance(values, torch.Tensor) and values.ndim > 2:
                        checkpoint.axes[part] = "in, out" if transposed else "out, in"
    return checkpoint


def _expand(value: object) -> object:
    if isinstance(value, torch.nn.Module):
        return {"": value.state_dict()}
    if hasattr(value, "__dlpack__") and not isinstance(value, torch.Tensor | type):
        value = _from_array(value)
    if isinstance(value, torch.Tensor):
        return MemoryTensor(tuple(value.shape), str(value.dtype).removeprefix("torch."), value.detach())
    return value


def _from_array(array: object) -> torch.Tensor | None:
    """An array of NumPy, JAX or the like, in its own type. None if it holds no numbers."""
    try:
        values = np.asarray(array)
    except (TypeError, ValueError, RuntimeError) as error:
        kind = f"{type(array).__module__}.{type(array).__name__}"
        raise TerrainError(f"NumPy cannot read a {kind} of this state; convert it to float32") from error
    name = values.dtype.name
    if values.dtype.type.__module__ == "ml_dtypes":
        if name not in ROUNDOFF:
            raise TerrainError(f"an array has the type {name}, which is not read; give dense float weights")
        bits = torch.from_numpy(np.array(values).view(f"i{values.itemsize}"))
        return bits.view(getattr(torch, name))
    if values.dtype.kind not in "biufc":
        return None
    too_wide: dict[type, str] = {np.longdouble: "float64", np.clongdouble: "complex128"}
    return torch.from_numpy(np.array(values, too_wide.get(values.dtype.type, name)))  # in native byte order


def _config(model: torch.nn.Module) -> Json:
    """That of the outermost module which has one, as its library would save it."""
    holder = next((module for module in model.modules() if hasattr(module, "config")), None)
    config: object = getattr(holder, "config", None)
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        return {}
    # diffusers adds the class's name only when it saves or loads a model.
    classes = [kind.__name__ for kind in type(holder).__mro__ if kind.__module__.startswith("diffusers.")]
    if classes and classes[0] not in ("ModelMixin", "ConfigMixin"):
        return {"_class_name": classes[0], **config}
    return dict(config)
