"""Find the models of a family that were stacked from the layers of others, without being told."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from terrain.kinship.fingerprint import Fingerprint, Place
from terrain.kinship.merges import Merge, explain

_MOST_PARENTS, _CANDIDATES, _TRIES = 4, 12, 3


class _Parts(NamedTuple):
    """A model's layers by their marks, and the mark of all that stands outside them.

    A mark is a hash of the values' signs, which storing them in another float type leaves alone.
    """

    model: Fingerprint
    layers: dict[int, Place]
    ends: int

    @classmethod
    def of(cls, model: Fingerprint) -> _Parts:
        signs: dict[Place | None, set[bytes]] = defaultdict(set)
        for address, corner in model.corners.items():
            if corner.is_matrix:
                place = None if address.layer is None else Place.of(address)
                signs[place].add(np.packbits(np.signbit(corner.values)).tobytes())
        layers = {hash(frozenset(each)): place for place, each in signs.items() if place}
        return cls(model, layers, hash(frozenset(signs[None])))


def find_stacks(models: Sequence[Fingerprint]) -> dict[str, Merge]:
    """By name. Where each of some models could be a stack of the others, none is taken for one."""
    everyone = [_Parts.of(model) for model in models]
    holders = Counter(mark for parts in everyone for mark in parts.layers)
    stacks = {}
    for parts in everyone:
        if all(holders[mark] > 1 for mark in parts.layers):
            merges = (explain(parts.model, group) for group in islice(_parents(parts, everyone), _TRIES))
            if stack := next((merge for merge in merges if merge["method"] == "stack"), None):
                stacks[parts.model.name] = stack
    return {name: stack for name, stack in stacks.items() if not stacks.keys() & stack["coefficients"].keys()}


def layer_shares(stack: Merge) -> dict[str, float]:
    """For each parent, the share of the stack's layers that it gave."""
    layers = [part for part in stack["layers"] if part["layer"] is not None]
    counts = Counter(str(part["source"]["model"]) for part in layers if part["source"])
    return {name: count / len(layers) for name, count in counts.items()}


def _parents(stack: _Parts, everyone: Sequence[_Parts]) -> Iterator[list[Fingerprint]]:
    """The groups that have all of its layers between them, and none in common: its own parts would."""
    wanted = stack.layers.keys()
    donors = [parts for parts in everyone if 0 < len(wanted & parts.layers.keys()) < len(wanted)]
    # Before their quantised and pruned copies, and before other stacks.
    donors.sort(key=lambda parts: (parts.model.coarse, len(parts.layers) > len(wanted), -len(parts.layers)))
    for count in range(2, _MOST_PARENTS + 1):
        for group in combinations(donors[:_CANDIDATES], count):
            offered = {mark: place for parts in group for mark, place in parts.layers.items()}
            if not wanted <= offered.keys() or len(offered) < sum(len(parts.layers) for parts in group):
                continue
            # With one set of ends and no layer moved, it may be the base, and each of the others tuned in part.
            moved = any(offered[mark] != place for mark, place in stack.layers.items())
            if moved or len({parts.ends for parts in group}) > 1:
                yield [parts.model for parts in group]
