"""Updates to the weights of a base model, and the weights that they make."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from terrain.checkpoint.tensors import Checkpoint, Floats, Tensor
from terrain.errors import TerrainError

_PLAIN = ("float32", "float16", "bfloat16")
_LEEWAY = 2.0**-20  # a few roundings in float32, whose order differs between libraries


@dataclass(frozen=True, eq=False)
class Update(Tensor):
    """A change to one weight of a base model. `read` gives what it adds.

    An update that is not a sum, such as DoRA, defines `applied` and `needs_base`.

    Example:
        @dataclass(frozen=True, eq=False)
        class Outer(Update):
            left: Tensor
            right: Tensor

            def read(self, rows=slice(None)):
                return np.outer(self.left.read(rows), self.right.read())
    """

    @property
    def needs_base(self) -> str | None:
        """The name of the method, if what it adds depends on the weight, so that it cannot be read alone."""
        return None

    @property
    def replaces(self) -> bool:
        """Whether the weight has the update's shape afterwards, as a table that has gained rows does."""
        return False

    @property
    def leeway(self) -> float:
        return _LEEWAY

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether a weight of this shape can take it. A kernel's axes may be flattened in either."""
        if len(self.shape) != len(shape) and 2 in (len(self.shape), len(shape)):
            return self.shape[:1] == shape[:1] and self.size == np.prod(shape)
        return self.shape == shape

    def added(self, rows: slice) -> Floats:
        """As `read`, in the precision in which the library that wrote it would merge it."""
        return self.read(rows)

    def applied(self, weight: Tensor) -> Tensor:
        """The weight after the update."""
        return Merged(weight.shape, "float32" if weight.dtype in _PLAIN else weight.dtype, weight, self)

    def apply(self, checkpoint: Checkpoint, key: str, twins: Collection[str] = ()) -> None:
        """Update a checkpoint's tensor in place, and with it the `twins` that are tied to it."""
        weight = checkpoint.tensors[key]
        if not self.fits(weight.shape):
            raise TerrainError(
                f"its update of {key} is {list(self.shape)}, and that weight is {list(weight.shape)}"
            )
        checkpoint.tensors |= dict.fromkeys([key, *twins], self.applied(weight))


@dataclass(frozen=True, eq=False)
class Merged(Tensor):
    """A weight plus an update. The sum is not rounded to the weight's type, which would lose small updates."""

    weight: Tensor
    update: Update

    def read(self, rows: slice = slice(None)) -> Floats:
        values = self.weight.read(rows)
        return values + self.update.added(rows).reshape(values.shape).astype(values.dtype, copy=False)

    @property
    def roundoff(self) -> float | None:
        return self.weight.roundoff

    @property
    def leeway(self) -> float:
        return _LEEWAY


@dataclass(frozen=True, eq=False)
class LowRankTensor(Update):
    """`scale · up @ down`, or its transpose if `flipped`. Metrics measure it without forming it at full size.

    `module` names the updated module in one way for all the layouts of a model, so that layers can be paired.

    Example:
        LowRankTensor((up.shape[0], down.shape[1]), down.dtype, up, down, scale=alpha / rank)
    """

    up: Tensor
    down: Tensor
    scale: float
    flipped: bool = False
    module: str = ""

    def factors(self) -> tuple[Floats, Floats]:
        """Two matrices in float64 whose product it is."""
        left, right = self._unscaled()
        return self.scale * left.astype(np.float64), right.astype(np.float64)

    def read(self, rows: slice = slice(None)) -> Floats:
        left, right = self.factors()
        return (left[rows] @ right).reshape(self.span(rows)[1])

    def added(self, rows: slice) -> Floats:
        left, right = self._unscaled()
        return (left[rows] @ right * self.scale).reshape(self.span(rows)[1])

    @property
    def parameters(self) -> int:
        return self.up.size + self.down.size

    def _unscaled(self) -> tuple[Floats, Floats]:
        rank = self.down.shape[0]
        up, down = self.up.read().reshape(-1, rank), self.down.read().reshape(rank, -1)
        return (down.T, up.T) if self.flipped else (up, down)
