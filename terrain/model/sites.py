"""The places of weights in a model: their addresses, and the sites that group them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple, Unpack

from terrain.model.spaces import Norm, WiringFields
from terrain.model.weights import UNFOLDED as UNFOLDED
from terrain.model.weights import Mismatch as Mismatch
from terrain.model.weights import Weight as Weight

KINDS = ("attention", "cross_attention", "mlp", "conv", "embedding", "other")


class Incomplete(Mismatch):
    """A block lacks a weight that it cannot work without."""


class Address(NamedTuple):
    """A weight's place, which is the same whatever layout the file has.

    Example:
        terrain.Address(None, "encoder", "attention", 3, "q")
    """

    component: str | None
    stack: str | None
    kind: str
    layer: int | None
    role: str
    expert: int | None = None

    def __str__(self) -> str:
        expert = None if self.expert is None else f"expert {self.expert}"
        kind = None if self.kind == "other" else self.kind
        parts = (self.component, self.stack, self.layer, kind, self.role, expert)
        return " ".join(str(part) for part in parts if part is not None)


@dataclass(frozen=True)
class Site:
    """Weights of one kind in one layer, by role. Each is `[out, in, *kernel]`, or a vector.

    A site with a `skip` reason is accounted for and not measured. `heads_inferred` says that neither the user,
    the config nor the shapes gave the head count: it is that of the published model which the file resembles.
    At the ends of a stack, `table` turns tokens into its stream and `unembedding` turns that into logits. They
    are there even if they are tied or shared, and so have no role here.

    Example:
        [site.heads for site in terrain.inspect("t5-small").layout.sites if site.is_block]
    """

    stack: str | None
    kind: str
    layer: int | None
    weights: dict[str, Weight]
    expert: int | None = None
    heads: int | None = None
    component: str | None = None
    skip: str | None = None
    heads_inferred: bool = False
    table: Weight | None = None
    unembedding: Weight | None = None

    def address(self, role: str) -> Address:
        """The place of the weight with this role."""
        return Address(self.component, self.stack, self.kind, self.layer, role, self.expert)

    def items(self) -> Iterator[tuple[Address, Weight]]:
        """Each weight, after its address."""
        return ((self.address(role), weight) for role, weight in self.weights.items())

    def wire(self, role: str, **changes: Unpack[WiringFields]) -> Site:
        """This site, with these fields of one weight's `Wiring` set. A role that is absent is left so."""
        if role not in self.weights:
            return self
        return replace(self, weights=self.weights | {role: self.weights[role].wired(**changes)})

    @property
    def norm(self) -> Norm | None:
        """The norm that acts on the site's input from the residual stream; None if it is unknown."""
        wirings = (weight.wiring for weight in self.weights.values())
        return next((w.before for w in wirings if w.reads and w.reads.kind in ("residual", "channels")), None)

    @property
    def module(self) -> str:
        """The name of the innermost module that holds all of the site's tensors."""
        levels = zip(*(weight.module.split(".") for weight in self.weights.values()), strict=False)
        return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))

    @property
    def is_block(self) -> bool:
        """An attention block with all four projections."""
        return self.kind.endswith("attention") and self.weights.keys() >= set("qkvo")

    @property
    def head_size(self) -> int | None:
        """The rows of Q that one head has; None unless this is an attention block with a known head count."""
        return self.weights["q"].shape[0] // self.heads if self.heads and self.is_block else None

    @property
    def kv_heads(self) -> int | None:
        """The number of heads of K and V, which is less than `heads` where queries share them."""
        return self.weights["k"].shape[0] // self.head_size if self.head_size else None
