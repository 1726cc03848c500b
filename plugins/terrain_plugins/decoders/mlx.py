"""MLX: codes in 32-bit words, with a scale, and for integers a bias, for each group of inputs."""

from terrain import Checkpoint, Config, Tensor, TerrainError, decoder
from terrain_plugins.decoders._codes import FP4_ERROR, Number, Packed, Scaled, integer_error, misfit, present
from terrain_plugins.decoders._config import section, settings

# By the bits in a group: the scheme, the bits of a code, what a code and a scale stand for, and the error.
_FLOATS: dict[int, tuple[str, int, Number, Number, float]] = {
    64: ("nvfp4", 4, "e2m1", "e4m3", FP4_ERROR),
    128: ("mxfp4", 4, "e2m1", "e8m0", FP4_ERROR),
    256: ("mxfp8", 8, "e4m3", "e8m0", 2.0**-4),
}


@decoder(r"\.scales$")
def mlx(checkpoint: Checkpoint) -> None:
    """Join each `weight` of unsigned words with its `scales` and `biases`."""
    tensors = checkpoint.tensors
    stated = section(checkpoint.config, "quantization") or settings(checkpoint)
    for match in checkpoint.matching(r"(.*)\.scales"):
        module = match[1]
        key = f"{module}.weight"
        words, scale, bias = tensors.get(key), tensors[match[0]], tensors.get(f"{module}.biases")
        if not words or words.dtype != "uint32":
            continue
        weight = None
        if len(words.shape) > 1 and words.shape[:-1] == scale.shape[:-1] and words.size and scale.size:
            if scale.dtype == "uint8" and not bias:
                weight = _floats(words, scale)
            elif bias and bias.shape == scale.shape:
                weight = _integers(key, words, scale, bias, section(stated, module) or stated)
        if weight is None or f"{module}.global_scale" in tensors:
            raise misfit(checkpoint, key, "MLX")
        checkpoint.join(key, weight, present(checkpoint, {match[0]: "scale", f"{module}.biases": "offset"}))


def _floats(words: Tensor, scale: Tensor) -> Scaled | None:
    group_bits, spare = divmod(32 * words.shape[-1], scale.shape[-1])
    if spare or group_bits not in _FLOATS:
        return None
    scheme, bits, number, scale_number, error = _FLOATS[group_bits]
    codes, block = _codes(words, bits, number, group_bits // bits)
    scale = Packed(scale.shape, "float32", scale, 8, scale_number)
    return Scaled(codes.shape, scheme, codes, scale, block, error)


def _integers(key: str, words: Tensor, scale: Tensor, bias: Tensor, stated: Config) -> Scaled | None:
    bits, group = stated.get("bits"), stated.get("group_size")
    if not isinstance(bits, int) or not isinstance(group, int):
        raise TerrainError(
            f"{key} is quantised as MLX, and no config gives its bits and group size; put the model's "
            "config.json beside it"
        )
    if not 1 <= bits <= 8 or 32 * words.shape[-1] != bits * group * scale.shape[-1]:
        return None
    codes, block = _codes(words, bits, "integer", group)
    return Scaled(codes.shape, f"mlx-int{bits}", codes, scale, block, integer_error(bits, group), shift=bias)


def _codes(words: Tensor, bits: int, number: Number, group: int) -> tuple[Packed, tuple[int, ...]]:
    *leading, count = words.shape
    return Packed((*leading, 32 * count // bits), "codes", words, bits, number), (*[1] * len(leading), group)
