"""The UNets of Stable Diffusion 1, 2 and XL, in diffusers' layout and in the original (LDM) one."""

from collections.abc import Iterator

from terrain import Node, Preset, Site, adapter

PRESETS = {
    "sd15-unet": Preset("stable-diffusion-v1-5/stable-diffusion-v1-5", "unet"),
    "sdxl-unet": Preset("stabilityai/stable-diffusion-xl-base-1.0", "unet"),
}
COMPONENTS = {"model.diffusion_model": "unet", "unet": "unet", "model_ema": None}
RESAMPLE = "downsamplers.0.conv|upsamplers.0.conv"


@adapter("UNet2DConditionModel", presets=PRESETS, components=COMPONENTS)
def unet(model: Node) -> Iterator[Site]:
    for stack, levels in stages(model).items():
        resnets = blocks = 0
        for level, modules in levels:
            for module in modules:
                if "conv1|in_layers" in module:
                    yield from resnet(module.at(stack, resnets))
                    resnets += 1
                elif "transformer_blocks|proj_in" in module:
                    yield module.at(stack, blocks).other(proj_in="proj_in", proj_out="proj_out", norm="norm")
                    for block in module["transformer_blocks"]:
                        yield from transformer(block.at(stack, blocks), level)
                        blocks += 1
                elif resnets:
                    yield module.at(stack, resnets - 1).conv(resample=f"op|conv|{RESAMPLE}")
    yield model.at("down").conv(input="conv_in|input_blocks.0.0")
    yield model.at("up").conv(output="conv_out|out.2")
    yield model.at("up").other(norm="conv_norm_out|out.0")
    yield model.other(
        time1="time_embedding.linear_1|time_embed.0",
        time2="time_embedding.linear_2|time_embed.2",
        added1="add_embedding.linear_1|label_emb.0.0",
        added2="add_embedding.linear_2|label_emb.0.2",
    )


def stages(model: Node) -> dict[str, list[tuple[int, list[Node]]]]:
    """Each stack's groups of modules, each with its place in the config's lists, which follow the down path."""

    def modules(block: Node) -> list[Node]:
        return [*block] or [*block["resnets"], *block["attentions"], block]

    down, up = model["down_blocks|input_blocks"], model["up_blocks|output_blocks"]
    return {
        "down": [(number, modules(down[number])) for number in down.numbers],
        "mid": [(-1, modules(model["mid_block|middle_block"]))],
        "up": [(-1 - number, modules(up[number])) for number in up.numbers],
    }


def resnet(layer: Node) -> Iterator[Site]:
    yield layer.conv(
        conv1="conv1|in_layers.2", conv2="conv2|out_layers.3", shortcut="conv_shortcut|skip_connection"
    )
    yield layer.other(
        time="time_emb_proj|emb_layers.1", norm1="norm1|in_layers.0", norm2="norm2|out_layers.0"
    )


def transformer(layer: Node, level: int) -> Iterator[Site]:
    heads = head_count(layer, level)
    yield layer["attn1"].attention("to_q", "to_k", "to_v", "to_out.0", heads=heads)
    yield layer["attn2"].attention("to_q", "to_k", "to_v", "to_out.0", heads=heads, cross=True)
    up, gate = layer["ff.net.0.proj"].weight.split(2)  # GEGLU
    yield layer.mlp(up=up, gate=gate, down="ff.net.2")
    yield layer.other(attention_norm="norm1", cross_attention_norm="norm2", mlp_norm="norm3")


def head_count(layer: Node, level: int) -> int | None:
    """In this class's config, `attention_head_dim` is the number of heads."""
    stated = layer.setting("num_attention_heads|attention_head_dim")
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
    return 8 if context == 768 else width // 64 if context in (1024, 1280, 2048) else None
