"""How far the tokens share one direction."""

from collections.abc import Iterator

import numpy as np

from terrain import Activations, Statistic, Tap, Undefined, Value, metric


@metric("residual", mean_cosine=Statistic("The mean cosine between two different tokens", headline=6))
class anisotropy:
    """The mean cosine over all pairs of tokens, from the sum of their directions."""

    def __init__(self, tap: Tap) -> None:
        self.tokens = 0
        self.directions = np.zeros(1)

    def add(self, batch: Activations) -> None:
        norms = batch.norms
        self.tokens += int(norms.count_nonzero())
        scales = norms.reciprocal().nan_to_num_(posinf=0)  # a token of zeros has no direction
        self.directions = self.directions + (scales @ batch.values).cpu().numpy()

    def __iter__(self) -> Iterator[Value]:
        if not (pairs := self.tokens * (self.tokens - 1)):
            raise Undefined("fewer than two tokens have a direction")
        mean = (float(self.directions @ self.directions) - self.tokens) / pairs
        yield Value("mean_cosine", mean, 0, (2 / (pairs * len(self.directions))) ** 0.5)
