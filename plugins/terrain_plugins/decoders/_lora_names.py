"""The names that trainers give to the parts of an update, and the modules that those stand for."""

import re
from typing import NamedTuple

PEFT_PREFIX = "base_model.model."
# What follows a module's name, by the part that it stands for. PEFT may add an adapter's name.
_SPELLINGS = {
    "down": r"\.lora_A|\.lora_down|\.lora\.down|\.lora_linear_layer\.down|(?<=_lora)\.down|(?<=_lora[12])\.down",
    "up": r"\.lora_B|\.lora_up|\.lora\.up|\.lora_linear_layer\.up|(?<=_lora)\.up|(?<=_lora[12])\.up",
    "table_down": r"\.lora_embedding_A",
    "table_up": r"\.lora_embedding_B",
    "small_a": r"\.lora_a",
    "small_b": r"\.lora_b",
    "magnitude": r"\.lora_magnitude_vector",
    "tokens": r"\.trainable_tokens_delta",
}
_FACTOR = re.compile(
    "(?P<module>.+?)(?:"
    + "|".join(f"(?P<{part}>{spelling})" for part, spelling in _SPELLINGS.items())
    + r")(?:\.(?!weight\b|bias\b|alpha$)(?P<adapter>[^.]+))?(?P<ending>\.weight|\.bias|(?:\.weight)?\.alpha)?"
)
_PROCESSOR = re.compile(r"\.(to_(q|k|v|out)|add_[kv]_proj|qkv|proj)_lora[12]?$")
_LYCORIS = re.compile(r"(.+)\.(hada_w[12]_[ab]|lokr_w[12](?:_[ab])?|diff|diff_b)")
_COMPANION = re.compile(r"(.+)\.(alpha|dora_scale|m)")

# kohya, OneTrainer and LyCORIS write the part of a pipeline, and then the module with underscores for dots.
_PIPELINE = {"unet": "unet", "transformer": "transformer", "prior_unet": "prior", "te": "text_encoder"}
_PIPELINE |= {"te1": "text_encoder", "te2": "text_encoder_2", "te3": "text_encoder_3"}
_FLATTENED = re.compile(rf"(?:lora_({'|'.join(_PIPELINE)})|lycoris)_([^.]*)")
_RENAMED = {
    r"\.processor\.qkv_lora1$": ".img_attn.qkv",  # XLabs
    r"\.processor\.qkv_lora2$": ".txt_attn.qkv",
    r"\.processor\.proj_lora1$": ".img_attn.proj",
    r"\.processor\.proj_lora2$": ".txt_attn.proj",
    r"\.processor\.proj_lora$": ".linear2",
    r"\.self_attn\.(?:processor\.)?to_(q|k|v|out)_lora$": r".self_attn.\1_proj",  # diffusers before PEFT
    r"\.to_out_lora$": ".to_out.0",
    r"(\.(?:to_[qkv]|add_[kv]_proj))_lora$": r"\1",
    r"\.processor(?=\.)": "",
}
_RESNET = {"in_layers.0": "norm1", "in_layers.2": "conv1", "out_layers.0": "norm2", "out_layers.3": "conv2"}
_RESNET |= {"emb_layers.1": "time_emb_proj", "skip_connection": "conv_shortcut"}
_ENDS = {"input_blocks.0.0": "conv_in", "out.0": "conv_norm_out", "out.2": "conv_out"}
_ENDS |= {"time_embed.0": "time_embedding.linear_1", "time_embed.2": "time_embedding.linear_2"}
_ENDS |= {"label_emb.0.0": "add_embedding.linear_1", "label_emb.0.2": "add_embedding.linear_2"}
_LDM_BLOCK = re.compile(r"(?:(input|output)_blocks_(\d+)|middle_block)_(\d+)_(.*)")
_UNET_PREFIX = re.compile(r"^(unet|(model_)?diffusion_model)_")


class Piece(NamedTuple):
    """What a key holds: one `part` of the update that an adapter makes to a module."""

    module: str
    adapter: str | None
    part: str


def parse(key: str) -> Piece | None:
    """None for a key that does not show by its own name that it belongs to an update."""
    if match := _LYCORIS.fullmatch(key):
        return Piece(match[1], None, match[2])
    if not (match := _FACTOR.fullmatch(key)):
        return None
    part, ending = next(part for part in _SPELLINGS if match[part]), match["ending"] or ""
    if match[part] in (".down", ".up") and not _PROCESSOR.search(match["module"]):
        return None
    if ending.endswith("alpha"):
        part = "alpha"
    elif ending == ".bias":
        part += "_bias"
    elif ending and part.startswith("small_"):  # torchtune's are those of PEFT; MLX's have no `.weight`
        part = "down" if part == "small_a" else "up"
    return Piece(match["module"], match["adapter"], part)


def companion(key: str) -> Piece | None:
    """A key that belongs to an update if its module has one."""
    match = _COMPANION.fullmatch(key)
    return Piece(match[1], None, match[2]) if match else None


def unwrapped(name: str) -> str:
    """The name in the model that PEFT wrapped."""
    wrappers = r"\.(base_layer|token_adapter|original_module|modules_to_save\.[^.]+)(?=\.|$)"
    return re.sub(wrappers, "", re.sub(r"(?<![^.])base_model\.model\.", "", name, count=1))


def is_flattened(module: str) -> bool:
    return bool(_FLATTENED.fullmatch(module))


def module_name(module: str) -> str:
    """The model's own name for a module that an update names, after the part of a pipeline if it gives one."""
    if match := _FLATTENED.fullmatch(module):
        return f"{_PIPELINE[match[1]]}.{match[2]}" if match[1] else match[2]
    module = unwrapped(module)
    for old, new in _RENAMED.items():
        module = re.sub(old, new, module)
    return module


def unet_position(module: str, blocks: int = 2) -> str:
    """A module's name in diffusers' UNet, with underscores for dots, whichever of the two layouts it is from.

    `blocks` is the number of ResNet blocks in a level on the way down. Any other module keeps its name.
    """
    name = _UNET_PREFIX.sub("", module.replace(".", "_"))
    if not (match := _LDM_BLOCK.fullmatch(name)):
        return _flat(_ENDS).get(name, name)
    path, number, member, rest = match[1], int(match[2] or 0), int(match[3]), match[4]
    if path == "input":
        number -= 1  # its block 0 is the first convolution
    level, index = divmod(number, blocks + 1)
    block = {"input": f"down_blocks_{level}", "output": f"up_blocks_{level}"}.get(path, "mid_block")
    if rest in ("op", "conv"):
        return f"{block}_{'downsamplers' if path == 'input' else 'upsamplers'}_0_conv"
    if inner := _flat(_RESNET).get(rest):
        return f"{block}_resnets_{index if path else member // 2}_{inner}"
    return f"{block}_attentions_{index if path else 0}_{rest}"


def _flat(names: dict[str, str]) -> dict[str, str]:
    return {old.replace(".", "_"): new.replace(".", "_") for old, new in names.items()}
