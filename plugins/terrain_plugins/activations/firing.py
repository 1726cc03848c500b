"""Which neurons never fire, and how often the others do."""

from collections.abc import Iterator

import numpy as np

from terrain import Activations, Statistic, Tap, Value, metric

CONFIDENCE = 0.95


@metric(
    "neurons",
    never=Statistic("The share of neurons that never fire; values has their indices", 0.001, headline=9),
    excluded_rate=Statistic("A neuron that fires on more than this share of tokens would have been seen"),
    rate=Statistic("The share of tokens on which the other neurons fire; values has each one's", headline=8),
)
class firing:
    """How often each neuron fires: its activation function gets a positive input, and its output is not zero."""

    def __init__(self, tap: Tap) -> None:
        self.tokens = 0
        self.counts = np.zeros(1)

    def add(self, batch: Activations) -> None:
        import torch

        assert batch.before is not None
        # Ones and zeros as floats, which torch adds several times as fast as booleans.
        fires = torch.ne(batch.values, 0, out=torch.empty_like(batch.values))
        fires.mul_(batch.before).gt_(0)
        self.tokens += len(fires)
        self.counts = self.counts + fires.sum(0).cpu().numpy()

    def __iter__(self) -> Iterator[Value]:
        never, rates = np.flatnonzero(self.counts == 0), self.counts / self.tokens
        # By chance a neuron fires on every second token.
        chance, neurons = 0.5**self.tokens, len(rates)
        yield Value(
            "never", len(never) / neurons, chance, (chance * (1 - chance) / neurons) ** 0.5, values=never
        )
        yield Value("excluded_rate", 1 - (1 - CONFIDENCE) ** (1 / self.tokens))
        if len(never) == neurons:
            yield Value("rate", note="no neuron fires")
        else:
            spread = 0.5 / (neurons * self.tokens) ** 0.5
            yield Value("rate", rates[rates > 0].mean(), 0.5 / (1 - chance), spread, values=rates)
