"""Sort models into families, and give each family its tree."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, islice
from typing import NotRequired, TypedDict

import numpy as np

from terrain.aliases import Json
from terrain.formatting import format_number, format_percent
from terrain.kinship.edges import Edge
from terrain.kinship.evidence import Evidence, Steps
from terrain.kinship.fingerprint import Fingerprint
from terrain.kinship.merges import Merge
from terrain.kinship.mixtures import find_merges
from terrain.kinship.relation import Relation
from terrain.kinship.stacks import find_stacks, layer_shares
from terrain.kinship.tree import cheapest_tree
from terrain.kinship.twins import twins

_NEIGHBOURS = 12  # of each model, that are measured before the tree is drawn
_UNMEASURED, _AGAINST, _ROOT = 10.0, 50.0, 100.0  # as costs, where a relative change is at most 2
_STEP = 0.01  # and the cost of a step that need not change any value, so that the shorter story wins
_SHUFFLE = 0.5  # a size behind one is rough, and must not beat that of a relative in the same coordinates
_SLIGHT = 0.6


class Pair(TypedDict):
    """What is known of two models. Only the pairs that might be edges have the later fields."""

    related: bool | None
    reason: str
    evidence: Evidence
    same_start: Evidence | None
    size: NotRequired[float]
    steps: NotRequired[Steps]
    later: NotRequired[dict[str, str]]
    unexplained: NotRequired[int]
    remarks: NotRequired[list[str]]


@dataclass
class Zoo:
    """`known` is by the two fingerprints' keys, and may hold the pairs of an earlier run."""

    models: Sequence[Fingerprint]
    known: dict[str, Pair] = field(default_factory=dict)
    changed: bool = False

    def pair(self, a: Fingerprint, b: Fingerprint) -> Pair:
        a, b = (a, b) if a.key <= b.key else (b, a)
        if (key := f"{a.key} {b.key}") not in self.known:
            self.known[key], self.changed = _first_look(a, b), True
        return self.known[key]

    def measured(self, a: Fingerprint, b: Fingerprint) -> Pair:
        """Of two related models, with the steps between them."""
        if "steps" not in (pair := self.pair(a, b)):
            edge, self.changed = Edge(Relation(*sorted((a, b), key=lambda model: model.key))), True
            pair["size"] = pair.get("size", edge.size)
            pair.update({"steps": edge.steps, "later": edge.later, "unexplained": edge.unexplained})
            pair["remarks"] = edge.remarks
        return pair

    def survey(self, advance: Callable[[float], None] = lambda pairs: None) -> Json:
        """The families, their trees and merges, and the pairs that are neither related nor plainly apart."""
        homes = {model.name: [model] for model in self.models}
        others = []
        for a, b in combinations(self.models, 2):
            pair = self.pair(a, b)
            if pair["related"] and homes[a.name] is not homes[b.name]:
                homes[a.name] += homes[b.name]
                homes |= {model.name: homes[a.name] for model in homes[b.name]}
            elif pair["related"] is None or pair["same_start"]:
                others.append(([a.name, b.name], pair))
            advance(1)
        families, edges, merges = [], [], []
        for members in sorted({id(home): home for home in homes.values()}.values(), key=len, reverse=True):
            order, own_edges, own_merges = self._tree(sorted(members, key=lambda model: model.name))
            families.append(order)
            edges += own_edges
            merges += own_merges
        apart = [(names, pair) for names, pair in others if homes[names[0]] is not homes[names[1]]]
        unrelated = (
            self.pair(a, b) for a, b in combinations(self.models, 2) if homes[a.name] is not homes[b.name]
        )
        signs = (pair["evidence"] for pair in unrelated if not pair["same_start"])
        nearest = max(signs, key=lambda each: each["value"], default=None)
        return {
            "families": families,
            "edges": edges,
            "merges": merges,
            "same_start": [
                {"models": n, "evidence": p["same_start"]} for n, p in apart if p["related"] is False
            ],
            "undecided": [{"models": n, "reason": p["reason"]} for n, p in apart if p["related"] is None],
            "nearest_strangers": nearest,
        }

    def _tree(self, members: list[Fingerprint]) -> tuple[list[str], list[Json], list[Merge]]:
        """The names with each parent before its children, the edges in that order, and the merges."""
        merges, barred = _merges(members)
        self._measure_neighbours(members)
        parents = self._parents(members, merges, barred)
        children = defaultdict(list)
        for parent, child in zip(parents, members, strict=True):
            children[members[parent].name if parent >= 0 else None].append(child)
        by_name, order, edges = {model.name: model for model in members}, [], []
        waiting: list[tuple[Fingerprint | None, Fingerprint]] = [
            (None, root) for root in children[None][::-1]
        ]
        while waiting:
            above, model = waiting.pop()
            order.append(model.name)
            if merge := merges.get(model.name):
                edges += self._merge_edges(merge, by_name)
            elif above:
                edges.append(self._edge(above, model))
            waiting += [(model, child) for child in children[model.name][::-1]]
        return order, edges, [merges[name] for name in order if name in merges]

    def _merge_edges(self, merge: Merge, models: Mapping[str, Fingerprint]) -> list[Json]:
        """The main parent's first."""
        weights = _weights(merge)
        if merge["method"] == "stack":
            shares = (f"{format_percent(share)} from {name}" for name, share in weights.items())
            text = f"stack of layers, {', '.join(shares)}"
        else:
            terms = (f"{format_number(weight)} × {name}" for name, weight in weights.items())
            text = f"merge of {', '.join(terms)}"
        child = models[merge["model"]]
        return [self._edge(models[name], child, weight) | {"text": text} for name, weight in weights.items()]

    def _parents(
        self, members: Sequence[Fingerprint], merges: dict[str, Merge], barred: set[tuple[str, str]]
    ) -> list[int]:
        """Each member's parent, or −1. An edge's steps may rule it out, so the tree is drawn until all hold."""
        while True:
            parents = (cheapest_tree(self._costs(members, merges, barred))[1:] - 1).tolist()
            links = [(members[n], child) for n, child in zip(parents, members, strict=True) if n >= 0]
            unseen = [link for link in links if "steps" not in self.pair(*link)]
            for link in unseen:
                self.measured(*link)
            # What a merge cannot be the parent of, its children cannot be either.
            inherited = {(b.name, other) for a, b in links for name, other in barred if name == a.name}
            if not unseen and inherited <= barred:
                return parents
            barred = barred | inherited

    def _measure_neighbours(self, members: Sequence[Fingerprint]) -> None:
        """A pair of two shapes takes a closer look to size, so in a large family only the likeliest get one."""
        outlines = np.stack([model.outline for model in members])
        for model, likeness in zip(members, outlines @ outlines.T, strict=True):
            ranked = (members[number] for number in np.argsort(-likeness, kind="stable"))
            relatives = (
                other for other in ranked if other is not model and self.pair(model, other)["related"]
            )
            for other in islice(relatives, _NEIGHBOURS):
                if "size" not in self.pair(model, other):
                    self.measured(model, other)

    def _costs(
        self, members: Sequence[Fingerprint], merges: dict[str, Merge], barred: set[tuple[str, str]]
    ) -> np.ndarray:
        """Of making each member the parent of each other, after a root that stands for no model."""
        numbers = {model.name: number for number, model in enumerate(members)}
        sizes = np.full((len(members), len(members)), np.inf)
        # A quantised model is an unlikely parent of one that is not, even where a disguise hides the step.
        coarse = np.array([model.coarse for model in members])
        against = coarse[:, None] & ~coarse
        for (i, a), (j, b) in combinations(enumerate(members), 2):
            if (pair := self.pair(a, b))["related"]:
                size = pair.get("size", _UNMEASURED)
                if "steps" in pair:
                    size += _STEP * len(pair["steps"].keys() - {"trained", "quantised"})
                    size += _SHUFFLE * bool(pair["steps"].keys() & {"permuted", "rotated"})
                    size += _STEP * len(pair.get("remarks", ()))
                    against[i, j] |= a.name in pair["later"]
                    against[j, i] |= b.name in pair["later"]
                sizes[i, j] = sizes[j, i] = size
        # Between equal choices, the model that is nearest to all the others is the likelier parent.
        remoteness = np.where(sizes < _UNMEASURED, sizes, 1).mean(axis=1)
        costs = sizes + _AGAINST * against + 1e-4 * remoteness[:, None]
        roots = _ROOT + 1e-2 * remoteness
        for parent, child in barred:
            costs[numbers[parent], numbers[child]] = np.inf
        for name, merge in merges.items():
            main_parent = next(iter(_weights(merge)))
            costs[:, numbers[name]], roots[numbers[name]] = np.inf, 10 * _ROOT
            costs[numbers[main_parent], numbers[name]] = 0
        return np.pad(np.vstack([roots, costs]), ((0, 0), (1, 0)), constant_values=np.inf)

    def _edge(self, parent: Fingerprint, child: Fingerprint, weight: float | None = None) -> Json:
        pair = self.measured(parent, child)
        later = pair["later"] if weight is None else {child.name: "merge"}
        direction = None if parent.name in later else later.get(child.name)
        return {
            "parent": parent.name,
            "child": child.name,
            "directed": direction is not None,
            "direction": direction,
            "weight": weight,
            "size": pair["size"],
            "steps": pair["steps"] if weight is None else {},
            "unexplained": pair["unexplained"],
            "evidence": pair["evidence"],
            "text": _text(pair) + (f" ({direction})" if direction and direction not in pair["steps"] else ""),
        }


def _merges(members: Sequence[Fingerprint]) -> tuple[dict[str, Merge], set[tuple[str, str]]]:
    """The merges and stacks by name, and the pairs (merge, model) that cannot be an edge."""
    shapes = defaultdict(list)
    for model in members:
        shapes[model.flat.shapes].append(model)
    merges = find_stacks(members)
    barred = {(name, parent) for name, stack in merges.items() for parent in stack["coefficients"]}
    for group in shapes.values():
        found, more = find_merges(group)
        merges, barred = found | merges, barred | more
    return merges, barred


def _weights(merge: Merge) -> dict[str, float]:
    """Of its parents, the largest first."""
    weights = layer_shares(merge) if merge["method"] == "stack" else merge["coefficients"]
    return dict(sorted(weights.items(), key=lambda entry: -entry[1]))


def _text(pair: Pair) -> str:
    parts = [", ".join(pair["steps"])] if pair["steps"] else []
    if pair["size"] and {"trained", "quantised"} & pair["steps"].keys():
        parts.append(f"{format_percent(pair['size'])} change")
    parts += pair.get("remarks", ())
    if parts:
        return "; ".join(parts)
    return "the same wherever sampled" + (", up to rounding" if pair["size"] else "")


def _first_look(a: Fingerprint, b: Fingerprint) -> Pair:
    """Most relatives have the same shapes and differ little, which one subtraction shows."""
    if a.flat.shapes == b.flat.shapes and a.blocks and b.blocks and not (a.gap or b.gap):
        changes = a.flat.changes(b.flat)
        if changes.max() < _SLIGHT and a.flat.varied and not twins(a, b):
            size = float(np.sqrt(np.mean(changes**2)))
            evidence = Evidence(statistic="cosine of the matrices", value=1 - size**2 / 2, chance=0.0)
            reason = "the matrices are alike as they are stored"
            return Pair(related=True, reason=reason, evidence=evidence, same_start=None, size=size)
    relation = Relation(a, b)
    return Pair(
        related=relation.related,
        reason=relation.reason,
        evidence=relation.evidence,
        same_start=relation.same_start,
    )
