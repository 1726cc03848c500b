"""Made-up activations of each scope, and a metric's rows for them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from terrain.aliases import Json
from terrain.measure import Metric
from terrain.model.sites import Address
from terrain.probing.activations import NO_TOKEN, Activations, LayerPairs, Tap
from terrain.probing.tallies import Running, pair_values
from terrain.run.rows import as_row


@dataclass
class ActivationCase:
    """`before` and `values` are `[tokens, width]`. For pairs of layers, each is one model's samples."""

    name: str
    before: Tensor | None
    values: Tensor
    seed: int = 0
    batch_size: int = 64
    predicts: bool = True

    def batches(self, scope: str) -> Iterator[Activations]:
        values, numbers = self.values, torch.arange(len(self.values))
        if scope == "neurons":
            values = torch.nn.functional.gelu(self.before) if self.before is not None else values
        positions = numbers % 8
        following = (numbers % values.shape[1]).masked_fill(positions == 7, NO_TOKEN)
        for rows in numbers.split(self.batch_size):
            before = None if self.before is None else self.before[rows]
            next_tokens = following[rows] if scope == "ablation" and self.predicts else None
            yield Activations(values[rows], before, positions[rows], next_tokens)

    def running(self, metric: Metric) -> Running:
        """The metric after its last batch."""
        running = Running(
            metric, Tap(Address(None, "stack", "other", 0, "residual"), self.seed), metric.settings
        )
        for batch in self.batches(metric.on):
            given = [tensor for tensor in (batch.values, batch.before) if tensor is not None]
            copies = [tensor.clone() for tensor in given]
            running.add(batch)
            if not all(map(torch.equal, given, copies, strict=True)):
                raise ValueError("it changes the batch in place, which the model and other metrics use too")
        return running

    def rows(self, metric: Metric, device: str = "cpu") -> list[Json]:
        """As a run would store them."""
        if metric.on == "layer_pairs":
            assert self.before is not None
            a, b = ([side[:60], side[-60:]] for side in (self.before.clone(), self.values.clone()))
            values = pair_values(metric, LayerPairs(a, b, np.ones((2, 2), bool), self.seed), metric.settings)
        else:
            values = self.running(metric).values()
        return json.loads(json.dumps([as_row(value, metric.statistics) for value in values], allow_nan=False))


def gaussian(tokens: int, width: int, seed: int = 0) -> ActivationCase:
    """What chance means: independent Gaussian values."""
    before, values = torch.randn(2, tokens, width, generator=torch.Generator().manual_seed(seed))
    return ActivationCase(f"{tokens}×{width} Gaussian activations", before, values, seed)


def random(scope: str, seed: int) -> ActivationCase:
    return gaussian(200, 32, seed)


def ordinary(scope: str) -> Iterator[ActivationCase]:
    yield random(scope, 0)
    noise = gaussian(150, 24, 1)
    assert noise.before is not None
    before = noise.before + torch.linspace(-5, 2, 24)
    yield ActivationCase("a small change to activations with a mean", before, before + noise.values / 8)


def awkward(scope: str) -> Iterator[ActivationCase]:
    """A run spares metrics NaN, and those on pairs the layers in which all samples are the same."""
    yield from (gaussian(tokens, width) for tokens, width in ((2, 2), (5, 1), (2, 5)))
    if scope == "layer_pairs":
        yield replace(gaussian(20, 8), name="layers of different widths", values=gaussian(20, 5).values)
        return
    yield gaussian(1, 5)
    yield ActivationCase("all zeros", torch.zeros(20, 8), torch.zeros(20, 8))
    yield ActivationCase("equal values throughout", torch.ones(20, 8), torch.ones(20, 8))
    if scope == "residual":
        yield replace(gaussian(20, 8), name="a layer that changes the shape (`before` is None)", before=None)
    if scope == "ablation":
        yield replace(gaussian(20, 8), name="no language model (`next_tokens` is None)", predicts=False)
