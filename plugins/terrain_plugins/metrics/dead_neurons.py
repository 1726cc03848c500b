"""Rows and columns that carry next to nothing."""

import math
from collections.abc import Iterator

import numpy as np

from terrain import Matrix, Statistic, Value, metric

THRESHOLD = 0.01


@metric(
    "matrix",
    dead_rows=Statistic(
        "Share of neurons whose norm is under 1% of the rms norm", headline=3, unchanged_by=["order"]
    ),
    dead_columns=Statistic(
        "Share of inputs, or input channels, whose norm is under 1% of the rms norm", unchanged_by=["order"]
    ),
)
def dead_neurons(w: Matrix) -> Iterator[Value]:
    """Neurons and inputs with almost no weight."""
    for name, norms in (("dead_rows", w.row_norms), ("dead_columns", w.column_norms)):
        dead = np.flatnonzero((norms < THRESHOLD * w.norm / math.sqrt(len(norms))) | (norms == 0))
        yield Value(name, len(dead) / len(norms), 0, 0, values=dead)
