"""Are two models related, and which layer of one comes from which of the other?"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from terrain.checkpoint.tensors import Floats
from terrain.kinship.evidence import Evidence
from terrain.kinship.fingerprint import Fingerprint, Place
from terrain.kinship.matching import (
    ANCHORED,
    DOUBTFUL,
    FAINTLY_DOUBTFUL,
    FAINTLY_RELATED,
    RELATED,
    SAME,
    Match,
    Matcher,
)
from terrain.kinship.sampling import Indices, centred_cosine, cosine, unit
from terrain.kinship.transforms import Transform, match_stream
from terrain.kinship.twins import may_be_ancestor, twins
from terrain.kinship.units import FEWEST

IN_PLACE = 0.4  # the cosine that a layer's matrices keep, as stored, if one model derives from the other
_SPREADS = 6
_COPY = 0.999  # the cosine of two descriptions of a unit that was only disguised
_UNTOLD = "they share a random start, and too little learning to tell if any training was shared too"

Link = tuple[Place, Place]


class Verdict(NamedTuple):
    """`same_start` is the evidence of one initialisation, where that explains the likeness or may do so."""

    related: bool | None
    reason: str
    same_start: Evidence | None = None


@dataclass(frozen=True)
class Relation:
    """What two fingerprints say of each other. Each part is worked out when it is first asked for."""

    a: Fingerprint
    b: Fingerprint

    @property
    def related(self) -> bool | None:
        return self._verdict.related

    @property
    def reason(self) -> str:
        return self._verdict.reason

    @property
    def same_start(self) -> Evidence | None:
        return self._verdict.same_start

    @cached_property
    def evidence(self) -> Evidence:
        """The strongest kind: units with a counterpart, a layer's cosine as stored, or faint counterparts."""
        best = self._matcher.best
        if self.in_place and self._share < RELATED:
            return {"statistic": "cosine of a layer", "value": max(self.in_place.values()), "chance": 0.0}
        statistic, value = "share of a layer's neurons that match", self._share
        if self._only_faint:
            statistic, value = (
                "share of the median layer's neurons that match faintly",
                self._matcher.faint_share,
            )
        return {"statistic": statistic, "value": value, "chance": best.chance if best else None}

    @property
    def matches(self) -> list[Match]:
        """For each block of either model, its best counterpart, if it has one."""
        if self._only_faint:
            return [match for match in self._matcher.faint if match.cosine]
        return self._matcher.clear

    @cached_property
    def in_place(self) -> dict[Link, float]:
        """Layers of which most matrices are alike without any alignment, with the mean cosine of those."""
        counts, votes, sums, sizes = np.zeros((4, len(self.a.places), len(self.b.places)))
        for first, second, products, size in self._corner_products():
            cells, alike = np.ix_(first, second), products > IN_PLACE
            counts[cells] += 1
            if alike.any():
                votes[cells] += alike
                sums[cells] += products * alike
                sizes[cells] += size * alike
        means = sums / np.maximum(votes, 1)
        found = (2 * votes > counts) & (means * np.sqrt(sizes) > _SPREADS)
        pairs = {(self.a.places[i], self.b.places[j]): float(means[i, j]) for i, j in np.argwhere(found)}
        # What stands outside the layers, such as a fixed filter bank, may be the same in unrelated models.
        layered = all(any(place.layer is not None for place in side.places) for side in (self.a, self.b))
        return {
            pair: min(mean, 1.0) for pair, mean in pairs.items() if pair[0].layer is not None or not layered
        }

    @cached_property
    def links(self) -> dict[Link, float]:
        """Pairs of layers of which one comes from the other, with their cosine. Each is the best for one side."""
        if not self.related:
            return {}
        scores = self._layer_cosines()
        # Among copies of one layer, the one at the same depth comes first.
        ranked = sorted(scores, key=lambda pair: scores[pair] + 0.02 * (pair[0][1:] == pair[1][1:]))
        best_a, best_b = {pair[0]: pair for pair in ranked}, {pair[1]: pair for pair in ranked}
        links = {}
        for pair in ranked:
            rivals = best_a[pair[0]], best_b[pair[1]]
            # Neighbouring layers share some units, so a second copy has to be nearly as good as the first.
            if pair in rivals and scores[pair] > 0.85 * max(scores[rival] for rival in rivals):
                links[pair] = scores[pair]
        if all(mine[1:] == theirs[1:] for mine, theirs in links):
            free = {place[1:]: place for place in self.b.places if place not in best_b}
            for mine in self.a.places:
                theirs = free.get(mine[1:])
                if theirs and mine not in best_a and not self._foreign(mine, theirs):
                    links[mine, theirs] = IN_PLACE
        return links

    @cached_property
    def sources(self) -> dict[Place, Place]:
        """For each layer of the first model that has one, its best counterpart in the second."""
        return dict(self.links.keys())

    @cached_property
    def shared_table(self) -> tuple[Floats, Floats] | None:
        """The vectors of the anchors that both models have."""
        for frame in ANCHORED:
            if (a := self.a.table.get(frame)) and (b := self.b.table.get(frame)):
                shared = (a.labels == b.labels) & (a.labels != 0)
                if shared.sum() >= 2 * FEWEST:
                    return a.vectors[shared], b.vectors[shared]
        return None

    @cached_property
    def table_angles(self) -> float:
        """The correlation of the angles between the shared anchors, which no rotation changes."""
        if self.shared_table is None:
            return 0.0
        directions = (unit(vectors - vectors.mean(axis=0)) for vectors in self.shared_table)
        mine, theirs = ((each @ each.T)[np.triu_indices(len(each), 1)] for each in directions)
        return cosine(mine - mine.mean(), theirs - theirs.mean())

    @cached_property
    def _matcher(self) -> Matcher:
        return Matcher(self.a, self.b)

    @property
    def _share(self) -> float:
        return self._matcher.best.agreement if self._matcher.best else 0.0

    @property
    def _only_faint(self) -> bool:
        """The relation rests on faint counterparts alone."""
        return bool(self.related) and not self.in_place and self._share < RELATED

    @cached_property
    def _verdict(self) -> Verdict:
        if self.in_place:
            return self._as_twins() or Verdict(True, "a layer's matrices are alike as they are stored")
        matched = f"{self._share:.0%} of a layer's strongest units have a counterpart"
        if self._share >= RELATED:
            return self._as_twins() or Verdict(True, matched)
        # Twins have faint counterparts too.
        same_start = self._faint_likeness()
        faint = 0.0 if same_start else self._matcher.faint_share
        faintly_matched = f"{faint:.0%} of the median layer's strongest units have a faint counterpart"
        if faint >= FAINTLY_RELATED:
            return self._as_twins() or Verdict(True, faintly_matched)
        if self._share >= DOUBTFUL:
            return Verdict(None, f"{matched}: too few to be sure")
        if faint >= FAINTLY_DOUBTFUL:
            return Verdict(None, f"{faintly_matched}: too few to be sure")
        if doubt := self._doubt():
            return Verdict(None, doubt)
        if same_start and may_be_ancestor(self.a, self.b):
            return Verdict(None, _UNTOLD, same_start)
        return Verdict(False, "no layer of one has a counterpart in the other", same_start)

    def _as_twins(self) -> Verdict | None:
        if not self.in_place and (best := self._matcher.best) and best.cosine > _COPY:
            return None
        if not (found := twins(self.a, self.b, self._stream_order())):
            return None
        if found.sure:
            return Verdict(
                False, "they share a random start, and little of what they learned", found.evidence
            )
        return Verdict(None, _UNTOLD, found.evidence)

    def _stream_order(self) -> Transform | None:
        if self.in_place or self.shared_table is None:
            return None
        mine, theirs = ((vectors - vectors.mean(axis=0)).T for vectors in self.shared_table)
        return match_stream(mine, theirs)

    def _doubt(self) -> str | None:
        """Why two models cannot be called unrelated, although no layers match."""
        for side in (self.a, self.b):
            if side.update:
                return f"{side.name} is a low-rank update, so name it with its base, as BASE+LORA"
            if side.gap:
                return f"in {side.name}, {side.gap}"
            if not side.blocks:
                return f"{side.name} has no matrix large enough to tell"
        if (self.a.blocks_left_out or self.b.blocks_left_out) and not self._tables_differ():
            return "only some layers were read, and none of those match; `terrain compare` reads all"
        if self.shared_table and centred_cosine(*self.shared_table) > SAME:
            return "they share their embeddings, but no layer of one has a counterpart in the other"
        return None

    def _tables_differ(self) -> bool:
        """Then the layers that were left out could not have matched either, since they rest on the anchors."""
        if self.shared_table is None:
            return bool(self.a.table) != bool(self.b.table)
        return self.table_angles < 0.9

    def _faint_likeness(self) -> Evidence | None:
        """What long trainings from one random seed keep, value by value."""
        cosines, values = [], 0
        for first, second, products, size in self._corner_products():
            mine = [self.a.places[n].layer for n in first]
            theirs = [self.b.places[n].layer for n in second]
            same = [products[i, theirs.index(layer)] for i, layer in enumerate(mine) if layer in theirs]
            cosines += same
            values += size * len(same)
        if len(cosines) < 4 or np.mean(np.array(cosines) > 0) < 0.85:
            return None
        # The median, since a few matrices are alike by design, such as those that start as the identity.
        if (middle := float(np.median(cosines))) < _SPREADS / math.sqrt(values):
            return None
        return {"statistic": "median cosine of the matrices", "value": middle, "chance": 0.0}

    def _corner_products(self) -> Iterator[tuple[Indices, Indices, Floats, int]]:
        """For each role: the layers that have it in each model, their corners' cosines, and a corner's size."""
        for role in self.a.patterns.keys() & self.b.patterns.keys():
            (first, mine), (second, theirs) = self.a.patterns[role], self.b.patterns[role]
            yield first, second, mine @ theirs.T, mine.shape[1]

    def _layer_cosines(self) -> dict[Link, float]:
        """Units are matched only if some layer is not found as it is stored."""
        scores = dict(self.in_place)
        placed = {link[0] for link in scores}, {link[1] for link in scores}
        described = ({Place.of(units.address) for units in side.blocks} for side in (self.a, self.b))
        if any(places - found for places, found in zip(described, placed, strict=True)):
            for match in self.matches:
                link = Place.of(match.a.address), Place.of(match.b.address)
                scores[link] = max(match.cosine, self.in_place.get(link, 0))
        return scores

    def _foreign(self, mine: Place, theirs: Place) -> bool:
        """Two layers evidently share nothing. One that is damaged, or too small to tell, keeps its place."""
        own = {at[2:]: corner for at, corner in self.a.matrices.items() if Place.of(at) == mine}
        others = {at[2:]: corner for at, corner in self.b.matrices.items() if Place.of(at) == theirs}
        if own.keys() != others.keys():
            return False
        for role, a in own.items():
            b = others[role]
            telling = a.shape == b.shape and a.values.size >= 256 and a.energy and b.energy
            if not telling or cosine(a.values, b.values) >= 0.2:
                return False
        return True
