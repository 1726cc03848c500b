"""Which neurons never fire, and how often the others do."""

from collections.abc import Iterator

import numpy as np

from terrain import Activations, Statistic, Tap, Value, metric

CONFIDENCE = 0.95
MOST_IN_A_BYTE = 255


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
        assert batch.before is not None
        self.tokens += len(batch.values)
        if not batch.values.is_cpu:
            self.counts = self.counts + ((batch.before > 0) & (batch.values != 0)).sum(0).cpu().numpy()
            return
        # NumPy compares and adds bytes several times as fast as torch does on a CPU.
        before, values = batch.before.numpy(), batch.values.numpy()
        for start in range(0, len(values), MOST_IN_A_BYTE):
            rows = slice(start, start + MOST_IN_A_BYTE)
            fires = (before[rows] > 0) & (values[rows] != 0)
            self.counts = self.counts + fires.view(np.uint8).sum(0, dtype=np.uint8)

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
