"""The autoencoders of Stable Diffusion and Flux, in diffusers' layouts and in the original (LDM) one."""

from collections.abc import Iterator
from itertools import count

from terrain import Node, Preset, Site, Space, adapter
from terrain_plugins.adapters._convolutions import after_block, convolution, on_channels, residual_block

PRESETS = {
    "sd15-vae": Preset("stable-diffusion-v1-5/stable-diffusion-v1-5", "vae"),
    "sdxl-vae": Preset("stabilityai/sdxl-vae"),
    "flux1-vae": Preset("black-forest-labs/FLUX.1-dev", "vae"),
    "flux2-vae": Preset("black-forest-labs/FLUX.2-dev", "vae"),
}


@adapter(
    "AutoencoderKL",
    "AutoencoderKLFlux2",
    presets=PRESETS,
    components={"first_stage_model": "vae", "vae": "vae"},
)
def vae(model: Node) -> Iterator[Site]:
    for stack, quant in (("encoder", "quant_conv"), ("decoder", "post_quant_conv")):
        half = model[stack].at(stack)
        trunk, latent, pixels = half.space("channels"), half.space("latent"), Space("pixels")
        yield convolution(half, "input", "conv_in", pixels if stack == "encoder" else latent, trunk)
        middle = half["mid_block|mid"]
        # LDM numbers the decoder's levels against the order in which they run.
        levels = [*half["down_blocks|down"], middle, *half["up_blocks"], *reversed([*half["up"]])]
        layers, blocks = count(), count()
        for level in levels:
            resnets = [level["block_1"], level["block_2"]] if "block_1" in level else level["resnets|block"]
            for resnet in resnets:
                last = resnet.at(stack, next(layers))
                yield from residual_block(last, trunk)
                trunk = after_block(last, trunk)
            for block in [*level["attentions|attn"], *filter(None, [level["attn_1"]])]:
                here = block.at(stack, next(blocks)).on(trunk)
                heads = 1 if level is middle or "q" in block else None
                projections = "to_q|query|q", "to_k|key|k", "to_v|value|v", "to_out.0|proj_attn|proj_out"
                yield here.attention(*projections, heads=heads)
                yield on_channels(here, trunk, attention_norm="group_norm|norm")
            resample = level["downsamplers.0.conv|upsamplers.0.conv|downsample.conv|upsample.conv"]
            if resample and level["resnets|block"]:
                reads, trunk = trunk, last.space("channels", "resample")
                yield convolution(last, "resample", resample, reads, trunk)
        yield on_channels(half, trunk, norm="conv_norm_out|norm_out")
        yield convolution(half, "output", "conv_out", trunk, latent if stack == "encoder" else pixels)
        sides = (latent, None) if stack == "encoder" else (None, latent)
        yield convolution(half, "quant", model[f"{quant}|{stack}.{quant}"], *sides)
