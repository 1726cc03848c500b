"""Put a layer's norms in their places around its attention and its MLP."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, get_args

from terrain.model.sites import Site, Weight
from terrain.model.spaces import Norm, Space

# LayerNorm or RMSNorm. With "+1", the model adds 1 to the stored gain.
NormKind = Literal["layer", "rms", "layer+1", "rms+1"]
Gains = Mapping[str, Weight | None]  # by role: None for a norm without a gain, and false for a missing one

# By the kind of block, in the order in which they run: the roles of its own norm, and of those on its result.
OWN = {
    "attention": ("norm1", "attention_norm"),
    "cross_attention": ("cross_attention_norm",),
    "mlp": ("norm2", "mlp_norm"),
}
_ON_RESULT = {"attention": "post_norm1", "mlp": "post_norm2"}
_SCALES = {"attention": "scale1", "mlp": "scale2"}
_ON_HEADS = {"q": "q_norm", "k": "k_norm"}
ON_STREAM = {*(role for roles in OWN.values() for role in roles), *_ON_RESULT.values(), *_SCALES.values()}
ROLES = ON_STREAM | set(_ON_HEADS.values())


def norm_of(kind: NormKind | None, gain: Weight | None, on_stream: bool = False) -> Norm | None:
    """None if the kind is unknown, or the file lacks the gain."""
    if kind not in (None, *get_args(NormKind)):
        raise ValueError(f"a norm is one of {', '.join(get_args(NormKind))}, not {kind!r}")
    missing = gain is not None and not gain
    if kind is None or missing:
        return None
    return Norm(gain, kind.startswith("layer"), True, float(kind.endswith("+1")), on_stream)


def between(weight: Weight, before: Norm | None, after: Norm | None, centred: bool = False) -> Weight:
    """The weight with these norms on its two sides. If either is unknown or does not fit, it cannot be folded."""
    if before is None or after is None or not weight.is_matrix:
        return weight
    rows, columns = weight.shape[:2]
    written, read = (columns, rows) if weight.wiring.lookup else (rows, columns)
    if (before.gain and before.gain.size != read) or (after.gain and written % after.gain.size):
        return weight
    return weight.wired(before=before, after=after, centred=centred)


@dataclass(frozen=True)
class Layer:
    """The norms of one layer. `memory` is the other stream that its cross-attention reads, with its last norm."""

    kind: NormKind | None
    stream: Space
    gains: Gains
    memory: tuple[Space, Norm | None] | None = None

    def __post_init__(self) -> None:
        if strays := self.gains.keys() - ROLES:
            raise TypeError(f"a layer has no norm {min(strays)}; choose from {', '.join(sorted(ROLES))}")

    def own(self, block: str, on_stream: bool = False) -> Norm | None:
        """The norm that belongs to a kind of block."""
        role = next((role for role in OWN[block] if role in self.gains), None)
        return norm_of(self.kind, self.gains[role], on_stream) if role else None

    def connect(self, sites: Iterable[Site], inputs: Mapping[str, Norm | None]) -> Iterator[Site]:
        """The sites with their norms, given the one that feeds each kind of block."""
        for site in sites:
            if self.kind and site.kind in inputs:
                wired = {role: self._connect(site, role, inputs[site.kind]) for role in site.weights}
                site = replace(site, weights=wired)
            yield site

    def _connect(self, site: Site, role: str, feeding: Norm | None) -> Weight:
        weight = site.weights[role]
        if weight.wiring.before is not None:  # the adapter has said so itself
            return weight
        if weight.wiring.writes == self.stream:
            centred = str(self.kind).startswith("layer")
            return between(weight, Norm(), self._on_result(site.kind), centred) if feeding else weight
        if weight.wiring.reads == self.stream:
            on_heads = _ON_HEADS.get(role) if site.kind == "attention" else None
            return between(weight, feeding, self._optional(on_heads))
        if weight.wiring.reads and weight.wiring.reads.kind == "context":
            source, last = self.memory or (weight.wiring.reads, Norm())
            return between(weight.wired(reads=source), last, Norm())
        return weight

    def _optional(self, role: str | None) -> Norm | None:
        """A norm that only some models of a family have."""
        if role is None or role not in self.gains:
            return Norm()
        gain = self.gains[role]
        missing = gain is not None and not gain
        return Norm() if missing else norm_of(self.kind, gain)

    def _on_result(self, block: str) -> Norm | None:
        norm, scale = self._optional(_ON_RESULT.get(block)), self.gains.get(_SCALES.get(block, ""))
        if not scale:
            return norm
        return Norm(scale) if norm == Norm() else None  # one `Norm` cannot hold both a norm and a scale
