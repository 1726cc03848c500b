"""Find, by the words in a module's name, the part of the config that describes it."""

import re

from terrain import Json, Node

_SYNONYMS = {
    **dict.fromkeys(["visual", "image", "img", "vit"], "vision"),
    **dict.fromkeys(["language", "llm", "lm", "txt"], "text"),
    "speech": "audio",
    "vqmodel": "vq",
    "predictor": "pred",
    "pixel": "backbone",
    "crossattention": "cross",
}
_FILLERS = {"", "config", "model", "num", "n", "self", "attention", "attn", "head", "heads"}
_FILLERS |= {"nhead", "nheads"}
_HEADS = re.compile(r"(?!.*(kv|key_value))((\w+_)?n?heads(_\w+)?|(\w+_)?n_?head)")


def words(name: str) -> set[str]:
    """The telling words of a dotted name or of a config's key."""
    return {_SYNONYMS.get(word, word) for word in re.split(r"[._]", name.lower())} - _FILLERS


def section(node: Node, path: str, outer: str = "") -> tuple[Node, str]:
    """The node, reading the section for the module at `path`; and the innermost model type on the way there.

    Sizes play no part. A file may leave out any setting that has its default value, and then the only section
    with a fitting size would be another tower's.
    """
    kind = str(node.setting("model_type|_class_name") or outer)
    inner = [key for key, value in node.config.items() if _is_model(value) and isinstance(key, str)]
    parts = path.split(".")
    for end in range(1, len(parts) + 1):
        if named := [key for key in inner if words(key) and words(key) <= words(".".join(parts[:end]))]:
            return section(node.section(max(named, key=lambda key: len(words(key)))), path, kind)
    return section(node.section("model_config"), path, kind) if "model_config" in inner else (node, kind)


def _is_model(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    return bool(value.get("model_type")) or any(_HEADS.fullmatch(str(key)) for key in value)


def head_count(block: Node, stage: int | None, cross: bool) -> int | None:
    """From the key that says most about this block, such as `decoder_attention_heads`. A tie gives None."""
    settings = {**block.config, **_of_layer(block)}
    place = words(re.sub(r"\.\d+\.[^\d]*$", "", block.path)) | ({"cross"} if cross else set())
    if "sliding" in str(_at(settings.get("layer_types"), block.layer)):
        place |= {"swa"}
    if not place & {"encoder", "decoder"}:
        place |= {"decoder" if block.stack == "decoder" else "encoder", str(block.stack)}
    counts: dict[int, set[int | None]] = {}
    for key, value in settings.items():
        name, by_layer, _ = str(key).partition("_per_layer")
        name = name.removesuffix("_per_stage")
        if value and _HEADS.fullmatch(name) and words(name) <= place:
            index = block.layer if by_layer else stage
            count = _at(value, index) if isinstance(value, list | tuple) else value
            counts.setdefault(len(words(key)), set()).add(count if type(count) is int and count > 0 else None)
    best = counts[max(counts)] if counts else set()
    return best.pop() if len(best) == 1 else None


def describes(block: Node, width: int) -> bool:
    """Whether the section could be this block's own. It is another tower's if it states only other widths."""
    numbers = [value for value in block.config.values() if type(value) is int]
    return block.stream.name != "" or width in numbers or not block.setting("hidden_size|d_model")


def _of_layer(block: Node) -> Json:
    """The settings in which this layer differs from the rest."""
    layers = block.setting("per_layer_config")
    if not isinstance(layers, dict):
        return {}
    own = (value for number, value in layers.items() if (str(number).lstrip("0") or "0") == str(block.layer))
    return next((value for value in own if isinstance(value, dict)), {})


def _at(values: object, index: int | None) -> object:
    """An item of a setting that is a list; None if there is no such item."""
    if isinstance(values, list | tuple) and index is not None and index < len(values):
        return values[index]
    return None
