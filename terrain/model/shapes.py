"""Tensors' names and shapes, and the faults that can be read from them."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]

NUMBER = re.compile(r"(?<![^.])[0-9]{1,6}(?=\.)")  # of a layer or an expert
NORM = re.compile(r"norm|(^|[._])(ln|bn)", re.IGNORECASE)


class Fault(NamedTuple):
    """`shape` is what the tensor should have, where that is known.

    A fault that is not `certain` could be the design, and counts only if an adapter needs the tensor.
    """

    kind: str
    text: str
    shape: Shape | None = None
    certain: bool = True

    @property
    def measurable(self) -> bool:
        """The tensor is measured all the same, so that to ignore the fault hides nothing in its values."""
        return self.kind in ("reshaped", "untied")


Faults = Iterator[tuple[str, Fault]]
