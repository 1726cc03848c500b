"""Choose one set of weights, and its config, from the file names of a folder or repository."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import PurePosixPath

from terrain.aliases import Json
from terrain.errors import TerrainError, unknown
from terrain.sources.formats import EXPORTS, gathered, rank, suffix_of, suffixes

# Both in order of preference.
STANDARD_NAMES = (
    *("model", "diffusion_pytorch_model", "pytorch_model"),
    *("open_clip_model", "open_clip_pytorch_model", "adapter_model", "adapters"),
)
CONFIGS = ("config.json", "open_clip_config.json")
# Further files of settings, and the section of the config that each becomes unless the config has it.
_SETTINGS = {"quantize_config.json": "quantization_config", "quant_config.json": "quantization_config"}

_ADAPTER = re.compile(r"adapter_|(\d+_)?adapters\.")
_SENTENCE_MODULE = re.compile(r"\d+_\w+")
_SHARD = re.compile(r"-(\d{1,6})-of-(\d{1,6})(?=\.)")
_TRAINING_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state|random_states)[._]|\.")

Read = Callable[[str], Json]


@dataclass(frozen=True)
class Selection:
    """File names relative to the top of the listing, and what the small files among them say.

    `beside` has the folder's other checkpoints, and `adapters_beside` the updates there that are not applied.
    """

    folder: str
    weights: tuple[str, ...]
    config: Json
    index: dict[str, str]
    component: str | None
    beside: tuple[str, ...]
    adapters_beside: tuple[str, ...]


def is_weights(name: str) -> bool:
    name = name.rpartition("/")[2]
    return rank(name) is not None and not _TRAINING_STATE.match(name)


def select(
    label: str, listing: Collection[str], inside: str, component: str | None, read_json: Read
) -> Selection:
    """Pick the weights at `inside`, a folder or file of `listing`. Only JSON files are read."""
    folder, chosen_component, is_file = inside, None, inside in listing
    if is_file:
        folder, _, chosen = inside.rpartition("/")
    elif inside and not _below(listing, inside):
        raise TerrainError(f"{label} does not exist: the repository has no such file or folder")
    elif part := _component_folder(label, _below(listing, folder), component):
        folder, chosen_component = _join(folder, part), part
    names = _names(listing, folder)
    adapters = [name for name in _sets(names) if _ADAPTER.match(name) and "adapter_config.json" in names]
    if not is_file:
        chosen = _best_set(label, adapters if component == "adapter" and adapters else _sets(names))

    def read(name: str) -> Json:
        return read_json(_join(folder, name))

    weights, index = _files_of(label, chosen, names, read)
    if not is_file and "modules.json" in names:
        weights += _sentence_modules(label, _below(listing, folder))
    others = [] if is_file else _other_checkpoints(names, chosen, weights)
    return Selection(
        folder,
        tuple(_join(folder, name) for name in weights),
        _config(chosen, names, read),
        index,
        chosen_component,
        beside=tuple(name for name in others if name not in adapters),
        adapters_beside=() if chosen in adapters else tuple(name for name in others if name in adapters),
    )


def _files_of(label: str, chosen: str, names: set[str], read: Read) -> tuple[list[str], dict[str, str]]:
    """The files of the set that `chosen` names or is a part of, and its index of tensors if it has one."""
    index: dict[str, str] = {}
    unsharded = _SHARD.sub("", chosen)
    stem, _, suffix = unsharded.rpartition(".")
    base, _, variant = stem.partition(".")
    indexes = [n for n in (f"{unsharded}.index.json", f"{base}.{suffix}.index.{variant}.json") if n in names]
    if together := gathered(chosen, names):
        weights = list(together[1])
    elif chosen in names and chosen == unsharded:
        weights = [chosen]
    elif indexes:
        index = _weight_map(f"{label}: {indexes[0]}", read(indexes[0]))
        weights = sorted(set(index.values()))
    else:
        weights = _numbered_shards(label, names, unsharded)
    if missing := [name for name in weights if name not in names]:
        raise TerrainError(f"{label}: the file {missing[0]} is missing; download or copy the model again")
    return weights, index


def _config(chosen: str, names: set[str], read: Read) -> Json:
    config = next((read(name) for name in CONFIGS if name in names), {})
    if "adapter_config.json" in names and (_ADAPTER.match(chosen) or not config):
        config["lora"] = read("adapter_config.json")
    if "params.json" in names and chosen.startswith("consolidated"):
        config["params"] = read("params.json")
    for name, section in _SETTINGS.items():
        if name in names and section not in config:
            config[section] = read(name)
    return config


def _sentence_modules(label: str, below: list[str]) -> list[str]:
    """The weights of the modules that sentence-transformers runs after the encoder, such as `2_Dense`."""
    parts = sorted(
        {name.partition("/")[0] for name in below if _SENTENCE_MODULE.fullmatch(name.rpartition("/")[0])}
    )
    sets = {part: _sets(_names(below, part)) for part in parts}
    return [_join(part, _best_set(f"{label}/{part}", found)) for part, found in sets.items() if found]


def _other_checkpoints(names: set[str], chosen: str, weights: list[str]) -> list[str]:
    """Those that are not the chosen one in another format or precision."""

    def model(name: str) -> str:
        stem = name.partition(".")[0]
        return "model" if stem in STANDARD_NAMES and not _ADAPTER.match(name) else stem

    return sorted(name for name in _sets(names) if model(name) != model(chosen) and name not in weights)


def _join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def _below(listing: Collection[str], folder: str) -> list[str]:
    prefix = _join(folder, "")
    return [name.removeprefix(prefix) for name in listing if name.startswith(prefix)]


def _names(listing: Collection[str], folder: str) -> set[str]:
    return {name for name in _below(listing, folder) if "/" not in name}


def _component_folder(label: str, below: list[str], component: str | None) -> str | None:
    """The subfolder to open, where the folder is a pipeline and not one model."""
    weights = _without_exports([name for name in below if is_weights(name) and name.count("/") < 2])
    parts = sorted({name.partition("/")[0] for name in weights if name.count("/") == 1})
    if component in parts:
        return component
    if not parts or ("model_index.json" not in below and any("/" not in name for name in weights)):
        return None
    if component:
        raise unknown("component", component, parts)
    if len(parts) > 1:
        raise TerrainError(f"{label} holds several models: {', '.join(parts)}. Choose one with --component")
    return parts[0]


def _without_exports(names: list[str]) -> list[str]:
    """An export counts only where there is nothing better."""
    best = min((rank(name) or 0 for name in names), default=0)
    return [name for name in names if (rank(name) or 0) <= max(best, EXPORTS)]


def _sets(names: set[str]) -> list[str]:
    """A name for each set of weights: that of its file if it were not sharded, or of the first of its files."""
    unindexed = {re.sub(r"\.(\w+)\.index(\.\w+)?\.json$", r"\2.\1", name) for name in names}
    sets, members = [], set[str]()
    for name in _without_exports(sorted({_SHARD.sub("", name) for name in unindexed if is_weights(name)})):
        if name not in members:
            sets.append(name)
            if together := gathered(name, names):
                members.update(together[1])
    return sets


def _best_set(label: str, sets: list[str]) -> str:
    if not sets:
        readable = [f".{suffix}" for suffix in suffixes() if (rank(f".{suffix}") or 0) <= EXPORTS]
        raise TerrainError(f"{label} holds no weights ({', '.join(readable)})")
    if standard := [name for name in sets if name.partition(".")[0] in STANDARD_NAMES]:
        return min(standard, key=_preference)
    if len({name.rpartition(".")[0] for name in sets}) > 1:
        raise TerrainError(f"{label} holds several checkpoints: {', '.join(sorted(sets))}. Name one of them")
    return min(sets, key=lambda name: suffixes().index(suffix_of(name)))


def _preference(name: str) -> tuple[bool, bool, int, int, str]:
    """A model before an adapter, full precision before a variant such as fp16, safetensors before a pickle."""
    base = name.partition(".")[0]
    is_adapter, is_variant = bool(_ADAPTER.match(name)), name.count(".") > 1
    return is_adapter, is_variant, suffixes().index(suffix_of(name)), STANDARD_NAMES.index(base), name


def _weight_map(label: str, index: Json) -> dict[str, str]:
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(isinstance(s, str) for s in shards.values()):
        raise TerrainError(f"{label} has no weight_map from tensor names to files")
    for shard in set(shards.values()):
        if PurePosixPath(shard).name != shard or "\\" in shard:
            raise TerrainError(f"{label} points outside its folder, to {shard}")
    return shards


def _numbered_shards(label: str, names: set[str], chosen: str) -> list[str]:
    found = [
        match for name in sorted(names) if _SHARD.sub("", name) == chosen and (match := _SHARD.search(name))
    ]
    if {int(match[2]) for match in found} != {len(found)}:
        raise TerrainError(f"{label}: the shards of {chosen} are not one complete set; download them again")
    return [match.string for match in found]
