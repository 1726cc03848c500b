"""The integer layouts of compressed-tensors. Its float layouts are those of `fp8` and `fp4`."""

import math

from terrain import Checkpoint, Tensor, decoder
from terrain_plugins.decoders._codes import (
    Packed,
    Scaled,
    block_of,
    integer_error,
    misfit,
    present,
    transposed,
)
from terrain_plugins.decoders._config import declared_blocks, schemes, settings

_PARTS = {"scale": "scale", "zero_point": "zero points", "g_idx": "groups", "shape": "shape"}


@decoder(r"weight_scale$")
def compressed_tensors(checkpoint: Checkpoint) -> None:
    """Join codes that are packed in 32-bit words, or stored one to a byte, with their scales."""
    tensors = checkpoint.tensors
    declared = settings(checkpoint).get("quant_method") == "compressed-tensors"
    for match in checkpoint.matching(r"(.*weight)(_packed)?"):
        key, name, is_packed = match[0], match[1], bool(match[2])
        if not is_packed and not declared:  # other tools put two codes in an int8 under the same names
            continue
        if tensors[key].dtype != ("int32" if is_packed else "int8") or f"{name}_scale" not in tensors:
            continue
        weight = _describe(checkpoint, tensors[key], name)
        if weight is None:
            raise misfit(checkpoint, key, "compressed-tensors")
        parts = {f"{name}_{part}": what for part, what in _PARTS.items()}
        checkpoint.join(key, weight, present(checkpoint, parts), name=name)


def _describe(checkpoint: Checkpoint, codes: Tensor, name: str) -> Scaled | None:
    scale, zero, groups, shape = (checkpoint.tensors.get(f"{name}_{part}") for part in _PARTS)
    if len(codes.shape) < 2 or not codes.size or not scale or not scale.roundoff:
        return None
    stated = [scheme.get("num_bits") for scheme in schemes(checkpoint) if scheme.get("type", "int") == "int"]
    widths = [bits for bits in range(1, 9) if bits in stated]
    bits = max(widths, default=8)
    if codes.dtype == "int32":
        if not (unpacked := _unpacked(codes, shape, widths)):
            return None
        codes, bits = unpacked, unpacked.bits
    if zero and zero.dtype == "int32" and len(scale.shape) > 1:  # packed down the rows
        *leading, rows, columns = scale.shape
        if zero.shape != (*leading, -(-rows * bits // 32), columns):
            return None
        across = Packed((*leading, columns, rows), "codes", transposed(zero), bits, offset=2 ** (bits - 1))
        zero = transposed(across)
    block = block_of(codes.shape, scale.shape, declared_blocks(checkpoint))
    if not block or (zero and zero.size != 1 and zero.shape != scale.shape):
        return None
    if groups and groups.shape != codes.shape[-1:]:
        return None
    error = integer_error(bits, math.prod(block))
    return Scaled(codes.shape, f"ct-int{bits}", codes, scale, block, error, zero, groups=groups)


def _unpacked(words: Tensor, shape: Tensor | None, widths: list[int]) -> Packed | None:
    """The last word of a row may be part empty, so the number of columns is stored."""
    if not shape or shape.shape != (len(words.shape),) or not shape.dtype.startswith("int"):
        return None
    if shape.at_hand or len(widths) != 1:
        columns = int(shape.read_stored()[-1])
    else:  # asking the Hub for each would be slow
        columns = words.shape[-1] * 32 // widths[0]
    fitting = [bits for bits in widths or range(1, 9) if -(-columns * bits // 32) == words.shape[-1]]
    if len(fitting) != 1:
        return None
    return Packed((*words.shape[:-1], columns), "codes", words, fitting[0], offset=2 ** (fitting[0] - 1))
