"""Find a model's lists of transformer layers, and name them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from terrain import Node
from terrain_plugins.adapters.general import names
from terrain_plugins.adapters.general.settings import words

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_NO_MODULE = re.compile(r"^(\d+|weight|bias|experts)$")
_QUERIES = {*names.Q.split("|"), *names.QKV.split("|"), names.LATENT}


@dataclass(frozen=True)
class Stack:
    """`lists` has one list of layers, or one for each stage. `homes` are the modules around, innermost first."""

    name: str
    path: str
    lists: list[Node]
    homes: list[Node]


def attentions(node: Node, depth: int = 3) -> Iterator[tuple[Node, Node]]:
    """Each module of a layer that holds queries, with its parent. Deeper lists of layers are left out."""
    for child in _children(node):
        if _has_queries(child):
            yield child, node
        elif depth > 1:
            yield from attentions(child, depth - 1)


def _children(node: Node) -> list[Node]:
    return [node[name] for name in node.names if not _NO_MODULE.search(name)]


def _has_queries(node: Node) -> bool:
    if _QUERIES.isdisjoint(node.names):  # as for most modules; this spares the slower look-ups
        return False
    fused = len(node[names.QKV].shape) > 1 and re.search("att|qkv", node[names.QKV].path, re.IGNORECASE)
    return bool(fused or len(node[names.Q].shape) > 1 or names.LATENT in node)


def blocks_of(layer: Node) -> list[tuple[Node, Node]]:
    """As `attentions`, and a layer may be nothing but an attention."""
    return [(layer, layer)] if _has_queries(layer) else list(attentions(layer))


def stacks(model: Node) -> list[Stack]:
    """In the order of their names in the file."""
    lists = sorted(_lists(model), key=_pattern)
    groups = {path: list(nodes) for path, nodes in groupby(lists, key=_pattern)}
    found = [Stack("", path, nodes, _homes(model, path, list(groups))) for path, nodes in groups.items()]
    found = [replace(stack, name=_usual_name(stack, model)) for stack in found]
    # Of those that would share a name, the one with the plainest path keeps it.
    plainest = sorted(
        found, key=lambda stack: (len(words(stack.path) - {stack.name, "text"}), len(stack.path))
    )
    keepers = {stack.name: stack for stack in reversed(plainest)}
    return [s if keepers[s.name] is s else replace(s, name=_own_name(s.path, list(groups))) for s in found]


def _lists(node: Node) -> Iterator[Node]:
    if any(map(blocks_of, node)):
        yield node
    else:
        for name in node.names:
            if name not in ("experts", "weight", "bias"):
                yield from _lists(node[name])


def _pattern(node: Node) -> str:
    return _NUMBER.sub("N", node.path)


def _homes(model: Node, path: str, paths: list[str]) -> list[Node]:
    """The modules that hold this stack and no other."""
    parts = path.partition(".N")[0].split(".")
    prefixes = [parts[:end] for end in reversed(range(len(parts)))]
    others = [other.split(".") for other in paths if other != path]
    return [model[".".join(p)] for p in prefixes if not any(other[: len(p)] == p for other in others)]


def _usual_name(stack: Stack, model: Node) -> str:
    said = words(stack.path)
    if model.setting("_class_name") and not said & {"encoder", "decoder"}:
        return "single" if "single" in said else "image"
    for word in ("vision", "audio"):
        if word in said:
            return word
    if "decoder" in said:
        return "decoder"
    if any(names.PATCH in home for home in stack.homes) or (stack.path == "blocks" and names.PATCH in model):
        return "vision"
    if "text_model.encoder" in stack.path or any("embeddings.token_embedding" in h for h in stack.homes):
        return "text"
    if "encoder" in said or any("embeddings" in home for home in stack.homes):
        return "encoder"
    return "decoder" if any(names.TOKEN in home for home in stack.homes) else "encoder"


def _own_name(path: str, paths: list[str]) -> str:
    """The path, without what a task's head puts before all stacks."""
    first = path.partition(".")[0]
    shared = all(other.startswith(f"{first}.") for other in paths)
    parts = path.split(".")[1 if shared else 0 :]
    return ".".join(part for part in parts if part not in ("model", "N")) or path
