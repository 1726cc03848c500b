"""An update for a base that fuses, splits or orders its weights in another way than the LoRA's model did."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from terrain.checkpoint.lora import Update
from terrain.checkpoint.tensors import Floats, Tensor
from terrain.model.sites import Weight
from terrain.model.views import Arithmetic, Index, View, through


@dataclass(frozen=True, eq=False)
class Piecewise(Update):
    """Each piece is a view of the base's tensor, and the view of an update that is added there."""

    pieces: tuple[tuple[Weight, Weight], ...] = field(repr=False)  # there may be one for each expert

    def read(self, rows: slice = slice(None)) -> Floats:
        start, shape = self.span(rows)
        values = np.zeros(shape, np.float32)
        for target, change in self.pieces:
            views = [view for view in target.views if not isinstance(view, Arithmetic)]
            if (span := target.row_span) is not None:
                first, last = max(span.start, start), min(span.stop, start + shape[0])
                if first < last:
                    part = change.read(slice(first - span.start, last - span.start))
                    values[first - start : last - start] += part.reshape(-1, *shape[1:])
            elif views and isinstance(views[0], Index) and isinstance(expert := views[0].index, int):
                if 0 <= (row := expert % self.shape[0] - start) < shape[0]:
                    values[row] += _scattered(change, self.shape[1:], views[1:])
            else:
                values += _scattered(change, self.shape, views)[rows]
        return values

    @property
    def parts(self) -> list[Tensor]:
        return [change.stored for _, change in self.pieces]


def _scattered(change: Weight, shape: tuple[int, ...], views: Sequence[View]) -> Floats:
    """Zeros of this shape, with the change at the places that the views pick."""
    places = through(views, np.arange(math.prod(shape)).reshape(shape))
    values = np.zeros(math.prod(shape), np.float32)
    values[places.ravel()] = change.read().ravel()
    return values.reshape(shape)
