"""A weight: an inert, picklable view of a stored tensor, which reads only the rows that are asked for."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Unpack

import numpy as np
from numpy.typing import DTypeLike

from terrain.checkpoint.tensors import FileTensor, Floats, Tensor
from terrain.errors import TerrainError
from terrain.model.spaces import Space, Wiring, WiringFields
from terrain.model.views import (
    Append,
    Index,
    Key,
    Move,
    Reshape,
    Shift,
    Times,
    Transpose,
    View,
    cuts_rows,
    through,
)
from terrain.sources.ranges import Span

UNFOLDED = "its adapter names no fixed norm for it"


class Mismatch(Exception):
    """The tensors are not laid out as this adapter expects.

    Example:
        raise terrain.Mismatch("the gate has another width than the MLP")
    """


@dataclass(frozen=True)
class Weight:
    """A view of a stored tensor. An absent weight is false, and so is every view of it.

    `np.asarray(weight)` reads its values. A `note` goes into every row that measures it.

    Example:
        q, k, v = layer["qkv"].weight.split(3)
    """

    key: str
    tensor: Tensor | None = None
    views: tuple[View, ...] = ()
    wiring: Wiring = Wiring()  # noqa: RUF009  (it is frozen)
    note: str | None = None

    def __bool__(self) -> bool:
        return self.tensor is not None

    @property
    def stored(self) -> Tensor:
        """The tensor that it is a view of. An absent weight raises `Mismatch`."""
        if self.tensor is None:
            raise Mismatch(f"there is no tensor {self.key}")
        return self.tensor

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of the view, found without reading any values."""
        shape = self.stored.shape
        try:
            for view in self.views:
                shape = view.shape(shape)
        except (ValueError, IndexError, TypeError) as error:
            raise Mismatch(f"{self.key} {list(self.stored.shape)} does not fit its view: {error}") from error
        return shape

    @property
    def module(self) -> str:
        """The name of the module that holds the tensor."""
        return self.key.rpartition(".")[0]

    @property
    def size(self) -> int:
        """The number of values in the view."""
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        """Whether it has two axes or more, as a convolution has too."""
        return len(self.shape) > 1

    def reshape(self, *shape: int) -> Weight:
        """The view in another shape, as in NumPy."""
        return self._then(Reshape(shape))

    def transpose(self, *axes: int) -> Weight:
        """The view with its axes in this order, as in NumPy."""
        return self._then(Transpose(axes))

    @property
    def T(self) -> Weight:
        """The transpose, for a matrix that is stored as `[in, out]`."""
        return self.transpose(1, 0)

    def __getitem__(self, index: Key) -> Weight:
        return self._then(Index(index))

    def __add__(self, offset: float) -> Weight:
        """For a norm whose gain is stored less a constant."""
        return self._then(Shift(float(offset)))

    def __sub__(self, offset: float) -> Weight:
        """For a norm whose gain is stored with a constant added."""
        return self._then(Shift(-float(offset)))

    def __matmul__(self, other: Weight) -> Weight:
        """For a matrix that is stored as factors. A vector counts as a diagonal matrix."""
        return self._then(Times(other))

    def followed_by(self, rows: Weight) -> Weight:
        """Of `[heads, rows, columns]`: each head's own rows, and then these, which all heads share."""
        return self._then(Append(rows))

    @property
    def is_product(self) -> bool:
        """It is made of several tensors. Those have roles of their own."""
        return any(isinstance(view, Times) for view in self.views)

    def split(self, parts: int | Sequence[int]) -> list[Weight]:
        """Blocks of rows: a number of equal ones, or their sizes."""
        if not self:
            return [self] * (parts if isinstance(parts, int) else len(parts))
        rows = self.shape[0] if self.shape else 0
        sizes = [rows // parts] * parts if isinstance(parts, int) else parts
        if sum(sizes) != rows:
            raise Mismatch(f"the {rows} rows of {self.key} do not split into {parts}")
        return [self[stop - size : stop] for size, stop in zip(sizes, accumulate(sizes), strict=True)]

    def squeeze(self) -> Weight:
        """Without the unit axes of a 1×1 kernel or of a batch dimension."""
        if not self or len(self.shape) <= 2:
            return self
        if math.prod(self.shape[2:]) == 1:
            return self.reshape(*self.shape[:2])
        return self.reshape(*(n for n in self.shape if n != 1))

    def wired(self, **changes: Unpack[WiringFields]) -> Weight:
        """This weight, with these fields of its `Wiring` set. Any further view forgets them."""
        return Weight(self.key, self.tensor, self.views, replace(self.wiring, **changes), self.note)

    @property
    def foldable(self) -> bool:
        """Whether the adapter has said which norms stand on its two sides."""
        return self.wiring.before is not None

    @property
    def folded(self) -> Weight:
        """With the gains of its norms multiplied in, and centred where they centre.

        It maps the normalised input to what the model uses, so it does not depend on how a file shares the
        scale between a gain and a matrix. A vector is returned as it is.
        """
        if not self.is_matrix:
            return self
        if not self.foldable:
            raise TerrainError(f"{self.key} cannot be folded: {UNFOLDED}")
        return replace(self, views=(*self.views, *self.wiring.folding())).wired(folded=True)

    def moved(self, space: Space, change: np.ndarray) -> Weight:
        """This weight after a change of coordinates in one space, on whichever of its sides face that.

        Args:
            space: A weight that neither reads nor writes it is returned as it is.
            change: Indices, so that the new coordinate i is the old `change[i]`, or an orthogonal matrix R,
                so that x becomes R·x. Gains do not turn with a matrix: rotate `folded` weights.

        Example:
            `up.moved(neurons, order)` and `down.moved(neurons, order)` compute what `up` and `down` did.
        """
        sides = self.wiring.axes if self.is_matrix else (self.wiring.writes,)
        steps = tuple(Move(change, axis) for axis, side in enumerate(sides) if side == space)
        before, after = self.wiring.before, self.wiring.after
        if before and before.gain and self.wiring.reads == space:
            before = replace(before, gain=before.gain._then(Move(change, 0)))
        if after.gain and after.gain.size == len(change) and self.wiring.writes == space:
            after = replace(after, gain=after.gain._then(Move(change, 0)))
        if change.ndim == 2 and (before, after) != (self.wiring.before, self.wiring.after):
            if self.wiring.folded:
                return replace(self, views=self.views + steps)
            raise TerrainError(f"{self.key} has a norm's gain on that side: rotate its `folded` view")
        return replace(self, views=self.views + steps).wired(before=before, after=after)

    def read(self, rows: slice = slice(None)) -> Floats:
        """A range of the view's rows. As little of the tensor is read as the view allows."""
        if (span := self.row_span) is not None:
            wanted = span[rows]
            return self.stored.read(slice(wanted.start, wanted.stop))
        if self.views and self.views[-1].by_row:
            return self.views[-1](replace(self, views=self.views[:-1]).read(rows))
        if self.views and isinstance(first := self.views[0], Index) and isinstance(first.index, int):
            row = range(self.stored.shape[0])[first.index]
            values = through(self.views[1:], self.stored.read(slice(row, row + 1))[0])
        else:
            values = through(self.views, self.stored.read())
        return np.array(np.atleast_1d(values)[rows], order="C", copy=None)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Floats:
        # A copy, since a module's own memory must not change with what is done to the array.
        return np.array(self.read(), dtype)

    @cached_property
    def row_span(self) -> range | None:
        """The stored rows, if the view is just a run of them."""
        if not self.stored.shape or not all(map(cuts_rows, self.views)):
            return None
        span = through(self.views, range(self.stored.shape[0]))
        return span if span.step == 1 else None

    @property
    def streams(self) -> bool:
        """Whether a block of rows can be read without the others."""
        if self.views and self.views[-1].by_row:
            return replace(self, views=self.views[:-1]).streams
        return self.row_span is not None and self.stored.by_rows

    def spans(self) -> Iterable[Span]:
        """The bytes that `read` needs, where those are known before it runs."""
        stored, first = self.stored, self.views[0] if self.views else None
        if isinstance(stored, FileTensor):
            if (rows := self.row_span) is not None:
                return stored.spans(slice(rows.start, rows.stop))
            if self.views and self.views[-1].by_row:
                return replace(self, views=self.views[:-1]).spans()
            if isinstance(first, Index) and isinstance(first.index, int):
                row = range(stored.shape[0])[first.index]
                return stored.spans(slice(row, row + 1))
        elif isinstance(first, Index):
            return ()  # such as one expert of a quantised stack, which its decoder reads alone
        return stored.spans()

    def rows_of(self, bias: Weight) -> Weight | None:
        """A bias under this view's choice and order of rows; None if the view is not of that kind."""
        cuts = [view for view in self.views if not isinstance(view, Reshape) and view != Transpose()]
        shapes = [view.sizes for view in self.views if isinstance(view, Reshape)]
        if any(len(sizes) > 1 and sizes[-1] == -1 for sizes in shapes):  # it fits one column as well as many
            views = (Reshape((-1, 1)), *self.views, Reshape((-1,)))
        elif all(map(cuts_rows, cuts)):
            views = tuple(cuts)
        else:
            return None
        cut = replace(bias, views=views, wiring=Wiring(writes=self.wiring.axes[0]))
        try:
            return cut if cut.shape == self.shape[:1] else None
        except Mismatch:
            return None

    def _then(self, view: View) -> Weight:
        return Weight(self.key, self.tensor, (*self.views, view))
