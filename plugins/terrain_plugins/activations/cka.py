"""Linear centred kernel alignment, with the unbiased estimator of Song et al. (2012)."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from terrain import LayerPairs, Statistic, Undefined, Value, metric

if TYPE_CHECKING:
    from torch import Tensor

Order = NDArray[np.int64]
CHUNK = 2**12  # pairs of samples whose products are summed in float32
STEPS = 32  # distances round the ring of samples that are transformed at a time


@metric(
    "layer_pairs",
    score=Statistic("The debiased linear CKA of two layers"),
    best=Statistic("The highest CKA of any two layers; values has that of each shuffle", headline=10),
)
def cka(pairs: LayerPairs, *, shuffles: int = 50) -> Iterator[Value]:
    """Whether two layers put the same samples close together, and the same ones far apart."""
    import torch

    count = pairs.samples
    if count < 4:
        raise Undefined("it needs four samples")
    rows, columns = np.triu_indices(count, 1)
    upper = rows * count + columns
    a = kernels(pairs.a, upper)
    b = a if pairs.b is pairs.a else kernels(pairs.b, upper)
    places = np.zeros((count, count), np.int32)
    places[rows, columns] = places[columns, rows] = np.arange(len(upper))

    def score(order: Order) -> NDArray[np.float64]:
        """Centring commutes with a shuffle, so one product gives all pairs of layers."""
        partners = places.take(order, axis=0).take(order, axis=1).take(upper)
        total = np.zeros((a.shape[1], b.shape[1]))
        for start in range(0, len(upper), CHUNK):
            chunk = slice(start, start + CHUNK)
            total += a[chunk].T @ b.take(partners[chunk], axis=0)
        return total.clip(-1, 1)  # rounding can pass them

    def spectrum(kernel: NDArray[np.float32], ring: Order, steps: Order) -> Tensor:
        """`[frequencies, steps, layers]`, of the entries that join each sample to the one so many steps on."""
        ahead = ring.take(np.arange(count)[:, None] + steps, mode="wrap")
        entries = kernel.take(places.take(ring[:, None] * count + ahead), axis=0)
        entries[:, 2 * steps == count] *= 0.5**0.5  # half way round, each pair comes twice
        return torch.fft.rfft(torch.from_numpy(entries), dim=0).contiguous()

    def rotations(first: Order, second: Order) -> NDArray[np.float32]:
        """With the samples on two rings, turning one is a circular correlation: an FFT gives every turn."""
        total, steps = torch.tensor(0), np.arange(1, count // 2 + 1)
        for some in np.array_split(steps, math.ceil(len(steps) / STEPS)):
            total = total + spectrum(a, first, some).mH @ spectrum(b, second, some)
        return torch.fft.irfft(total, count, dim=0).numpy().clip(-1, 1)

    yield from pairs.against_shuffles(score, shuffles, rotations)


def kernels(layers: Sequence[Tensor], upper: NDArray[np.intp]) -> NDArray[np.float32]:
    """`[pairs of samples, layers]`: the upper triangle of each layer's centred Gram matrix, at unit length."""
    found = np.zeros((len(upper), len(layers)), np.float32)
    for index, layer in enumerate(layers):
        centred = layer - layer.mean(0)
        centred /= centred.abs().max()
        gram = (centred @ centred.T).fill_diagonal_(0)
        count, sums = len(gram), gram.sum(0)
        means = sums / (count - 2) - sums.sum() / (2 * (count - 1) * (count - 2))
        entries = gram.sub_(means).sub_(means[:, None]).numpy().take(upper)
        found[:, index] = entries / math.sqrt(np.square(entries).sum())
    return found
