"""torchao's tensors in safetensors: `_weight_qdata` with its scale, and its class in the file's header."""

import json
import math
import re

from terrain import Checkpoint, Config, TerrainError, decoder
from terrain_plugins.decoders._codes import CURE, Scaled, block_of, integer_error, is_real, misfit, present
from terrain_plugins.decoders._config import section

_INTEGERS = ("Int8Tensor", "IntxUnpackedToInt8Tensor")


@decoder(r"_qdata$")
def torchao(checkpoint: Checkpoint) -> None:
    """Join fp8 or int8 codes with their scales and zero points."""
    tensors = checkpoint.tensors
    for match in checkpoint.matching(r"((.*\.)_(\w+))_qdata"):
        key, stem, name = match[0], match[1], match[2] + match[3]
        codes, scale, zero = tensors[key], tensors.get(f"{stem}_scale"), tensors.get(f"{stem}_zero_point")
        if not scale:
            raise misfit(checkpoint, key, "torchao")
        header = _header(checkpoint, name)
        # A shard's header need not list every tensor, and plain fp8 shows what it is.
        plain_fp8 = codes.dtype.startswith("float8") and scale.dtype == "float32"
        kind = header.get("_type", "Float8Tensor" if plain_fp8 else "tensor of unknown class")
        if kind not in ("Float8Tensor", *_INTEGERS):
            raise TerrainError(f"{key} is quantised as torchao's {kind!s:.40}, which is not read; {CURE}")
        block = block_of(codes.shape, scale.shape, [section(header, "_data").get("block_size")])
        odd_zero = zero and zero.size != 1 and zero.shape != scale.shape
        if not block or not is_real(scale) or odd_zero or f"{stem}_act_pre_scale" in tensors:
            raise misfit(checkpoint, key, "torchao")
        dtype, error = codes.dtype, codes.roundoff
        if kind in _INTEGERS:
            target = re.fullmatch(r"int([1-8])", str(section(header, "_data", "target_dtype").get("_data")))
            bits = int(target[1]) if target else 8
            dtype, error = f"torchao-int{bits}", integer_error(bits, math.prod(block))
        parts = present(checkpoint, {f"{stem}_scale": "scale", f"{stem}_zero_point": "zero points"})
        checkpoint.join(key, Scaled(codes.shape, dtype, codes, scale, block, error, zero), parts, name=name)


def _header(checkpoint: Checkpoint, name: str) -> Config:
    try:
        return section(json.loads(section(checkpoint.config, "file_metadata")[name]))
    except KeyError, TypeError, ValueError, RecursionError:
        return {}
