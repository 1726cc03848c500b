"""How much of what each earlier head writes a head reads, in its queries, keys and values.

The score of a reader R, which is a head's QK or OV matrix, and an earlier head's OV matrix W is
‖R·W‖/(‖R‖·‖W‖). Each is reduced to a head-size factor of unit norm that faces the residual stream, so one
product gives the scores of all pairs of heads in two layers.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

import terrain
from terrain import Array, Attention, Network, Norm, Site, Space, Statistic, Undefined, Value, metric
from terrain_plugins.metrics._circuits import folded_block
from terrain_plugins.metrics._heads import FUNCTIONAL

STEPS = 100
_SIGMAS = np.linspace(-8, 8, 801)
_NORMAL = np.array([NormalDist().cdf(sigmas) for sigmas in _SIGMAS])
PARTNERS = {"q": "k", "k": "q", "v": "o", "o": "v"}
IN_A_LAYER = ("attention", "cross_attention", "mlp")  # the order in which they run


def _statistic(what: str, headline: int) -> Statistic:
    meaning = f"How much a head's {what} read from their strongest earlier head"
    return Statistic(meaning, 0.1, relative=True, headline=headline, unchanged_by=FUNCTIONAL)


@metric(
    "model", by_default=False, q=_statistic("queries", 9), k=_statistic("keys", 10), v=_statistic("values", 8)
)
def composition(model: Network) -> Iterator[Value]:
    """For each head, the earlier head that its queries, keys and values read most."""
    blocks = [site for site in model.chosen if site.is_block]
    if not blocks:
        raise Undefined("the model has no attention block")
    wanted: dict[tuple[str | None, Space | None], list[Reader]] = defaultdict(list)
    for site in blocks:
        for role in "qkv":
            wanted[site.component, site.weights[role].wiring.reads].append(Reader(site, role))
    for (component, stream), readers in wanted.items():
        writers = [s for s in model.sites if s.component == component and stream and _writes(s, stream)]
        follow(model, sorted(writers, key=_order), readers)
        for reader in readers:
            yield from reader.values()


@dataclass
class Factor:
    """`[heads, head size, width]` in float32, each head at unit norm."""

    array: Array
    model: Network

    @classmethod
    def of(cls, model: Network, block: Attention, role: Any) -> Factor:
        """The side of a head's product that `role` has, weighted by the other side."""
        partner: Any = PARTNERS[role]
        other = block.by_head(partner, folded=True)
        root = terrain.gram_root(block.head_products(other, other))
        return cls.unit(block.backend.put(root).mT @ block.by_head(role, folded=True), model)

    @classmethod
    def unit(cls, array: Array, model: Network) -> Factor:
        xp = model.xp
        norms = xp.sqrt(xp.sum(array * array, axis=(1, 2), keepdims=True))
        return cls(xp.astype(array / xp.where(norms > 0, norms, xp.ones_like(norms)), xp.float32), model)

    def through(self, norm: Norm) -> Factor:
        """What is left of a writer after a norm that stands on the stream."""
        xp = self.model.xp
        array = xp.astype(self.array, xp.float64)
        if norm.centred:
            array = array - xp.mean(array, axis=2, keepdims=True)
        if norm.factor:
            array = array * self.model.backend.put(norm.factor.read())
        return self.unit(array, self.model)

    @cached_property
    def concentration(self) -> Array:
        """Σσ⁴ of each head: 1 for a single direction, and 0 for a head of zeros."""
        return np.square(self.model.backend.get(self.array @ self.array.mT), dtype=float).sum(axis=(1, 2))

    def scores(self, writer: Factor) -> Array:
        """`[its heads, the writer's heads]`, in NumPy."""
        xp, (heads, size, width) = self.model.xp, self.array.shape
        product = self.array.reshape(-1, width) @ writer.array.reshape(-1, width).mT
        product *= product
        by_source = xp.sum(product.reshape(heads, size, -1), axis=1, dtype=xp.float64)
        return np.sqrt(self.model.backend.get(by_source).reshape(heads, len(writer.array), -1).sum(axis=2))


class Source(NamedTuple):
    site: Site
    scores: Array
    concentration: Array


class Reader:
    """The queries, keys or values of one block, and their scores with the earlier blocks so far."""

    def __init__(self, site: Site, role: str) -> None:
        self.site, self.role = site, role
        self.sources: list[Source] = []
        self.concentration: Array = None
        self.problem: str | None = None

    def read(self, model: Network, block: Attention, held: Sequence[tuple[Site, Factor]]) -> None:
        factor = Factor.of(model, block, self.role)
        self.concentration = factor.concentration
        self.sources += [Source(site, factor.scores(writer), writer.concentration) for site, writer in held]

    def values(self) -> Iterator[Value]:
        at, wiring = self.site.address(self.role), self.site.weights[self.role].wiring
        if self.problem or not self.sources:
            for head in range(self.site.heads) if self.site.heads else [None]:
                note = self.problem or "no head of this model comes before it"
                yield Value(self.role, note=note, head=head, at=at)
            return
        scores = np.hstack([source.scores for source in self.sources])
        written = np.concatenate([source.concentration for source in self.sources])
        heads = [(source.site, head) for source in self.sources for head in range(source.scores.shape[1])]
        dimension = self.site.weights[self.role].shape[1] - bool(wiring.before and wiring.before.centred)
        for head, own in enumerate(scores):
            if not (np.isfinite(own).all() and own.any()):
                yield Value(self.role, note="its product, or every earlier head's, is zero", head=head, at=at)
                continue
            chance = strongest_by_chance(self.concentration[head], written[written > 0], dimension)
            site, other = heads[own.argmax()]
            yield Value(
                self.role,
                own.max(),
                *chance,
                None,
                own,
                head,
                at=at,
                other=site.address("o"),
                other_head=other,
            )


def follow(model: Network, writers: Sequence[Site], readers: Sequence[Reader]) -> None:
    """Score the readers of one stream. Each pass holds as many writers as `spare` allows."""
    blocks = [site for site in writers if site.is_block]
    by_site: dict[int, list[Reader]] = defaultdict(list)
    for reader in readers:
        by_site[id(reader.site)].append(reader)
    # Another stack's cross-attention reads the stream when all its own blocks are done.
    own = {id(site) for site in writers}
    steps = [*writers, *(group[0].site for key, group in by_site.items() if key not in own)]
    steps = steps[: 1 + max(index for index, site in enumerate(steps) if id(site) in by_site)]
    at_once = max(1, model.spare // max((4 * site.weights["o"].size for site in blocks), default=1))
    for start in range(0, max(1, len(blocks)), at_once):
        group = {id(site) for site in blocks[start : start + at_once]}
        held: list[tuple[Site, Factor]] = []
        problem, normed = None, None
        for site in steps:
            block, here = None, by_site.get(id(site), [])
            try:
                if id(site) in group or (here and (held or not start)):
                    block = folded_block(model, site)
            except Undefined as reason:
                for reader in here:
                    reader.problem = str(reason)
                if id(site) in group:
                    problem = problem or f"an earlier block, {site.module}, cannot be scored: {reason}"
            for reader in here:
                reader.problem = reader.problem or problem
                if block and held and not reader.problem:
                    reader.read(model, block, held)
            # A mixture's experts are several sites behind one norm.
            if id(site) in own and site.norm and site.norm.on_stream and _order(site) != normed:
                held, normed = [(source, writer.through(site.norm)) for source, writer in held], _order(site)
            if block and id(site) in group:
                held.append((site, Factor.of(model, block, "o")))


def strongest_by_chance(reader: float, writers: Array, dimension: int) -> tuple[float, float]:
    """The mean and spread of the largest score, were each writer turned at random in the stream.

    A squared score then has the mean 1/d, and a variance that follows from the two concentrations. It is close
    to the gamma distribution with those moments, whose cube root is close to normal (Wilson and Hilferty).
    """
    mean = 1 / max(dimension, 1)
    variance = 2 * (reader - mean) * (writers - mean) / max((dimension - 1) * (dimension + 2), 1)
    spreads = np.sqrt(np.maximum(variance, 1e-20)) / (3 * mean)  # of the cube root of score²/mean
    roots = np.linspace(max(0, 1 - 7 * spreads.max()), 1 + 7 * spreads.max(), STEPS)
    below = np.interp((roots[:, None] - 1 + spreads**2) / spreads, _SIGMAS, _NORMAL).prod(axis=1)
    shares, scores = (
        np.diff(below) / (below[-1] - below[0]),
        np.sqrt(mean * ((roots[1:] + roots[:-1]) / 2) ** 3),
    )
    level = shares @ scores
    return float(level), float(np.sqrt(shares @ (scores - level) ** 2))


def _writes(site: Site, stream: Space) -> bool:
    return site.kind in IN_A_LAYER and any(weight.wiring.writes == stream for weight in site.weights.values())


def _order(site: Site) -> tuple[int, int]:
    return site.layer or 0, IN_A_LAYER.index(site.kind)
