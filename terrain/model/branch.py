"""The tree of tensor names that an adapter walks, with the config and the place in the model."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from terrain.aliases import Config, JsonValue
from terrain.model.sites import Weight
from terrain.model.spaces import Space, SpaceKind

type Tree = dict[str | None, Any]  # a name's next part → subtree; None → the Weight of that name


@dataclass
class Context:
    """What all the nodes of one attempt share. `conflicts` collects where config and tensors disagree."""

    heads: Mapping[str | None, int]
    flattened: bool = False
    partial: bool = False
    component: str | None = None
    conflicts: list[str] = field(default_factory=list)
    model_type: str | None = None  # as the whole config states it
    written_for: Collection[str] = ()  # the model types that the adapter declares

    def parts(self, name: str) -> list[str]:
        return (name.replace("_", ".") if self.flattened else name).split(".") if name else []


@dataclass(frozen=True)
class Branch:
    """A module of the checkpoint. Looking up a missing name gives an empty node, which is false.

    A path is dotted, and `a|b` means the first of the two that exists.
    """

    tree: Tree
    config: Config
    context: Context
    path: str = ""
    stack: str | None = None
    layer: int | None = None
    _heads: int | None = None
    _width: str | None = None
    _known: Mapping[int, int] = field(default_factory=dict)
    _previous: Tree | None = field(default=None, repr=False)  # of the layer before
    _stream: Space | None = None

    def __bool__(self) -> bool:
        return bool(self.tree)

    def __getitem__(self, path: str | int) -> Self:
        for option in str(path).split("|"):
            tree = self.tree
            for part in self.context.parts(option):
                tree = tree.get(part, {})
            if tree:
                break
        return self._with(tree=tree, path=f"{self.path}.{option}".strip("."))

    def _with(self, **changes: object) -> Self:
        """As `dataclasses.replace`, which is several times slower. An adapter makes thousands of nodes."""
        node = object.__new__(type(self))
        vars(node).update(vars(self), **changes)
        return node

    def __contains__(self, path: str) -> bool:
        return bool(self[path])

    def __iter__(self) -> Iterator[Self]:
        """The numbered children, in numeric order."""
        return (self[number] for number in self.numbers)

    @property
    def names(self) -> list[str]:
        """The names of the children."""
        return [name for name in self.tree if name]

    @property
    def numbers(self) -> list[int]:
        """The children's names that are numbers, in ascending order."""
        return sorted({int(name) for name in self.tree if name and is_number(name)})

    @property
    def weight(self) -> Weight:
        """The tensor of this name, or else this module's `weight`, which old norms call `gamma`."""
        own = self.tree.get("weight") or self.tree.get("gamma") or {}
        return self.tree.get(None) or own.get(None) or Weight(self.path)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `weight`, or () if there is none."""
        return self.weight.shape if self.weight else ()

    @property
    def partial(self) -> bool:
        """The file is a LoRA, so that any weight may be missing."""
        return self.context.partial

    @property
    def component(self) -> str | None:
        """The model's name within its file, if its keys start with a prefix that some adapter declares."""
        return self.context.component

    # The config

    def section(self, *paths: str) -> Self:
        """This node, reading the first of these dotted sections that the config has, if any."""
        found = (self.setting(path) for path in paths)
        return self._with(config=next((s for s in found if isinstance(s, Mapping)), self.config))

    def setting(self, keys: str, default: JsonValue = None) -> JsonValue:
        """A value of the config, by dotted key."""
        for key in keys.split("|"):
            value: object = self.config
            for part in key.split("."):
                value = value.get(part) if isinstance(value, Mapping) else None
            if value is not None:
                return value
        return default

    def count(self, keys: str) -> int | None:
        """A setting that has to be a positive integer."""
        return self.whole(keys, self.setting(keys))

    def whole(self, name: str, value: object) -> int | None:
        """A setting's value, which has to be a positive integer or None, or the checkpoint is refused."""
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
    def foreign(self) -> bool:
        """The config names a type that the adapter was not written for, so its names may mean other things."""
        stated = [kind for kind in (self.context.model_type, self.setting("model_type")) if kind]
        declared = self.context.written_for
        return bool(stated and declared) and not any(kind in declared for kind in stated)

    @property
    def heads(self) -> int | None:
        """This stack's head count: the user's, or else the config's."""
        given = self.context.heads
        return given.get(self.stack) or given.get(None) or self._heads

    # Places

    def at(self, stack: str | None, layer: int | None = None) -> Self:
        """This node, with the sites made from it placed in a stack and layer."""
        return self._with(stack=stack, layer=layer)

    @property
    def stream(self) -> Space:
        """The residual stream that the sites made from this node read and write: by default, its stack's."""
        return self._stream or Space("residual", self.stack)

    def on(self, stream: Space) -> Self:
        """This node on another stream, for a stack that has several or that shares one."""
        return self._with(_stream=stream)

    def space(self, kind: SpaceKind, name: str = "") -> Space:
        """A space of this node's layer."""
        return Space(kind, self.stack, self.layer, name)

    def layers(
        self,
        stack: str,
        path: str,
        *,
        heads: str = "num_attention_heads",
        width: str = "hidden_size",
        depth: str = "num_hidden_layers",
        known: Mapping[tuple[int, int], int] | None = None,
    ) -> Iterator[Self]:
        """The numbered modules under `path`, as the layers of a stack.

        `heads`, `width` and `depth` name config keys. `known` has the head counts of published models by
        (width, depth), for files without a config.
        """
        if numbers := self[path].numbers:
            if not self.context.partial:
                self.expect(depth, len(numbers))
            published = known if known and not self.foreign else {}
            by_width = {w: count for (w, d), count in published.items() if d == len(numbers)}
            parent, count = self[path]._with(_width=width, _known=by_width), self.count(heads)
            for number in numbers:
                pruned = self.setting(f"pruned_heads.{number}")
                left = count - len(pruned) if count and isinstance(pruned, list) else count
                layer, previous = parent[number].at(stack, number), parent[number - 1].tree
                yield layer._with(_heads=self.whole(heads, left), _previous=previous if number else None)


def is_number(part: str) -> bool:
    return part.isascii() and part.isdigit() and len(part) < 7
