"""The UNets of Stable Diffusion 1, 2 and XL, in diffusers' layout and in the original (LDM) one."""

from collections.abc import Iterator
from itertools import zip_longest

from terrain import Node, Preset, Site, Space, adapter
from terrain_plugins.adapters._convolutions import after_block, convolution, on_channels, residual_block

PRESETS = {
    "sd15-unet": Preset("stable-diffusion-v1-5/stable-diffusion-v1-5", "unet"),
    "sdxl-unet": Preset("stabilityai/stable-diffusion-xl-base-1.0", "unet"),
}
COMPONENTS = {"model.diffusion_model": "unet", "unet": "unet"}
HEADS = "num_attention_heads|attention_head_dim"
RESAMPLE = "op|conv|downsamplers.0.conv|upsamplers.0.conv"


@adapter("UNet2DConditionModel", presets=PRESETS, components=COMPONENTS)
def unet(model: Node) -> Iterator[Site]:
    trunk = model.at("down").space("channels")
    yield convolution(model.at("down"), "input", "conv_in|input_blocks.0.0", Space("latent"), trunk)
    for stack, levels in stages(model).items():
        resnets = blocks = 0
        for level, modules in levels:
            for module in modules:
                if "conv1|in_layers" in module:
                    here, resnets = module.at(stack, resnets), resnets + 1
                    # On the way up, a block reads the trunk with a skip connection's channels after it.
                    reads = here.space("channels", "joined") if stack == "up" else trunk
                    yield from residual_block(here, reads)
                    time = here.other(time="time_emb_proj|emb_layers.1")
                    yield time.wire("time", writes=here.space("channels", "conv1"))
                    trunk = after_block(here, reads)
                elif "transformer_blocks|proj_in" in module:
                    here = module.at(stack, blocks)
                    stream = here.space("residual")
                    ends = here.other(proj_in="proj_in", proj_out="proj_out")
                    ends = ends.wire("proj_in", reads=trunk, writes=stream)
                    yield ends.wire("proj_out", reads=stream, writes=trunk)
                    yield on_channels(here, trunk, norm="norm")
                    for block in module["transformer_blocks"]:
                        yield from transformer(block.at(stack, blocks).on(stream), level)
                        blocks += 1
                elif resnets and RESAMPLE in module:
                    here = module.at(stack, resnets - 1)
                    reads, trunk = trunk, here.space("channels", "resample")
                    yield convolution(here, "resample", RESAMPLE, reads, trunk)
    yield convolution(model.at("up"), "output", "conv_out|out.2", trunk, Space("latent"))
    yield on_channels(model.at("up"), trunk, norm="conv_norm_out|out.0")
    yield model.other(
        time1="time_embedding.linear_1|time_embed.0",
        time2="time_embedding.linear_2|time_embed.2",
        added1="add_embedding.linear_1|label_emb.0.0",
        added2="add_embedding.linear_2|label_emb.0.2",
    )


def stages(model: Node) -> dict[str, list[tuple[int, list[Node]]]]:
    """Each stack's groups of modules, each with its place in the config's lists, which follow the down path."""

    def modules(block: Node) -> list[Node]:
        in_turn = zip_longest(block["resnets"], block["attentions"])
        in_diffusers = [module for pair in in_turn for module in pair if module]
        return [*block] or [*in_diffusers, block]  # LDM numbers them; diffusers' block holds its resampler

    down, up = model["down_blocks|input_blocks"], model["up_blocks|output_blocks"]
    return {
        "down": [(number, modules(down[number])) for number in down.numbers],
        "mid": [(-1, modules(model["mid_block|middle_block"]))],
        "up": [(-1 - number, modules(up[number])) for number in up.numbers],
    }


def transformer(layer: Node, level: int) -> Iterator[Site]:
    heads, inferred = head_count(layer, level), layer.setting(HEADS) is None
    projections = "to_q", "to_k", "to_v", "to_out.0"
    up, gate = layer["ff.net.0.proj"].weight.split(2)  # GEGLU
    yield from layer.pre_norm(
        "layer",
        layer["attn1"].attention(*projections, heads=heads, inferred=inferred),
        layer["attn2"].attention(*projections, heads=heads, inferred=inferred, cross=True),
        layer.mlp(up=up, gate=gate, down="ff.net.2"),
        attention_norm="norm1",
        cross_attention_norm="norm2",
        mlp_norm="norm3",
    )


def head_count(layer: Node, level: int) -> int | None:
    """In this class's config, `attention_head_dim` is the number of heads."""
    stated = layer.setting(HEADS)
    if isinstance(stated, list | tuple):
        if "_blocks." in layer.path and ("input_" in layer.path or "output_" in layer.path):
            stated = None  # the config's lists do not follow LDM's numbering
        else:
            stated = stated[level] if -len(stated) <= level < len(stated) else stated
    if stated is not None:
        return layer.whole("attention_head_dim", stated)
    # Without a config, the width of the text tells SD 1 (8 heads) from SD 2, SDXL and its refiner (heads of 64).
    key = layer["attn2.to_k"].weight
    width, context = key.shape[:2] if key and key.is_matrix else (0, 0)
    if width not in (320, 384, 640, 768, 1280, 1536) or layer.foreign:
        return None
    if context == 768:
        return 8
    return width // 64 if context in (1024, 1280, 2048) else None
