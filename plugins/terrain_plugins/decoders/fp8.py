"""fp8 codes, multiplied by their scales: one for the tensor, or for each expert, row or block."""

import re

from terrain import Checkpoint, TerrainError, decoder
from terrain_plugins.decoders._codes import CURE, Scaled, as_scale, block_of, is_real, transposed
from terrain_plugins.decoders._config import declared_blocks, settings

# A scale's name is the weight's with one of these added, or with one in place of `weight`. Each multiplies.
_ADDED = ("_scale_inv", "_scale", "_weight_scale")
_INSTEAD = ("scale_weight", "scale", "qscale_weight")
_NOT_CODES = re.compile(r"scale(s|_inv|_weight)?$|zero_point$|_qdata$|scaled_fp8$")


@decoder()
def fp8(checkpoint: Checkpoint) -> None:
    """Apply the scale of each fp8 tensor that has one."""
    for key, tensor in list(checkpoint.tensors.items()):
        if tensor.dtype.startswith(("float8_e4", "float8_e5")) and not _NOT_CODES.search(key):
            _join(checkpoint, key)


def _join(checkpoint: Checkpoint, key: str) -> None:
    tensors, stated = checkpoint.tensors, settings(checkpoint)
    names = [*(key + ending for ending in _ADDED), *(key.removesuffix("weight") + word for word in _INSTEAD)]
    name = next((name for name in names if name in tensors), None)
    codes = tensors[key]
    if name is None:
        if stated and len(codes.shape) > 1:
            raise TerrainError(
                f"{key} is fp8 and the config says that it is scaled, but its scale is missing"
            )
        return
    scale = as_scale(tensors[name])
    from_comfy = key.removesuffix("weight") + "comfy_quant" in tensors
    if from_comfy and tensors[name].dtype in ("uint8", "float8_e8m0fnu"):
        raise TerrainError(f"{key} is quantised as MXFP8 in ComfyUI's tiled order, which is not read; {CURE}")
    by_column = stated.get("quant_method") == "fbgemm_fp8" and key.endswith("experts.down_proj")
    if by_column and len(scale.shape) == 3:
        scale = transposed(scale)  # the experts are [expert, in, out], and this scale is [expert, out, 1]
    block = block_of(codes.shape, scale.shape, declared_blocks(checkpoint))
    if block is None or not is_real(scale):
        raise TerrainError(f"cannot tell how {name} {list(scale.shape)} scales {key} {list(codes.shape)}")
    weight = Scaled(codes.shape, codes.dtype, codes, scale, block, codes.roundoff)
    checkpoint.join(key, weight, {name: "scale"})
