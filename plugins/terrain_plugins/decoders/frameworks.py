"""Flax, Keras, MLX and TransformerLens order a weight's axes in their own ways. These give torch's order."""

import math
import re

from terrain import Checkpoint, Tensor, decoder, rearranged

_FLAX_VECTORS = re.compile(r"(?<=\.)(scale|embedding)$")
_STACKED_EXPERTS = re.compile(r"expert|switch_mlp")


@decoder(r"(^|[./])kernel(:0)?$", stage="axes")
def flax(checkpoint: Checkpoint) -> None:
    """A tensor called `kernel` has its outputs last. Its name, and its neighbours', become torch's."""
    tensors = checkpoint.tensors
    names = {key: key.replace("/", ".").removesuffix(":0") for key in tensors}
    keys = {name: key for key, name in names.items()}
    kernels = {
        key: name.removesuffix("kernel") for key, name in names.items() if re.search(r"(^|\.)kernel$", name)
    }
    if any(name.endswith(".weight") and len(tensors[key].shape) > 1 for key, name in names.items()):
        return  # a torch model, in which a kernel is a fixed filter
    for key, name in names.items():
        if (torch_name := _FLAX_VECTORS.sub("weight", name)) != key:
            checkpoint.names.setdefault(key, torch_name)
    for key, module in kernels.items():
        if len(tensors[key].shape) < 2 or key in checkpoint.axes or not tensors[key].size:
            continue
        bias_key = keys.get(f"{module}bias", "")
        bias = tensors.get(bias_key)
        weight = _flax_weight(module, tensors[key], bias.shape if bias else None)
        checkpoint.names[key], checkpoint.axes[key] = f"{module}weight", "out, in" if weight else "unknown"
        if weight:
            tensors[key] = weight
        if weight and bias and len(bias.shape) == 2:
            tensors[bias_key] = rearranged(bias, (0, 1), shape=[bias.size])


def _flax_weight(module: str, kernel: Tensor, bias: tuple[int, ...] | None) -> Tensor | None:
    """None where the axes could be several things, as for layers that `nn.scan` has stacked."""
    shape, last = kernel.shape, len(kernel.shape) - 1
    own_name = module.rstrip(".").rpartition(".")[2].lower()
    if len(shape) == 2:
        return rearranged(kernel, (1, 0))
    if len(shape) == 3 and bias in (None, shape[1:]) and own_name in ("query", "key", "value"):
        return rearranged(kernel, (1, 2, 0), shape=(shape[1] * shape[2], shape[0]))
    if len(shape) == 3 and bias in (None, shape[2:]) and own_name in ("out", "attention_output"):
        return rearranged(kernel, (2, 0, 1), shape=(shape[2], shape[0] * shape[1]))
    if bias == shape[-1:] or (bias is None and ("conv" in module.lower() or _is_window(shape[:-2]))):
        return rearranged(kernel, (last, last - 1, *range(last - 1)))
    if bias == shape[-2:-1]:  # Keras's transposed convolution
        return rearranged(kernel, (last - 1, last, *range(last - 1)))
    return None


def _is_window(sides: tuple[int, ...]) -> bool:
    return len(sides) > 1 and len(set(sides)) == 1


@decoder(r"weight", stage="axes")
def mlx_axes(checkpoint: Checkpoint) -> None:
    """MLX says so in the header, and its kernels are `[out, *kernel, in]`, transposed ones too."""
    if checkpoint.config.get("file_metadata", {}).get("format") != "mlx":
        return
    for key, tensor in checkpoint.tensors.items():
        name, last = checkpoint.names.get(key, key), len(tensor.shape) - 1
        too_wide_for_a_kernel = last == 2 and "conv" not in name and min(tensor.shape[1:]) > 31
        stacked = too_wide_for_a_kernel or (last == 2 and _STACKED_EXPERTS.search(name))
        if last > 1 and name.endswith("weight") and not stacked and key not in checkpoint.axes:
            checkpoint.tensors[key] = rearranged(tensor, (0, last, *range(1, last)))
            checkpoint.axes[key] = "out, in"


@decoder(r"attn\.W_Q$", stage="axes")
def transformer_lens(checkpoint: Checkpoint) -> None:
    """Its attention weights have an axis for the heads, and every matrix is `[in, out]`."""
    tensors = checkpoint.tensors
    if not any(len(tensors[match[0]].shape) == 3 for match in checkpoint.matching(r".*attn\.W_Q")):
        return
    for match in checkpoint.matching(r".*\._?([Wb])_([QKVOU]|in|out|gate)"):
        key, letter, role = match[0], match[1], match[2]
        tensor, shape = tensors[key], tensors[key].shape
        if letter == "b":
            if len(shape) == 2:
                tensors[key] = rearranged(tensor, (0, 1), shape=[tensor.size])
        elif len(shape) == 2:
            tensors[key] = rearranged(tensor, (1, 0))
        elif len(shape) == 3 and role == "O":
            tensors[key] = rearranged(tensor, (2, 0, 1), shape=(shape[2], math.prod(shape[:2])))
        elif len(shape) == 3 and role in ("Q", "K", "V"):
            tensors[key] = rearranged(tensor, (0, 2, 1), shape=(shape[0] * shape[2], shape[1]))
