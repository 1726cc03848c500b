"""From the nested state that a training script saves to the tensors of its model and of those beside it."""

import re
from collections.abc import Callable, Iterator, Mapping

from terrain import limits
from terrain.checkpoint.tensors import Checkpoint, Tensor
from terrain.errors import TerrainError

type Tree = dict[str, Tree | Tensor]

# Where training checkpoints keep the model, in order of preference.
_NESTS = ("state_dict", "model_state_dict", "model", "module", "net", "network", "weights", "params")
_TRAINING = re.compile(
    r"(^|_)(opt|adamw?|optim|optimi[sz]ers?|sched|schedulers?|scaler|amp|rng|random|callbacks|loops|dataloader"
    r"|history|logs?|metrics|meta|message_hub)(_|\d|$)",
    re.IGNORECASE,
)
_RECORD = re.compile(
    r"(^|_)(loss(es)?|acc\w*|best|scores?|fitness|steps?|epochs?|iter\w*|lr|results?|rng|random"
    r"|val|grad_norm)(_|\d|$)",
    re.IGNORECASE,
)
_TRAINING_STATE = "training state beside the model"


class _OptimiserState(dict[str, Tree | Tensor]):
    """A mapping with the keys that every torch optimiser saves."""


def unnest(content: object, expand: Callable[[object], object] = lambda value: value) -> Checkpoint:
    """The tensors in nested mappings, lists and tuples, under their dotted names.

    The model under `state_dict`, `model` or the like keeps its own names. A module beside it becomes a component,
    as does each module where none has such a name.
    An optimiser's state and the records of a run are set aside.

    Args:
        content: The saved state.
        expand: Called on each value first. It may turn an object into a `Tensor` or into a container. A mapping
            under the empty name adds nothing to its keys, and is taken as it is: so a module's child may be
            called `model`.

    Returns:
        The tensors, with the components and what was set aside.

    Example:
        unnest({"epoch": 3, "model": {"x.weight": tensor}}).tensors  # {"x.weight": tensor}
    """
    found = _Pruner(expand).prune(content, 0)
    tree: Tree = {"weight": found} if isinstance(found, Tensor) else found
    checkpoint = Checkpoint({})
    beside: list[tuple[str, Tree | Tensor]] = []
    while any(isinstance(value, dict) for value in tree.values()):
        tree = _without_training_state(tree, checkpoint)
        if (nest := _nest(tree)) is None:
            break
        beside += [(name, value) for name, value in tree.items() if name != nest]
        tree = tree[nest]  # type: ignore[assignment]
    _add(checkpoint, _flatten(tree, ""))
    checkpoint.components |= {name: name for name, value in tree.items() if name and _is_whole_state(value)}
    stored = {tensor.storage: key for key, tensor in checkpoint.tensors.items()}
    taken = {key.partition(".")[0] for key in checkpoint.tensors}
    for name, value in beside:
        if isinstance(value, Tensor) and "int" in value.dtype and name not in taken:  # such as a picture
            checkpoint.skipped[name] = _TRAINING_STATE
            continue
        while not name or name.partition(".")[0] in taken:
            name = f"other_{name}"
        taken.add(name)
        _add(checkpoint, _flatten(value, name), stored)
        if isinstance(value, dict):
            checkpoint.components[name] = name
    return checkpoint


class _Pruner:
    """Keeps the branches that hold tensors. Each object is visited once, however often it is referred to."""

    def __init__(self, expand: Callable[[object], object]) -> None:
        self.expand = expand
        self.seen: dict[int, tuple[object, Tree | Tensor]] = {}  # holding the object keeps its id its own

    def prune(self, value: object, depth: int) -> Tree | Tensor:
        if value is None or isinstance(value, str | bytes | int | float):
            return {}
        if id(value) not in self.seen:
            limits.check("the depth of its nested containers", depth, limits.NESTING)
            self.seen[id(value)] = value, {}  # which is what a reference back to it finds
            self.seen[id(value)] = value, self._branches(self.expand(value), depth)
        return self.seen[id(value)][1]

    def _branches(self, value: object, depth: int) -> Tree | Tensor:
        if isinstance(value, Tensor):
            return value
        if isinstance(value, list | tuple):
            value = dict(enumerate(value))
        if not isinstance(value, Mapping):
            return {}
        tree: Tree = _OptimiserState() if "param_groups" in value and "state" in value else {}
        for number, (key, inner) in enumerate(value.items()):
            if branch := self.prune(inner, depth + 1):
                name = str(key) if isinstance(key, str | int) else str(number)
                tree[f"{name}_{number}" if name in tree else name] = branch
        return tree


def _nest(tree: Tree) -> str | None:
    """The entry that holds the model, or a lone wrapper around such an entry."""
    groups = {name: value for name, value in tree.items() if isinstance(value, dict)}
    if nest := next((name for name in _NESTS if name in groups), None):
        return nest
    if len(tree) == len(groups) == 1:
        [(name, inner)] = groups.items()
        if name and any(isinstance(inner.get(nest), dict) for nest in _NESTS):
            return name
    return None


def _is_whole_state(value: Tree | Tensor) -> bool:
    """A module or its state dict, and not one level of a tree of parameters, whose names have no dots."""
    if not isinstance(value, dict) or isinstance(value, _OptimiserState):
        return False
    return "" in value or any("." in name and isinstance(inner, Tensor) for name, inner in value.items())


def _without_training_state(tree: Tree, checkpoint: Checkpoint) -> Tree:
    kept: Tree = {}
    for name, value in tree.items():
        if isinstance(tree, _OptimiserState) or _is_optimiser(value):
            rest: Tree | Tensor = {}
        elif isinstance(value, Tensor):
            is_record = _RECORD.search(name) and (len(value.shape) < 2 or value.roundoff is None)
            rest = {} if is_record else value
        elif _TRAINING.search(name) or (_RECORD.search(name) and not _has_matrix(value)):
            rest = _modules(value, {})
        else:
            rest = value
        if rest:
            kept[name] = rest
        if rest is not value:
            checkpoint.skipped[f"the rest of {name}" if rest else name] = _TRAINING_STATE
    return kept


def _has_matrix(tree: Tree) -> bool:
    """Under a name of its own, as a loss with learned class centres has, and not in a list of records."""
    tensors = (inner for name, inner in tree.items() if isinstance(inner, Tensor) and not name.isdigit())
    return any(len(tensor.shape) > 1 and tensor.roundoff for tensor in tensors)


def _is_optimiser(value: Tree | Tensor) -> bool:
    if isinstance(value, _OptimiserState):
        return True
    return isinstance(value, dict) and all(isinstance(inner, _OptimiserState) for inner in value.values())


def _modules(tree: Tree, seen: dict[int, Tree]) -> Tree:
    """What is a module's state, whatever it is filed under: a callback may keep an average of the weights."""
    if isinstance(tree, _OptimiserState):
        return {}
    if any(isinstance(value, Tensor) and name.endswith("weight") for name, value in tree.items()):
        return tree
    if id(tree) not in seen:
        inner = {name: _modules(value, seen) for name, value in tree.items() if isinstance(value, dict)}
        whole = len(inner) == len(tree) and all(inner[name] is tree[name] for name in tree)
        seen[id(tree)] = tree if whole else {name: value for name, value in inner.items() if value}
    return seen[id(tree)]


def _flatten(value: Tree | Tensor, name: str) -> Iterator[tuple[str, Tensor | None]]:
    """None stands for an optimiser's state."""
    limits.check(f"the length of the name {name[:40]}…", len(name), limits.NAME_LENGTH)
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, _OptimiserState):
        yield name, None
    else:
        for part, inner in value.items():
            yield from _flatten(inner, ".".join(filter(None, [name, part])))


def _add(
    checkpoint: Checkpoint, tensors: Iterator[tuple[str, Tensor | None]], stored: Mapping[object, str] = {}
) -> None:
    """`stored` has the key under which a storage is measured already."""
    for count, (key, tensor) in enumerate(tensors, len(checkpoint.tensors) + len(checkpoint.skipped)):
        limits.check("the number of tensors", count, limits.TENSORS)
        if tensor is None:
            checkpoint.skipped[key] = _TRAINING_STATE
        elif key in checkpoint.tensors:
            raise TerrainError(f"two tensors have the name {key}")
        elif tensor.size and tensor.storage in stored:
            checkpoint.skipped[key] = f"another name for {stored[tensor.storage]}"
        else:
            checkpoint.tensors[key] = tensor
