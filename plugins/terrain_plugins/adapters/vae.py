"""The autoencoders of Stable Diffusion and Flux, in diffusers' layouts and in the original (LDM) one."""

from collections.abc import Iterator
from itertools import count

from terrain import Node, Preset, Site, adapter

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
        yield half.conv(input="conv_in", output="conv_out", quant=model[f"{quant}|{stack}.{quant}"])
        yield half.other(norm="conv_norm_out|norm_out")
        middle = half["mid_block|mid"]
        # LDM numbers the decoder's levels against the order in which they run.
        levels = [*half["down_blocks|down"], middle, *half["up_blocks"], *reversed([*half["up"]])]
        layers, blocks = count(), count()
        for level in levels:
            for resnet in (
                [*level["resnets|block"]] if "block_1" not in level else [level["block_1"], level["block_2"]]
            ):
                here = resnet.at(stack, next(layers))
                yield here.conv(conv1="conv1", conv2="conv2", shortcut="conv_shortcut|nin_shortcut")
                yield here.other(norm1="norm1", norm2="norm2")
                last = here
            resample = level["downsamplers.0.conv|upsamplers.0.conv|downsample.conv|upsample.conv"]
            if resample and level["resnets|block"]:
                yield last.conv(resample=resample)
            for block in [*level["attentions|attn"], *filter(None, [level["attn_1"]])]:
                here = block.at(stack, next(blocks))
                heads = 1 if level is middle or "q" in block else None
                projections = "to_q|query|q", "to_k|key|k", "to_v|value|v", "to_out.0|proj_attn|proj_out"
                yield here.attention(*projections, heads=heads)
                yield here.other(attention_norm="group_norm|norm")
