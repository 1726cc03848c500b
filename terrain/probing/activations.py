"""What a metric on activations is given. Every run imports the metrics, so torch is not imported here."""

from __future__ import annotations  # or `inspect.signature` fails on the names under TYPE_CHECKING

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from terrain.errors import TerrainError
from terrain.measure import Value
from terrain.model.sites import Address

if TYPE_CHECKING:
    from torch import Tensor

FEWEST_SHUFFLES, MOST_SHUFFLES = 20, 10_000
Order = NDArray[np.int64]  # the numbers of all samples, each once
NO_TOKEN = -100  # torch's losses pass over it


@dataclass(frozen=True)
class Tap:
    """A place where activations are measured. A metric's class is made once for each.

    Example:
        def __init__(self, tap):
            self.rng = tap.random()
    """

    address: Address
    seed: int = 0

    def random(self) -> np.random.Generator:
        """Seeded by the run's seed alone, so that all layers draw the same tokens."""
        return np.random.default_rng(self.seed)


@dataclass(frozen=True)
class Activations:
    """One batch at one tap, without its padding. The tensors are torch's, and must not be changed.

    Attributes:
        values: `[tokens, width]` in float32. On "neurons", their outputs; on "residual", the stream after
            the layer; on "ablation", the model's output with the layer dropped.
        before: Of the same shape. On "neurons", what goes into the activation function; on "residual", the
            stream before the layer, or None if the layer changes its shape; on "ablation", the intact output.
        positions: `[tokens]`, the place of each token in its sample.
        next_tokens: On "ablation" of a language model, the id that follows each token, or −100 at the end.

    Example:
        def add(self, batch):
            self.energy += batch.values.square().sum().double()
    """

    values: Tensor
    before: Tensor | None
    positions: Tensor
    next_tokens: Tensor | None = None

    @cached_property
    def norms(self) -> Tensor:
        """`[tokens]`, the length of each row of `values`."""
        return self.values.norm(dim=1)


class Tally(Protocol):
    """What a metric on activations makes of a `Tap`: it is given each batch, and then yields its values."""

    def add(self, batch: Activations) -> None: ...

    def __iter__(self) -> Iterator[Value]: ...


@dataclass(frozen=True)
class PairValue(Value):
    """A value that is filed under one layer of each model, by their places in `LayerPairs`."""

    layers: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class LayerPairs:
    """Two models' layers on the same samples.

    Attributes:
        a, b: For each layer, a float32 tensor `[samples, width]` whose rows are not all equal. For one model
            with itself, `a is b`.
        rivals: `[len(a), len(b)]`, true for the pairs that may be the best.

    Example:
        def score(order):
            return [[np.corrcoef(x.norm(dim=1), y[order].norm(dim=1))[0, 1] for y in pairs.b] for x in pairs.a]

        yield from pairs.against_shuffles(score, 50)
    """

    a: Sequence[Tensor]
    b: Sequence[Tensor]
    rivals: NDArray[np.bool_]
    seed: int = 0

    @property
    def samples(self) -> int:
        """The number of rows in each layer."""
        return len(self.a[0])

    def against_shuffles(
        self,
        score: Callable[[Order], ArrayLike],
        shuffles: int,
        rotations: Callable[[Order, Order], ArrayLike] | None = None,
    ) -> Iterator[Value]:
        """The statistics `score`, for every pair, and `best`, beside the best pair of each shuffle.

        Args:
            score: Gives `[len(a), len(b)]` when sample `i` of `a` is paired with sample `order[i]` of `b`.
            shuffles: How many random orders to try.
            rotations: For a metric that can score many shuffles at once. It takes two orders and gives
                `[samples, len(a), len(b)]`: entry `s` pairs `first[i]` of `a` with `second[(i + s) % samples]`.
        """
        if not FEWEST_SHUFFLES <= shuffles <= MOST_SHUFFLES:
            raise TerrainError(f"the setting shuffles has to be from {FEWEST_SHUFFLES} to {MOST_SHUFFLES:,}")
        draw = partial(np.random.default_rng(self.seed).permutation, self.samples)
        paired = np.asarray(score(np.arange(self.samples)), float)
        tried: list[ArrayLike] = []
        while len(tried) < shuffles:
            if rotations:
                # Each is a uniformly random pairing. No two share a pair, which matters only if most are taken.
                tried.extend(np.asarray(rotations(draw(), draw()))[: max(1, self.samples // 4)])
            else:
                tried.append(score(draw()))
        shuffled = np.array(tried[:shuffles], float)
        means, spreads = shuffled.mean(axis=0), shuffled.std(axis=0, ddof=1)
        for i, j in np.ndindex(paired.shape):
            yield PairValue("score", float(paired[i, j]), means[i, j], spreads[i, j], layers=(i, j))
        rivals = self.rivals & np.isfinite(paired)
        if rivals.any():
            i, j = np.argwhere(rivals)[paired[rivals].argmax()].tolist()
            bests = shuffled[:, rivals].max(axis=1)
            yield PairValue(
                "best", float(paired[i, j]), bests.mean(), bests.std(ddof=1), values=bests, layers=(i, j)
            )
