"""Cut a config down until its model can be built and run in a moment."""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import cycle

from terrain.aliases import Config, Json
from terrain.errors import TerrainError, first_line
from terrain.model.building import build

DEPTH = re.compile(r"(\w+_)?(layers?|depth|num_blocks|n_blocks)(_(encoder|decoder))?")
HEADS = re.compile(r"(\w+_)?n?heads?(_\w*(encoder|decoder))?")
KV_HEADS = re.compile(r"\w*(kv|key_value)_(n_)?heads?")
WIDTH = re.compile(r"(\w+_)?(hidden_size|hidden_dim|d_model|n_embd|emb_dim|embed_dim|dim|width)")
_STREAMS = "hidden_size", "d_model", "n_embd", "embed_dim", "emb_dim", "dim", "hidden_dim", "model_dim"
_SIZES = re.compile(r"\w*(size|dims?|width|channels|features|d_model|n_embd)\w*")
_NOT_WIDTHS = re.compile(r"head|image|patch|window|vocab|sample|chunk|codebook|kernel")
_OTHER_HEADS = re.compile(r"linear|mamba|ssm|index|dim_head|_per_")  # they have rules of their own
_CEILINGS = {
    r"\w*vocab_size\w*": 128,
    r"\w*(intermediate_size|intermediate_dim|ffn_dim|ffn_hidden_size|ff_dim|mlp_dim)\w*|d_ff|n_inner|dff": 96,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|top_k_experts|moe_(top_?)?k": 2,
    r"\w*layers_per_block|depths|num_res_blocks|first_k_dense_replace|num_dense_layers": 1,
    r"n_group|topk_group|num_expert_group|attn_layer_offset": 1,
    r"num_kv_shared_layers": 0,
    r"mamba_(d_state|chunk_size)|num_self_attends_per_block": 8,
    r"joint_attention_dim|caption_channels|text_dim|text_embed_dim|\w*_feedforward(_dim)?": 80,
    r"max_position_embeddings|num_queries": 2048,
    r"\w+_token_(id|index)|pad_index|padding_idx": 127,
}
_BY_DEPTH = ("stage_names", "out_features", "out_indices")  # the library works these out again
_LAYER_NUMBERS = re.compile(r"\w*(indices|indexes|layers|layer_ids|layer_idx|layers_ids)")
_SMALL, MOST_PARAMETERS = 3_000_000, 150_000_000


def shrink(config: Config) -> Json:
    """Fewer layers, words and neurons; and only if that is not enough, fewer heads of the same size."""
    small = _shorten(_with_defaults(config))
    if (size := _parameters(small)) > _SMALL:
        narrow = _narrow(small, {}, cycle((2, 6, 4)))
        with suppress(TerrainError):  # some widths hang together in ways that their names do not show
            small, size = narrow, _parameters(narrow)
    if size > MOST_PARAMETERS:
        raise TerrainError(f"it still has {size / 1e6:.0f}M parameters when shrunk")
    return small


def _parameters(config: Json) -> int:
    return sum(parameter.numel() for parameter in build(config, device="meta").parameters())


def _with_defaults(config: Config) -> Json:
    if "_class_name" in config:
        full = dict(build(config, device="meta").config)
        public = {key: value for key, value in full.items() if not key.startswith("_")}
        return public | {"_class_name": config["_class_name"]}
    import transformers

    name = config.get("model_type")
    if not isinstance(name, str):
        raise TerrainError("there is no config with a model type")
    if name not in transformers.CONFIG_MAPPING:
        raise TerrainError(f"neither transformers nor diffusers has the model type {name!r}")
    try:
        return transformers.CONFIG_MAPPING[name].from_dict(copy.deepcopy(dict(config))).to_dict()
    except Exception as error:  # each config class has checks of its own
        raise TerrainError(f"transformers refuses this config ({first_line(error)})") from error


def _numbers(config: Json, pattern: re.Pattern[str]) -> dict[str, int]:
    return {key: value for key, value in config.items() if type(value) is int and pattern.fullmatch(str(key))}


def _shorten(config: Json) -> Json:
    if config.get("model_type") == "timm_backbone":  # terrain does not depend on timm
        stages = config.get("out_indices") or [4]
        return {"model_type": "resnet", "depths": [1] * 4, "hidden_sizes": [32] * 4, "out_indices": stages}
    small = {key: _shorten(value) if isinstance(value, dict) else value for key, value in config.items()}
    for pattern, most in _CEILINGS.items():
        for key in filter(re.compile(pattern).fullmatch, map(str, config)):
            small[key] = _at_most(config.get(key), most)
    for key, depth in _numbers(config, DEPTH).items():
        lists = {name: v for name, v in config.items() if isinstance(v, list | tuple) and len(v) == depth}
        by_layer = any(re.search("layer|attention|block_type", name) for name in lists)
        if depth <= 2 or (lists and not by_layer and depth < 8):
            continue
        kept = _one_of_each(depth, [values for name, values in lists.items() if "type" in name])
        small[key] = len(kept)
        for name, values in config.items():
            if name in lists:
                small[name] = [values[index] for index in kept]
            elif _LAYER_NUMBERS.fullmatch(str(name)) and isinstance(values, list | tuple):
                small[name] = _at_most(values, len(kept) - 1)
            elif name == "per_layer_config" and isinstance(values, dict):
                own = {int(index): value for index, value in values.items()}
                small[name] = {str(new): own[old] for new, old in enumerate(kept) if old in own}
        small = {name: value for name, value in small.items() if name not in _BY_DEPTH}
    if type(config.get("patch_size")) is int and "image_size" in config and "depths" not in config:
        small["image_size"] = _at_most(config["image_size"], 4 * config["patch_size"])
    elif "depth_coefficient" in config:  # EfficientNet, which takes a picture of any size
        small["image_size"] = 64
    return small


def _one_of_each(depth: int, types: Sequence[Sequence[object]]) -> list[int]:
    """The first layer of each type, and at least two layers."""
    first: dict[str, int] = {}
    for index in range(depth):
        first.setdefault(str([values[index] for values in types]), index)
    return list(first.values())[:4] if len(first) > 1 else [0, 1]


def _at_most(value: object, most: int) -> object:
    if isinstance(value, list | tuple):
        return [_at_most(item, most) for item in value]
    return min(value, most) if type(value) is int else value


def _narrow(config: Json, widths: dict[int, int], spare: Iterator[int], nested: bool = False) -> Json:
    """Towers get unlike head counts, so that an adapter cannot pass by reading another tower's.

    `widths` collects what became of each stream's width, which other sections may state again.
    """
    if "block_out_channels" in config:
        return _narrow_levels(config)
    if isinstance(stages := config.get("num_heads"), list | tuple) and type(config.get("embed_dim")) is int:
        return config | {"embed_dim": 8 * stages[0]}  # each later stage doubles the width and the heads
    counts = {key: n for key, n in _numbers(config, HEADS).items() if not _OTHER_HEADS.search(key) and n > 0}
    shared = {key: counts.pop(key) for key in list(counts) if KV_HEADS.fullmatch(key)}
    heads = counts.get("num_attention_heads") or max(counts.values(), default=0)
    small, own = dict(config), {}
    if heads > 4:
        fewer = min(next(spare), heads) if nested and not shared else 4
        small |= {key: 2 if "decoder" in key and len(counts) > 1 else fewer for key in counts}
        small |= {key: fewer if n == heads else min(n, 2) for key, n in shared.items()}
        stated = (config[key] for key in _STREAMS if type(config.get(key)) is int)
        width = next(stated, heads * _numbers(config, WIDTH).get("attention_head_dim", 0))
        own[width] = fewer * (width // heads)
        widths.setdefault(width, own[width])
    for key in sorted(config, key=lambda key: "text" not in str(key)):
        if isinstance(config[key], dict):
            small[key] = _narrow(config[key], widths, spare, nested=True)
    known = own | {old: new for old, new in widths.items() if old not in own}
    for key, value in _numbers(config, _SIZES).items():
        if not _NOT_WIDTHS.search(key) and (own or key not in _STREAMS or not counts):
            small[key] = known.get(value, value)
    return small


def _narrow_levels(config: Json) -> Json:
    """A UNet or an autoencoder, which has a width for each level."""
    channels = config["block_out_channels"]
    small = config | {"block_out_channels": [32 if count == channels[0] else 64 for count in channels]}
    for key in ("attention_head_dim", "num_attention_heads"):
        if isinstance(sizes := config.get(key), list | tuple):
            small[key] = [2 if size == sizes[0] else 4 for size in sizes]
        elif type(sizes) is int:
            small[key] = min(sizes, 8)
    return small
