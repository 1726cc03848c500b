"""What a weight reads and writes, and the norms on either side of it."""

from __future__ import annotations  # or `inspect.signature` fails on the names under TYPE_CHECKING

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypedDict

from terrain.model.views import Arithmetic, Centre, Scale

if TYPE_CHECKING:
    from terrain.model.sites import Weight

SpaceKind = Literal[
    "residual", "neurons", "head", "tokens", "positions", "pixels", "channels", "latent", "context"
]


@dataclass(frozen=True)
class Space:
    """A set of coordinates in one model. Weights that name an equal space share its order and its basis.

    `context` is what cross-attention reads from outside the model. `name` tells apart the spaces of one kind
    in one place, such as the neurons of two experts.

    Example:
        weight.wiring.writes.kind == "residual"
    """

    kind: SpaceKind
    stack: str | None = None
    layer: int | None = None
    name: str = ""

    def __str__(self) -> str:
        parts = (self.stack, self.layer, self.name or None, self.kind)
        return " ".join(str(part) for part in parts if part is not None)


@dataclass(frozen=True)
class Norm:
    """Subtract the mean if `centred`, divide by the rms if `divides`, and multiply by `gain + offset`.

    `Norm()` does nothing, and a layer scale has only a gain. `on_stream` marks a norm that stands after a
    block, so that its result replaces the residual stream; any other feeds one block and leaves the stream.

    Example:
        gain = np.asarray(site.norm.factor)
    """

    gain: Weight | None = None
    centred: bool = False
    divides: bool = False
    offset: float = 0.0
    on_stream: bool = False

    @property
    def factor(self) -> Weight | None:
        """What the model multiplies by."""
        return self.gain + self.offset if self.gain and self.offset else self.gain


@dataclass(frozen=True)
class Wiring:
    """Where a weight stands in its model. None means that the adapter does not say.

    `before` is the norm whose result the weight reads, and `after` one that acts on what it writes. A
    `lookup` table has a row for each item that it reads; any other matrix has a column. `centred` says that
    whatever reads the result subtracts its mean first. A norm's gain or a bias only `writes` its space.
    `folded` says that the weight's values hold both norms already.

    Example:
        rows, columns = weight.wiring.axes
    """

    reads: Space | None = None
    writes: Space | None = None
    before: Norm | None = None
    after: Norm = Norm()
    lookup: bool = False
    centred: bool = False
    folded: bool = False

    @property
    def gains(self) -> list[Weight]:
        """Those of the norms on both sides."""
        return [norm.gain for norm in (self.before, self.after) if norm and norm.gain]

    @property
    def axes(self) -> tuple[Space | None, Space | None]:
        """The spaces of the rows and of the columns."""
        return (self.reads, self.writes) if self.lookup else (self.writes, self.reads)

    def folding(self) -> Iterator[Arithmetic]:
        """The steps that move the norms' gains and centring into the matrix. There are none if unknown."""
        if self.before is None or self.folded:
            return
        reading, writing = (0, 1) if self.lookup else (1, 0)
        if gain := self.before.factor:
            yield Scale(gain, reading)
        if self.before.centred:
            yield Centre(reading)
        gain = self.after.factor
        if self.after.centred:
            yield Centre(writing, gain.shape[-1] if gain else None)
        if gain:
            yield Scale(gain, writing)
        if self.centred:
            yield Centre(writing)


class WiringFields(TypedDict, total=False):
    """The keyword arguments of `Weight.wired` and `Site.wire`."""

    reads: Space | None
    writes: Space | None
    before: Norm | None
    after: Norm
    lookup: bool
    centred: bool
    folded: bool
