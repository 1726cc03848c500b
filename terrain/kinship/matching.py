"""Find the units of one fingerprint in another."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import median

import numpy as np

from terrain.checkpoint.tensors import Floats
from terrain.kinship.fingerprint import Fingerprint, Frame, Units, centred
from terrain.kinship.sampling import Indices, unit
from terrain.kinship.units import FEWEST, FRAMES

# Shares of a layer's units that have a counterpart. docs/lineage.md has what real models give.
RELATED, DOUBTFUL = 0.5, 0.3
FAINTLY_RELATED, FAINTLY_DOUBTFUL = 0.2, 0.06  # with a faint counterpart, in the median layer
SAME = 0.8  # the cosine of two tables, or two signatures, that were hardly trained apart
ANCHORED = ("tokens", "rows")  # the frames that project on anchors
_CLEAR, _FAINT = 0.45, 0.3  # the least cosine between a unit and its counterpart
_PROBES = 48
_PROMISING = 0.11  # the cosine of two signatures
_TRIES = 4  # pairs of blocks for each frame, before two models are called unrelated


@dataclass(frozen=True)
class Match:
    """Units of two blocks that are each other's counterparts. `rows` index the blocks' descriptions."""

    a: Units
    b: Units
    frame: str
    agreement: float
    cosine: float
    rows: tuple[Indices, Indices]

    @property
    def chance(self) -> float:
        return 1 / max(len(self.a.chosen), len(self.b.chosen))

    @property
    def change(self) -> float:
        """Of the counterparts' descriptions."""
        return math.sqrt(max(2 - 2 * self.cosine, 0))


@dataclass(frozen=True)
class Matcher:
    """A block is named by its row in a frame: `i` in the first model's, and `j` in the second's."""

    a: Fingerprint
    b: Fingerprint

    @cached_property
    def best(self) -> Match | None:
        """Among the few pairs of blocks that are worth a try."""
        best = None
        for name, mine, theirs, scores in self._frames():
            for i, j in self._worth_a_try(name, mine, theirs, scores, first=best is None):
                match = self._match(name, i, j)
                if best is None or match.agreement > best.agreement:
                    best = match
                if best.agreement >= 0.9:
                    return best
        return best

    @cached_property
    def clear(self) -> list[Match]:
        """For each block of either model, its best counterpart, if it has one."""
        found: dict[tuple[int, int], Match] = {}
        settled_a, settled_b = set[int](), set[int]()
        for name, mine, theirs, scores in self._frames():
            likely = set(self._same_address(mine, theirs))
            likely |= {(i, j) for i, row in enumerate(scores) for j in np.argsort(-row)[:2]}
            likely |= {(i, j) for j, column in enumerate(scores.T) for i in np.argsort(-column)[:2]}
            for i, j in sorted(likely, key=lambda pair: -scores[pair]):
                first, second = int(mine.members[i]), int(theirs.members[j])
                moved = self.a.blocks[first].address != self.b.blocks[second].address
                if (first, second) in found or (moved and first in settled_a and second in settled_b):
                    continue
                match = self._match(name, i, j)
                if match.agreement >= DOUBTFUL:
                    found[first, second] = match
                if match.agreement >= RELATED:
                    settled_a.add(first)
                    settled_b.add(second)
        return list(found.values())

    @cached_property
    def faint(self) -> list[Match]:
        """Each layer with its namesake, at a lower cosine, in two models of one shape.

        Strangers learn some units alike in a few layers, but heavy training leaves counterparts in all.
        """
        name = next((name for name in ANCHORED if name in self.a.frames and name in self.b.frames), None)
        if name is None or self.a.flat.shapes != self.b.flat.shapes:
            return []
        pairs = self._same_address(self.a.frames[name], self.b.frames[name])
        if len(pairs) < 2 or not self._match(name, *pairs[len(pairs) // 2], _FAINT).agreement > 1 / _PROBES:
            return []  # as for nearly all strangers, which must take little time
        return [self._match(name, i, j, _FAINT) for i, j in pairs]

    @property
    def faint_share(self) -> float:
        return median(match.agreement for match in self.faint) if self.faint else 0.0

    def _frames(self) -> Iterator[tuple[str, Frame, Frame, Floats]]:
        """Those that both have, each with the cosines of its blocks' signatures."""
        for name in FRAMES:
            if (mine := self.a.frames.get(name)) and (theirs := self.b.frames.get(name)):
                yield name, mine, theirs, mine.signatures @ theirs.signatures.T

    def _same_address(self, mine: Frame, theirs: Frame) -> list[tuple[int, int]]:
        rows = {self.b.blocks[number].address[1:]: j for j, number in enumerate(theirs.members)}
        addresses = (self.a.blocks[number].address[1:] for number in mine.members)
        return [(i, rows[address]) for i, address in enumerate(addresses) if address in rows]

    def _worth_a_try(
        self, name: str, mine: Frame, theirs: Frame, scores: Floats, first: bool
    ) -> list[tuple[int, int]]:
        """The `first` frame always gets one try, so that there is a number to show."""
        order = np.argsort(-scores, axis=None)[:_TRIES]
        pairs = [divmod(int(index), scores.shape[1]) for index in order]
        if name == "values" and self.a.table and self.b.table:
            # This is for a copy whose anchors were shuffled too, so only a near copy is worth a try.
            return pairs[:1] if scores[pairs[0]] > SAME else []
        if name in ("kernels", "values") or not np.array_equal(mine.labels[0], theirs.labels[0]):
            # Where the anchors differ, or a frame's signatures are alike in all models, they prove nothing.
            namesakes = self._same_address(mine, theirs)
            return list(dict.fromkeys(pairs + namesakes[:: max(1, len(namesakes) // _TRIES)]))
        promising = [pair for pair in pairs if scores[pair] > _PROMISING]
        return pairs[:1] if first and not promising else promising

    def _match(self, name: str, i: int, j: int, least: float = _CLEAR) -> Match:
        """Match units by each description apart, and count those on which the two agree."""
        mine, theirs = self.a.frames[name], self.b.frames[name]
        a, b = self.a.blocks[mine.members[i]], self.b.blocks[theirs.members[j]]
        width = min(mine.descriptions.shape[3], theirs.descriptions.shape[3])
        shared = ((mine.labels[i] == theirs.labels[j]) & (mine.labels[i] != 0))[:width]
        first = mine.descriptions[i, :, : len(a.chosen), :width]
        second = theirs.descriptions[j, :, : len(b.chosen), :width]
        cosines = np.abs(centred(first, shared) @ centred(second, shared).mT)
        rows_a, rows_b = _agreeing(cosines, least)
        back_b, back_a = _agreeing(cosines.mT, least)
        if len(back_a) > len(rows_a):
            rows_a, rows_b = back_a, back_b
        if shared.sum() < FEWEST:
            return Match(a, b, name, 0.0, 0.0, (rows_a, rows_b))
        if len(rows_a) < FEWEST // 2:
            return Match(a, b, name, len(rows_a) / _PROBES, 0.0, (rows_a, rows_b))
        probes = max(min(_PROBES, len(a.chosen), len(b.chosen)), 2 * FEWEST)
        mask = shared.astype(np.float32)
        products = unit(first[:, rows_a] * mask) * unit(second[:, rows_b] * mask)
        cosine = float(np.abs(products.sum(axis=2)).mean())
        return Match(a, b, name, len(rows_a) / probes, cosine, (rows_a, rows_b))


def _agreeing(cosines: Floats, least: float) -> tuple[Indices, Indices]:
    """Of `[2, rows, columns]`. A column counts once, since a layer may hold many near copies of one unit."""
    probes = cosines[:, :_PROBES]
    first, second = probes.argmax(axis=2)
    rows = np.flatnonzero((first == second) & (probes.max(axis=2).mean(axis=0) > least))
    columns, places = np.unique(first[rows], return_index=True)
    return rows[places], columns
