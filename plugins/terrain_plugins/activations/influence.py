"""How much a layer changes the residual stream."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from terrain import Activations, Statistic, Tap, Undefined, Value, metric

Lengths = NDArray[np.float64]  # one for each token


@metric(
    "residual",
    turn=Statistic("1 − the cosine of a token before and after the layer, on average", headline=3),
    step=Statistic("The length of a token's change over its length before, on average"),
)
class influence:
    """How much a layer changes each token. The layers that turn it least are the candidates to drop."""

    def __init__(self, tap: Tap) -> None:
        self.tokens = self.width = 0
        self.turns = self.steps = 0.0

    def add(self, batch: Activations) -> None:
        if batch.before is None:
            raise Undefined("the layer changes the shape of the stream")
        change = batch.values - batch.before
        lengths = batch.before.norm(dim=1), batch.norms, change.norm(dim=1)
        self.width = batch.values.shape[1]
        self._add_lengths(*(length.cpu().numpy().astype(np.float64) for length in lengths))

    def _add_lengths(self, before: Lengths, after: Lengths, change: Lengths) -> None:
        has_direction = before * after > 0
        before, after, change = before[has_direction], after[has_direction], change[has_direction]
        self.tokens += len(before)
        # The law of cosines, in a form that keeps its digits when the change is small.
        self.turns += np.sum((change**2 - (after - before) ** 2) / (2 * before * after))
        self.steps += np.sum(change / before)

    def __iter__(self) -> Iterator[Value]:
        if not self.tokens:
            raise Undefined("the stream is all zeros")
        yield Value("turn", self.turns / self.tokens, 1, (self.width * self.tokens) ** -0.5)
        yield Value("step", self.steps / self.tokens)
