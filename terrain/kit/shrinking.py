"""Cut a config down until its model can be built and run in a moment."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from terrain.errors import TerrainError, first_line
from terrain.model.building import build

Config = dict[str, Any]

DEPTH = re.compile(r"(\w+_)?(layers?|depth)")
HEADS = re.compile(r"(\w+_)?heads?")
KV_HEADS = re.compile(r"\w*(kv|key_value)_heads?")
WIDTH = re.compile(r"(\w+_)?(hidden_size|d_model|n_embd|embed_dim|dim|width)")
_CEILINGS = {
    r"\w*vocab_size\w*": 128,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)|d_ff|n_inner": 96,
    r"(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok|top_k_experts": 2,
    r"\w*layers_per_block": 1,
    r"\w+_token_(id|index)": 127,
}
_BY_DEPTH = ("stage_names", "out_features", "out_indices")  # the library works these out again
_SMALL, _MOST = 12_000_000, 150_000_000  # parameters


def shrink(config: Mapping[str, Any]) -> Config:
    """Fewer layers, words and neurons; and only if that is not enough, fewer heads of the same size."""
    small = _shorten(_with_defaults(config))
    if _parameters(small) > _SMALL:
        small = _narrow(small)
        if (size := _parameters(small)) > _MOST:
            raise TerrainError(f"it still has {size / 1e6:.0f}M parameters when shrunk")
    return small


def _parameters(config: Config) -> int:
    return sum(parameter.numel() for parameter in build(config, device="meta").parameters())


def _with_defaults(config: Mapping[str, Any]) -> Config:
    if "_class_name" in config:
        full = build(config, device="meta").config
        return {key: full[key] for key in full if key[0] != "_"} | {"_class_name": config["_class_name"]}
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


def _numbers(config: Config, pattern: re.Pattern[str]) -> dict[str, int]:
    return {key: value for key, value in config.items() if type(value) is int and pattern.fullmatch(str(key))}


def _shorten(config: Config) -> Config:
    small = {key: _shorten(value) if isinstance(value, dict) else value for key, value in config.items()}
    for pattern, most in _CEILINGS.items():
        for key in filter(re.compile(pattern).fullmatch, map(str, config)):
            small[key] = _at_most(config.get(key), most)
    for key, depth in _numbers(config, DEPTH).items():
        lists = {name: v for name, v in config.items() if isinstance(v, list | tuple) and len(v) == depth}
        if depth <= 2 or (lists and not any("layer" in name or "attention" in name for name in lists)):
            continue
        # Keep two layers, of different types if there are such.
        types = lists.get("layer_types", ())
        second = next((index for index, kind in enumerate(types) if kind != types[0]), 1)
        small |= {key: 2} | {name: [values[0], values[second]] for name, values in lists.items()}
        small = {name: value for name, value in small.items() if name not in _BY_DEPTH}
    if type(config.get("patch_size")) is int and "image_size" in config:
        small["image_size"] = _at_most(config["image_size"], 4 * config["patch_size"])
    return small


def _at_most(value: Any, most: int) -> Any:
    if isinstance(value, list | tuple):
        return [_at_most(item, most) for item in value]
    return min(value, most) if type(value) is int else value


def _narrow(config: Config) -> Config:
    small = {key: _narrow(value) if isinstance(value, dict) else value for key, value in config.items()}
    if channels := config.get("block_out_channels"):
        small["block_out_channels"] = [32 if count == channels[0] else 64 for count in channels]
        if isinstance(sizes := config.get("attention_head_dim"), list | tuple):
            small["attention_head_dim"] = [2 if size == sizes[0] else 4 for size in sizes]
        return small
    shared = _numbers(config, KV_HEADS)
    counts = {
        key: n for key, n in _numbers(config, HEADS).items() if key not in shared and "linear" not in key
    }
    if (heads := max(counts.values(), default=0)) <= 4:
        return small
    small |= dict.fromkeys(counts, 4)
    small |= {key: 4 if n == heads else min(n, 2) for key, n in shared.items() if "linear" not in key}
    widths = _numbers(config, WIDTH)
    names = ("hidden_size", "d_model", "n_embd", "embed_dim", "dim")
    width = next((widths[key] for key in names if key in widths), heads * widths.get("attention_head_dim", 0))
    return small | {key: 4 * (width // heads) for key, value in widths.items() if value == width}
