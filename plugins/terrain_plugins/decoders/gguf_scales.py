"""The scale that llama.cpp keeps beside a weight, as NVFP4 has for a tensor or for each expert."""

from terrain import Checkpoint, decoder
from terrain_plugins.decoders._codes import Scaled, block_of, misfit
from terrain_plugins.decoders._config import section


@decoder(r"\.scale$")
def gguf_scales(checkpoint: Checkpoint) -> None:
    """Multiply each `NAME.weight` of a GGUF file by its `NAME.scale`."""
    if not (header := section(checkpoint.config, "gguf")):
        return
    for match in checkpoint.matching(r"(.*)\.scale"):
        key = f"{match[1]}.weight"
        weight, scale = checkpoint.tensors.get(key), checkpoint.tensors[match[0]]
        if not weight or len(weight.shape) < 2:
            continue
        by_expert = len(weight.shape) == 3 and scale.shape == weight.shape[:1]
        # Gemma 4 learns a gain for each expert and for the router's input, and they go by the same name.
        learnt = header.get("general_architecture") == "gemma4" and weight.dtype != "NVFP4"
        if (scale.size == 1 or (by_expert and not learnt)) and (block := block_of(weight.shape, scale.shape)):
            scaled = Scaled(weight.shape, weight.dtype, weight, scale, block, weight.roundoff)
            checkpoint.join(key, scaled, {match[0]: "scale"})
        elif weight.dtype == "NVFP4":
            raise misfit(checkpoint, key, "NVFP4")
