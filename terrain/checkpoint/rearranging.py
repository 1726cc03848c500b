"""A tensor whose axes are stored in another order."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from terrain.checkpoint.tensors import Floats, Tensor


@dataclass(frozen=True, eq=False)
class Rearranged(Tensor):
    """A tensor that reads as `stored.reshape(split).transpose(axes).reshape(shape)`."""

    stored: Tensor
    split: tuple[int, ...]
    axes: tuple[int, ...]

    def read(self, rows: slice = slice(None)) -> Floats:
        values = self.stored.read().reshape(self.split).transpose(self.axes)
        return np.ascontiguousarray(values.reshape(self.shape)[rows])

    @property
    def by_rows(self) -> bool:
        return False

    @property
    def parameters(self) -> int:
        return self.stored.parameters

    @property
    def roundoff(self) -> float | None:
        return self.stored.roundoff

    @property
    def storage(self) -> Hashable:
        return self.stored.storage, self.split, self.axes


def rearranged(
    tensor: Tensor, axes: Sequence[int], *, split: Sequence[int] = (), shape: Sequence[int] = ()
) -> Tensor:
    """Describe a tensor with its axes in another order.

    Args:
        tensor: The tensor as it is stored.
        axes: The new order, as for `numpy.transpose`.
        split: A shape to give it before that.
        shape: A shape to give it afterwards.

    Returns:
        A tensor that reads the stored one, whole, and rearranges it.

    Example:
        rearranged(kernel, (3, 2, 0, 1))  # from [h, w, in, out] to [out, in, h, w]
    """
    split = tuple(split) or tensor.shape
    return Rearranged(
        tuple(shape or (split[axis] for axis in axes)), tensor.dtype, tensor, split, tuple(axes)
    )
