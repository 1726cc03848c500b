"""Cut a profile or a comparison into tasks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from terrain.model.loading import Model
from terrain.model.sites import Site
from terrain.run.choice import Choices
from terrain.run.tasks import CompareTask, ModelTask, Operand, Pair, ProfileTask

Picks = Callable[[Site], bool]

# The most layers in one task. Its first layer has to read the one before again, and multiply it out.
_CHAIN = 6
_TINY = 2**15  # values in a weight, up to which so short a task would cost more than its work
_LONG_CHAIN = 64
_VECTORS = 200  # in one task


def profile_tasks(
    model: str,
    sites: Sequence[Site],
    metrics: Choices,
    seed: int,
    workers: int,
    chosen: Picks = lambda site: True,
) -> list[ProfileTask]:
    """Short enough to keep `workers` busy. The rows and their order do not depend on the cut.

    Only the `chosen` sites get rows, though a metric may read the others.
    """
    tasks = []
    metrics = [choice for choice in metrics if choice.metric.on != "model"]
    scopes = {choice.metric.on for choice in metrics}
    chained = "layers" in scopes
    chains: dict[object, list[Site]] = defaultdict(list)
    vectors = []
    for site in sites if metrics else ():
        for part in [site] if site.is_block else _single_weights(site):
            if any(weight.is_matrix for weight in part.weights.values()):
                chains[part.component, part.stack, part.kind, part.expert, *part.weights].append(part)
            elif "tensor" in scopes and chosen(part):
                vectors.append(part)
    count = sum(chosen(site) for chain in chains.values() for site in chain)
    share = max(1, count // ((3 if chained else 16) * workers))
    for chain in chains.values():
        tiny = all(weight.size <= _TINY for site in chain for weight in site.weights.values())
        length = min(share, _LONG_CHAIN if tiny else _CHAIN)
        for before, run in _runs(chain, chosen, length):
            tasks.append(ProfileTask(metrics, seed, model, run, before if chained else None))
    for start in range(0, len(vectors), _VECTORS):
        tasks.append(ProfileTask(metrics, seed, model, tuple(vectors[start : start + _VECTORS]), None))
    return tasks


def model_tasks(model: Model, metrics: Choices, seed: int, chosen: Picks) -> list[ModelTask]:
    """One for each metric of the whole model."""
    sites = tuple(model.layout.sites)
    picked = tuple(filter(chosen, sites))
    whole = [choice for choice in metrics if choice.metric.on == "model" and picked]
    return [ModelTask([choice], seed, model.name, sites, picked, model.config) for choice in whole]


def _runs(
    sites: Iterable[Site], chosen: Picks, length: int
) -> Iterator[tuple[Site | None, tuple[Site, ...]]]:
    """Up to `length` chosen sites that follow each other, and the site before them."""
    before = None
    for wanted, group in groupby(sorted(sites, key=lambda site: site.layer or 0), chosen):
        members = tuple(group)
        for start in range(0, len(members), length):
            run = members[start : start + length]
            if wanted:
                yield before, run
            before = run[-1]


def _single_weights(site: Site) -> Iterator[Site]:
    return (replace(site, weights={role: weight}) for role, weight in site.weights.items())


@dataclass
class _Group:
    """The pairs of one task, with a running estimate of its memory: adding it up again for each would take N⁴."""

    pairs: list[Pair] = field(default_factory=list)
    operands: set[Operand] = field(default_factory=set)
    total: int = 0
    largest: int = 0

    def memory_with(self, pair: Pair) -> int:
        sizes = [operand.memory for operand in pair.operands if operand not in self.operands]
        return self.total + sum(sizes) + 2 * max([self.largest, *sizes])

    def add(self, pair: Pair) -> None:
        self.pairs.append(pair)
        for operand in set(pair.operands) - self.operands:
            self.operands.add(operand)
            self.total, self.largest = self.total + operand.memory, max(self.largest, operand.memory)


def compare_tasks(pairs: Sequence[Pair], metrics: Choices, seed: int, memory: int) -> list[CompareTask]:
    """Keep pairs that share a weight together, as far as `memory` bytes allow."""
    started: list[_Group] = []
    homes: dict[Operand, _Group] = {}
    vectors = [pair for pair in pairs if not pair.a.weight.is_matrix]
    for pair in (pair for pair in pairs if pair.a.weight.is_matrix):
        candidates = (homes[operand] for operand in pair.operands if operand in homes)
        group = next((group for group in candidates if group.memory_with(pair) <= memory), None)
        if group is None:
            started.append(group := _Group())
        group.add(pair)
        homes |= dict.fromkeys(pair.operands, group)
    groups = [group.pairs for group in started]
    groups += [vectors[start : start + _VECTORS] for start in range(0, len(vectors), _VECTORS)]
    return [CompareTask(metrics, seed, tuple(group)) for group in groups]
