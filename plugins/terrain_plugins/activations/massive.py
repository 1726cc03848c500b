"""The few values of the residual stream that are hundreds of times the usual size."""

import math
from collections.abc import Iterator
from statistics import NormalDist

import numpy as np

from terrain import Activations, Statistic, Tap, Undefined, Value, metric

BINS = 2**15  # by the upper half of a positive float32, so each is under 1% wide
EULER = 0.5772


@metric(
    "residual",
    largest=Statistic("The largest |value|; values has its dimension, and its token's place in the sample"),
    ratio=Statistic("The largest |value| over the median one", 0.25, True, headline=4),
    dimensions=Statistic(
        "How many dimensions hold a massive value; values lists them, the largest first", 0.5
    ),
)
class massive:
    """Massive activations: values of at least `times` the layer's median |value|."""

    def __init__(self, tap: Tap, *, times: float = 500.0) -> None:
        self.times = times
        self.histogram = np.zeros(BINS, np.int64)
        self.peaks = np.zeros(1)
        self.position = 0

    def add(self, batch: Activations) -> None:
        import torch

        sizes = batch.values.abs()
        peaks = sizes.amax(0).cpu().numpy()
        if peaks.max() > self.peaks.max():
            self.position = int(batch.positions[sizes[:, peaks.argmax()].argmax()])
        self.peaks = np.maximum(self.peaks, peaks)
        bins = sizes.view(torch.int32).bitwise_right_shift_(16).flatten()
        counts = bins.bincount().cpu().numpy()
        self.histogram[: len(counts)] += counts

    def __iter__(self) -> Iterator[Value]:
        order = np.argsort(-self.peaks, kind="stable")
        largest = self.peaks[order[0]]
        yield Value("largest", largest, values=[int(order[0]), self.position])
        if not (median := self._median()):
            raise Undefined("most values are zero")
        yield Value("ratio", largest / median, *gaussian_ratio(int(self.histogram.sum())))
        found = order[self.peaks[order] >= self.times * median]
        yield Value("dimensions", len(found), 0, 0, values=found)

    def _median(self) -> float:
        below = np.concatenate([[0], self.histogram.cumsum()])
        middle = int(np.searchsorted(below, below[-1] / 2)) - 1
        low, high = (np.array([middle, middle + 1], np.uint32) << 16).view(np.float32).tolist()
        if not low:
            return 0
        share_of_bin = (below[-1] / 2 - below[middle]) / self.histogram[middle]
        return low + (high - low) * share_of_bin


def gaussian_ratio(count: int) -> tuple[float, float]:
    """The mean and spread of largest over median among `count` Gaussian sizes, by Gumbel's limit."""
    quantile = NormalDist().inv_cdf
    mode, median = -quantile(0.5 / count), quantile(0.75)
    scale = -quantile(0.5 / count / math.e) - mode
    return (mode + EULER * scale) / median, scale * math.pi / math.sqrt(6) / median
