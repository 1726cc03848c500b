"""The tree of tensor names that an adapter walks, and the sites that it makes from it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from terrain.model.sites import Mismatch, Site, Weight

Tree: TypeAlias = dict[str | None, Any]  # a name's next part → subtree; None → the Weight of that name
Part: TypeAlias = "str | Node | Weight"


@dataclass
class Context:
    """What all the nodes of one attempt share. `conflicts` collects where config and tensors disagree."""

    heads: Mapping[str | None, int]
    flattened: bool = False
    partial: bool = False
    component: str | None = None
    conflicts: list[str] = field(default_factory=list)

    def parts(self, name: str) -> list[str]:
        return (name.replace("_", ".") if self.flattened else name).split(".") if name else []


@dataclass(frozen=True)
class Node:
    """A module of the checkpoint. Looking up a missing name gives an empty node, which is false.

    A path is dotted, and `a|b` means the first of the two that exists.
    """

    tree: Tree
    config: Mapping[str, Any]
    context: Context
    path: str = ""
    stack: str | None = None
    layer: int | None = None
    _heads: int | None = None
    _width: str | None = None
    _known: Mapping[int, int] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.tree)

    def __getitem__(self, path: str | int) -> "Node":
        for option in str(path).split("|"):
            tree = self.tree
            for part in self.context.parts(option):
                tree = tree.get(part, {})
            if tree:
                break
        return replace(self, tree=tree, path=f"{self.path}.{option}".strip("."))

    def __contains__(self, path: str) -> bool:
        return bool(self[path])

    def __iter__(self) -> Iterator["Node"]:
        """The numbered children, in numeric order."""
        return (self[number] for number in self.numbers)

    @property
    def numbers(self) -> list[int]:
        return sorted({int(name) for name in self.tree if name and is_number(name)})

    @property
    def weight(self) -> Weight:
        """The tensor of this name, or else this module's `weight`, which old norms call `gamma`."""
        own = self.tree.get("weight") or self.tree.get("gamma") or {}
        return self.tree.get(None) or own.get(None) or Weight(self.path)

    @property
    def partial(self) -> bool:
        """The file is a LoRA, so that any weight may be missing."""
        return self.context.partial

    @property
    def component(self) -> str | None:
        """The model's name within its file, if its keys start with a prefix that some adapter declares."""
        return self.context.component

    # The config

    def section(self, *paths: str) -> "Node":
        """This node, reading the first of these dotted sections that the config has, if any."""
        found = (self.setting(path) for path in paths)
        return replace(self, config=next((s for s in found if isinstance(s, Mapping)), self.config))

    def setting(self, keys: str, default: Any = None) -> Any:
        """A value of the config, by dotted key."""
        for key in keys.split("|"):
            value: Any = self.config
            for part in key.split("."):
                value = value.get(part) if isinstance(value, Mapping) else None
            if value is not None:
                return value
        return default

    def count(self, keys: str) -> int | None:
        """A setting that has to be a positive integer."""
        return self.whole(keys, self.setting(keys))

    def whole(self, name: str, value: Any) -> int | None:
        if value is None or (type(value) is int and value > 0):
            return value
        self.context.conflicts.append(f"the config's {name} should be a positive integer, not {value!r:.40}")
        return None

    def expect(self, keys: str, actual: int) -> None:
        """Have the checkpoint refused if the config states another number than the tensors show."""
        if (stated := self.count(keys)) not in (None, actual):
            name = next(key for key in keys.split("|") if self.setting(key) is not None)
            self.context.conflicts.append(f"the config's {name} is {stated}, but the tensors have {actual}")

    @property
    def heads(self) -> int | None:
        """This stack's head count: the user's, or else the config's."""
        given = self.context.heads
        return given.get(self.stack) or given.get(None) or self._heads

    # Places

    def at(self, stack: str | None, layer: int | None = None) -> "Node":
        """This node, with the sites made from it placed in a stack and layer."""
        return replace(self, stack=stack, layer=layer)

    def layers(
        self,
        stack: str,
        path: str,
        *,
        heads: str = "num_attention_heads",
        width: str = "hidden_size",
        depth: str = "num_hidden_layers",
        known: Mapping[tuple[int, int], int] | None = None,
    ) -> Iterator["Node"]:
        """The numbered modules under `path`, as the layers of a stack.

        `heads`, `width` and `depth` name config keys. `known` has the head counts of published models by
        (width, depth), for files without a config.
        """
        if numbers := self[path].numbers:
            if not self.context.partial:
                self.expect(depth, len(numbers))
            by_width = {w: count for (w, d), count in (known or {}).items() if d == len(numbers)}
            parent, count = replace(self[path], _width=width, _known=by_width), self.count(heads)
            for number in numbers:
                pruned = self.setting(f"pruned_heads.{number}")
                left = count - len(pruned) if count and isinstance(pruned, list) else count
                yield replace(parent[number].at(stack, number), _heads=self.whole(heads, left))

    # Sites

    def attention(
        self, q: Part, k: Part, v: Part, o: Part, *, heads: int | None = None, cross: bool = False
    ) -> Site:
        """An attention block. `heads` counts only if neither the user nor `layers` gave a number."""
        site = self._site("cross_attention" if cross else "attention", {"q": q, "k": k, "v": v, "o": o})
        if any(len(weight.shape) != 2 for weight in site.weights.values()):
            raise Mismatch(f"the attention weights in {self.path} are not all matrices")
        if not site.is_block:
            if site.weights and not self.context.partial:
                raise Mismatch(f"{self.path} has only {', '.join(site.weights)} of q, k, v and o")
            return site
        (rows, width), (k_rows, _), (v_rows, _), (_, o_columns) = (w.shape for w in site.weights.values())
        if rows % k_rows or o_columns != v_rows * (rows // k_rows):
            shapes = ", ".join(f"{role} {list(weight.shape)}" for role, weight in site.weights.items())
            raise Mismatch(f"the attention weights in {self.path} do not fit together: {shapes}")
        if self._width:
            self.expect(self._width, width)
        heads = self.heads or heads or self._known.get(width)
        if heads and (rows % heads or k_rows % (rows // heads) or o_columns % heads):
            self.context.conflicts.append(f"{heads} heads do not divide the {rows} query rows of {self.path}")
            heads = None
        return replace(site, heads=heads)

    def projections(self, **roles: Part) -> Site:
        """Attention weights outside a block of q, k, v and o, such as a gate. They are measured one by one."""
        return self._site("attention", roles)

    def mlp(self, expert: int | None = None, **roles: Part) -> Site:
        """Feed-forward weights: `up`, `down`, and `gate` where the MLP is gated."""
        return replace(self._site("mlp", roles), expert=expert)

    def conv(self, **roles: Part) -> Site:
        """Convolutions, each `[out, in, *kernel]`."""
        return self._site("conv", roles)

    def embedding(self, **roles: Part) -> Site:
        """Tables with a row for each item: `token`, `position`, `head` and the like."""
        return self._site("embedding", roles)

    def other(self, **roles: Part) -> Site:
        """Any other matrix, or a norm, that should have the same address in every layout."""
        return self._site("other", roles)

    def skip(self, reason: str, *parts: Part) -> Site:
        """Tensors that are not weights, such as a causal mask."""
        return replace(self._site("other", {str(i): part for i, part in enumerate(parts)}), skip=reason)

    def _site(self, kind: str, roles: Mapping[str, Part]) -> Site:
        weights = {}
        for role, part in roles.items():
            found = self[part] if isinstance(part, str) else part
            if weight := found.weight if isinstance(found, Node) else found:
                if not weight.size:
                    raise Mismatch(f"the view of {weight.key} is empty")
                weight = weight if kind == "conv" else weight.squeeze()
                one_row = kind in ("embedding", "other") and weight.is_matrix and weight.shape[0] == 1
                weights[role] = weight.reshape(-1) if one_row else weight
        return Site(self.stack, kind, self.layer, weights)


def is_number(part: str) -> bool:
    return part.isascii() and part.isdigit() and len(part) < 7
