"""Four-bit floats, two to a byte: MXFP4 with a power of two for each 32, NVFP4 with an fp8 scale for each 16."""

from terrain import Checkpoint, Tensor, TerrainError, decoder
from terrain_plugins.decoders._codes import (
    CURE,
    FP4_ERROR,
    Packed,
    Scaled,
    as_scale,
    block_of,
    misfit,
    transposed,
)
from terrain_plugins.decoders._config import section

# The scheme and the size of its groups, by the type of the scales.
_SCHEMES = {"uint8": ("mxfp4", 32), "float8_e8m0fnu": ("mxfp4", 32), "float8_e4m3fn": ("nvfp4", 16)}
# NVFP4's scale of the whole tensor, and whether it divides: compressed-tensors' does, and ModelOpt's multiplies.
_OUTER = {"_global_scale": True, "_scale_2": False}


@decoder(r"scales?$|_scale_inv$")
def fp4(checkpoint: Checkpoint) -> None:
    """Join the codes of gpt-oss, compressed-tensors, ModelOpt, Quark and DeepSeek with their scales."""
    tensors = checkpoint.tensors
    for match in checkpoint.matching(r"(.*)([._])blocks"):
        key, name, scale = match[0], match[1], f"{match[1]}{match[2]}scales"
        if scale in tensors and tensors[key].dtype == "uint8":
            weight = _describe(checkpoint, key, scale, grouped=True)
            # transformers dequantises the experts to [expert, in, out].
            upright = match[2] == "." or len(weight.shape) < 3
            checkpoint.join(key, weight if upright else transposed(weight), {scale: "scale"}, name=name)
    for key in [key for key, tensor in tensors.items() if tensor.dtype in ("uint8", "int8")]:
        name = key.removesuffix("_packed")
        names = [f"{name}_scale", f"{name}_scale_inv", f"{name}_weight_scale"]
        names.append(name.removesuffix("weight") + "scale")
        found = [scale for scale in names if scale in tensors and tensors[scale].dtype in _SCHEMES]
        if found and key in tensors:
            _join(checkpoint, key, name, found[0])


def _join(checkpoint: Checkpoint, key: str, name: str, scale: str) -> None:
    tensors = checkpoint.tensors
    header = section(checkpoint.config, "file_metadata")
    if "_quantization_metadata" in header or name.removesuffix("weight") + "comfy_quant" in tensors:
        raise TerrainError(f"{key} is quantised as NVFP4 in ComfyUI's tiled order, which is not read; {CURE}")
    weight, parts = _describe(checkpoint, key, scale), {scale: "scale"}
    if weight.dtype == "nvfp4":
        stem = scale.removesuffix("_scale")
        ending = next((ending for ending in _OUTER if stem + ending in tensors), "")
        outer = tensors[stem + ending] if ending else None
        if not outer or not (block := block_of(weight.shape, outer.shape)):
            raise misfit(checkpoint, key, "NVFP4")
        weight = Scaled(weight.shape, "nvfp4", weight, outer, block, FP4_ERROR, divides=_OUTER[ending])
        parts[stem + ending] = "scale"
    checkpoint.join(key, weight, parts, name=name)


def _describe(checkpoint: Checkpoint, key: str, scale_key: str, grouped: bool = False) -> Tensor:
    """With `grouped`, the codes have an axis for the groups and one for the bytes of each."""
    words, scale = checkpoint.tensors[key], checkpoint.tensors[scale_key]
    scheme, group = _SCHEMES.get(scale.dtype, ("mxfp4", 0))
    if len(scale.shape) < 2 or not group:
        raise misfit(checkpoint, key, scheme.upper())
    *leading, groups = scale.shape
    if words.shape != ((*leading, groups, group // 2) if grouped else (*leading, groups * group // 2)):
        raise misfit(checkpoint, key, scheme.upper())
    shape = (*leading, groups * group)
    block = (*[1] * len(leading), group)
    return Scaled(shape, scheme, Packed(shape, "codes", words, 4, "e2m1"), as_scale(scale), block, FP4_ERROR)
