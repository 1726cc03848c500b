"""The steps that lead from a stored tensor to the matrix that is measured."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import EllipsisType
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from terrain.model.sites import Weight

type Values = Any  # a NumPy array, or for arithmetic a torch tensor too
type Key = int | slice | EllipsisType | tuple[int | slice | EllipsisType | None, ...] | None  # in a[…]
type Put = Callable[[Values], Values]  # brings a NumPy array to the device that holds the values


class View(ABC):
    """One step. It is inert and picklable."""

    @abstractmethod
    def __call__(self, values: Values) -> Values: ...

    def shape(self, before: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the result, found without any values."""
        return self(np.broadcast_to(False, before)).shape

    @property
    def by_row(self) -> bool:
        """Each row of the result comes from that row alone, so a block of rows can be read by itself."""
        return False


@dataclass(frozen=True)
class Reshape(View):
    sizes: tuple[int, ...]

    def __call__(self, values: Values) -> Values:
        return values.reshape(self.sizes)


@dataclass(frozen=True)
class Transpose(View):
    axes: tuple[int, ...] = (1, 0)

    def __call__(self, values: Values) -> Values:
        return values.transpose(self.axes)


@dataclass(frozen=True)
class Index(View):
    index: Key

    def __call__(self, values: Values) -> Values:
        return values[self.index]


class Arithmetic(View):
    """A step that changes the values and keeps the shape."""

    @abstractmethod
    def __call__(self, values: Values, put: Put = np.asarray) -> Values: ...

    def shape(self, before: tuple[int, ...]) -> tuple[int, ...]:
        return before


@dataclass(frozen=True)
class Shift(Arithmetic):
    offset: float

    def __call__(self, values: Values, put: Put = np.asarray) -> Values:
        return values + self.offset

    @property
    def by_row(self) -> bool:
        return True


@dataclass(frozen=True)
class Scale(Arithmetic):
    """Multiply each row (axis 0) or column (axis 1) by its gain. A gain that is one head long is repeated."""

    gain: Weight
    axis: int

    def __call__(self, values: Values, put: Put = np.asarray) -> Values:
        gains = np.tile(self.gain.read().ravel(), values.shape[self.axis] // self.gain.size)
        later_axes = values.ndim - self.axis - 1
        return values * put(gains.reshape(-1, *[1] * later_axes))

    @property
    def by_row(self) -> bool:
        return self.axis > 0


@dataclass(frozen=True)
class Centre(Arithmetic):
    """Subtract the mean along an axis: of all of it, or of each run of `group` entries."""

    axis: int
    group: int | None = None

    def __call__(self, values: Values, put: Put = np.asarray) -> Values:
        shape, axis = values.shape, self.axis
        groups = values.reshape(*shape[:axis], -1, self.group or shape[axis], *shape[axis + 1 :])
        return (groups - groups.mean(axis=axis + 1, keepdims=True)).reshape(shape)

    @property
    def by_row(self) -> bool:
        return self.axis > 0


@dataclass(frozen=True, eq=False)
class Move(View):
    """New coordinates along an axis: the old ones at these indices, or this matrix times the old ones."""

    change: np.ndarray
    axis: int

    def __call__(self, values: Values) -> Values:
        if self.change.ndim == 1:
            return np.take(values, self.change, self.axis)
        turned = np.tensordot(self.change.astype(values.dtype), values, (1, self.axis))
        return np.moveaxis(turned, 0, self.axis)

    def shape(self, before: tuple[int, ...]) -> tuple[int, ...]:
        return (*before[: self.axis], len(self.change), *before[self.axis + 1 :])

    @property
    def by_row(self) -> bool:
        return self.axis > 0


@dataclass(frozen=True)
class Times(View):
    """The product with another matrix, or with the diagonal matrix of a vector."""

    other: Weight

    def __call__(self, values: Values) -> Values:
        return values @ self.other.read() if self.other.is_matrix else values * self.other.read()

    def shape(self, before: tuple[int, ...]) -> tuple[int, ...]:
        if before[1:] != self.other.shape[:1]:
            raise ValueError(f"it cannot be multiplied by {self.other.key} {list(self.other.shape)}")
        return before[0], self.other.shape[-1]

    @property
    def by_row(self) -> bool:
        return True


@dataclass(frozen=True)
class Append(View):
    """Put the same further rows under those of each matrix in `[matrices, rows, columns]`."""

    rows: Weight

    def __call__(self, values: Values) -> Values:
        repeated = np.broadcast_to(self.rows.read(), (len(values), *self.rows.shape))
        return np.concatenate([values, repeated], axis=1)

    def shape(self, before: tuple[int, ...]) -> tuple[int, ...]:
        if before[2:] != self.rows.shape[1:]:
            raise ValueError(f"the rows of {self.rows.key} {list(self.rows.shape)} cannot follow its own")
        return before[0], before[1] + self.rows.shape[0], before[2]


def cuts_rows(view: View) -> bool:
    return isinstance(view, Index) and isinstance(view.index, slice)


def through(views: Iterable[View], values: Values) -> Values:
    for view in views:
        values = view(values)
    return values
