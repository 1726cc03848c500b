"""Mutual nearest neighbours, as in Huh et al., "The Platonic Representation Hypothesis" (2024)."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from terrain import LayerPairs, Statistic, TerrainError, Undefined, Value, metric

if TYPE_CHECKING:
    from torch import Tensor

MOST_NEIGHBOURS = 256


@metric(
    "layer_pairs",
    score=Statistic("The share of a sample's k nearest neighbours that two layers have in common", 0.005),
    best=Statistic(
        "The highest share of any two layers; values has that of each shuffle", 0.005, headline=11
    ),
)
def mutual_knn(pairs: LayerPairs, *, k: int = 10, shuffles: int = 50) -> Iterator[Value]:
    """Whether two layers give each sample the same nearest neighbours, by cosine."""
    count = pairs.samples
    if not 1 <= k <= MOST_NEIGHBOURS:
        raise TerrainError(f"mutual_knn.k has to be from 1 to {MOST_NEIGHBOURS}")
    if count < k + 2:
        raise Undefined(f"it needs {k + 2} samples")
    a = neighbours(pairs.a, k)
    b = a if pairs.b is pairs.a else neighbours_in_random_order(pairs.b, k, pairs.seed)
    samples = np.arange(count)[:, None]
    is_near = np.zeros((count * count, len(b)), bool)  # for each ordered pair of samples, in each layer of b
    for layer, nearest in enumerate(b):
        is_near[samples * count + nearest, layer] = True
    anywhere = np.zeros(count * count, bool)
    anywhere[samples * count + b] = True

    def score(order: NDArray[np.int64]) -> NDArray[np.float64]:
        shared = []
        for nearest in a:
            links = order[samples] * count + order.take(nearest)
            candidates = links[anywhere.take(links)]
            shared.append(is_near.take(candidates, axis=0).sum(axis=0))
        return np.array(shared) / (count * k)

    yield from pairs.against_shuffles(score, shuffles)


def neighbours_in_random_order(layers: Sequence[Tensor], k: int, seed: int) -> NDArray[np.int64]:
    """Among equal rows the order decides. If both models had one order, that alone would look like agreement."""
    order = np.random.default_rng([seed, 1]).permutation(len(layers[0]))
    found = neighbours((layer[order.tolist()] for layer in layers), k)
    return order[found][:, order.argsort()]


def neighbours(layers: Iterable[Tensor], k: int) -> NDArray[np.int64]:
    """`[layers, samples, k]`."""
    from torch.nn.functional import normalize

    found = []
    for layer in layers:
        directions = normalize(layer.double(), eps=1e-300)
        # Distances among directions rank as cosines do, and survive float32 where all cosines are near 1.
        centred = directions.sub_(directions.mean(0)).float()
        products = centred @ centred.T
        # The squared distance over −2, but for a constant in each row.
        nearness = products.sub_(products.diagonal() / 2).fill_diagonal_(-np.inf)
        found.append(nearness.topk(k, sorted=False).indices.numpy())
    return np.array(found)
