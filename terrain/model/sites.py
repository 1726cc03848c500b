"""Inert, picklable descriptions of weights and of their places in a model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from terrain.checkpoint.tensors import Floats, Tensor

KINDS = ("attention", "cross_attention", "mlp", "conv", "embedding", "other")


class Mismatch(Exception):
    """The tensors are not laid out as this adapter expects."""


class Address(NamedTuple):
    """A weight's place, which is the same whatever layout the file has."""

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
class Weight:
    """A view of a stored tensor. An absent weight is false, and so is every view of it."""

    key: str
    tensor: Tensor | None = None
    steps: tuple[tuple[str, Any], ...] = ()

    def __bool__(self) -> bool:
        return self.tensor is not None

    @property
    def stored(self) -> Tensor:
        if self.tensor is None:
            raise Mismatch(f"there is no tensor {self.key}")
        return self.tensor

    @cached_property
    def shape(self) -> tuple[int, ...]:
        if not self.steps:
            return self.stored.shape
        try:
            return apply(self.steps, np.broadcast_to(False, self.stored.shape)).shape
        except (ValueError, IndexError, TypeError) as error:
            raise Mismatch(f"{self.key} {list(self.stored.shape)} does not fit its view: {error}") from error

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) > 1

    def reshape(self, *shape: int) -> "Weight":
        return self._then("reshape", shape)

    def transpose(self, *axes: int) -> "Weight":
        return self._then("transpose", axes)

    @property
    def T(self) -> "Weight":
        return self.transpose(1, 0)

    def __getitem__(self, index: Any) -> "Weight":
        return self._then("__getitem__", index)

    def __sub__(self, offset: float) -> "Weight":
        """For a norm whose gain is stored with a constant added."""
        return self._then("__sub__", float(offset))

    def split(self, parts: int | Sequence[int]) -> list["Weight"]:
        """Blocks of rows: a number of equal ones, or their sizes."""
        if not self:
            return [self] * (parts if isinstance(parts, int) else len(parts))
        rows = self.shape[0] if self.shape else 0
        sizes = [rows // parts] * parts if isinstance(parts, int) else parts
        if sum(sizes) != rows:
            raise Mismatch(f"the {rows} rows of {self.key} do not split into {parts}")
        return [self[stop - size : stop] for size, stop in zip(sizes, accumulate(sizes), strict=True)]

    def squeeze(self) -> "Weight":
        """Without the unit axes of a 1×1 kernel or of a batch dimension."""
        if not self or len(self.shape) <= 2:
            return self
        if math.prod(self.shape[2:]) == 1:
            return self.reshape(*self.shape[:2])
        return self.reshape(*(n for n in self.shape if n != 1))

    def read(self, rows: slice = slice(None)) -> Floats:
        """A range of the view's rows. As little of the tensor is read as the view allows."""
        if (span := self.row_span) is not None:
            wanted = span[rows]
            return self.stored.read(slice(wanted.start, wanted.stop))
        if self.steps and self.steps[0][0] == "__getitem__" and isinstance(index := self.steps[0][1], int):
            first = range(self.stored.shape[0])[index]
            values = apply(self.steps[1:], self.stored.read(slice(first, first + 1))[0])
        else:
            values = apply(self.steps, self.stored.read())
        return np.array(np.atleast_1d(values)[rows], order="C", copy=None)

    @cached_property
    def row_span(self) -> range | None:
        """The stored rows, if the view is just a run of them."""
        if not self.stored.shape or not all(isinstance(argument, slice) for _, argument in self.steps):
            return None
        span = apply(self.steps, range(self.stored.shape[0]))
        return span if span.step == 1 else None

    def _then(self, method: str, argument: Any) -> "Weight":
        return replace(self, steps=(*self.steps, (method, argument)))


def apply(steps: Sequence[tuple[str, Any]], values: Any) -> Any:
    for method, argument in steps:
        values = getattr(values, method)(argument)
    return values


@dataclass(frozen=True)
class Site:
    """Weights of one kind in one layer, by role. Each is `[out, in, *kernel]`, or a vector.

    A site with a `skip` reason is accounted for and not measured.
    """

    stack: str | None
    kind: str
    layer: int | None
    weights: dict[str, Weight]
    expert: int | None = None
    heads: int | None = None
    component: str | None = None
    skip: str | None = None

    def address(self, role: str) -> Address:
        return Address(self.component, self.stack, self.kind, self.layer, role, self.expert)

    def items(self) -> Iterator[tuple[Address, Weight]]:
        return ((self.address(role), weight) for role, weight in self.weights.items())

    @property
    def is_block(self) -> bool:
        """An attention block with all four projections."""
        return self.kind.endswith("attention") and self.weights.keys() >= set("qkvo")

    @property
    def head_size(self) -> int | None:
        return self.weights["q"].shape[0] // self.heads if self.heads and self.is_block else None

    @property
    def kv_heads(self) -> int | None:
        return self.weights["k"].shape[0] // self.head_size if self.head_size else None
