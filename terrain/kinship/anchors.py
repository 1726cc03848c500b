"""Directions in a residual stream that have a meaning outside the model: tokens, or a patch's pixels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from terrain.checkpoint.tensors import Floats
from terrain.kinship.sampling import Indices, finite, take_rows, unit, whitened
from terrain.kinship.vocabulary import Vocabulary, anchor_tokens
from terrain.model.layout import Layout
from terrain.model.sites import Weight
from terrain.model.spaces import Space
from terrain.model.views import through

ANCHORS = 96


@dataclass(frozen=True)
class Anchors:
    """A vector for each slot, and a label that says what stands there. The label of an empty slot is 0."""

    labels: Indices
    vectors: Floats

    @cached_property
    def axes(self) -> Floats:
        """`[slots, width]`, orthonormal. They turn with the stream, so projections on them do not."""
        return orthonormal(self.vectors, self.labels != 0)


def orthonormal(vectors: Floats, present: NDArray[np.bool_] | None = None) -> Floats:
    """Centred, normalised and then made orthonormal with the least change."""
    kept = np.ones(len(vectors), bool) if present is None else present
    return whitened(unit(vectors - vectors[kept].mean(axis=0)) * kept[:, None], damping=0.1)


def entrance(layout: Layout, component: str | None, stream: Space | None, width: int) -> Weight | None:
    """The table or patch embedding that writes a stream. A decoder may share its encoder's table."""
    weights = [w for at, w in [*layout.items(), *layout.aliases.items()] if at.component == component]
    inputs = [w for w in weights if w.wiring.reads and w.wiring.reads.kind in ("tokens", "pixels")]
    fitting = [w for w in inputs if w.is_matrix and w.shape[1 if w.wiring.lookup else 0] == width]
    own = [w for w in fitting if w.wiring.writes == stream]
    return next(iter(own or [w for w in fitting if w.wiring.lookup]), None)


def item_count(table: Weight) -> int:
    """How many tokens or pixels an entrance has."""
    return table.shape[0] if table.wiring.lookup else table.size // table.shape[0]


def item_vectors(table: Weight, items: Indices) -> Floats:
    """What an entrance writes for each of these tokens or pixels, with its norm folded in."""
    if table.wiring.lookup:
        return finite(through(table.wiring.folding(), take_rows(table, items)))
    values = (table.folded if table.foldable else table).read()
    return finite(values.reshape(len(values), -1).T[items])


def stream_anchors(table: Weight, tokens: Vocabulary) -> dict[str, Anchors]:
    """By row, and by text where there is a tokenizer: either may be all that two models have in common."""
    count = item_count(table)
    if table.wiring.lookup:
        first = 1024 if count >= 1024 + ANCHORS else 0  # past the special and unused tokens
        rows = np.arange(first, min(first + ANCHORS, count))
    else:
        rows = np.sort(np.random.default_rng(0).permutation(count)[:ANCHORS])
    chosen = {"rows": [(int(row) + 1, int(row)) for row in rows] + [None] * (ANCHORS - len(rows))}
    if tokens and table.wiring.lookup:
        chosen["tokens"] = anchor_tokens(tokens, count, ANCHORS)
    anchors = {}
    for frame, slots in chosen.items():
        labels, items = np.array([slot or (0, 0) for slot in slots]).T
        if labels.any():
            anchors[frame] = Anchors(labels, item_vectors(table, items) * (labels != 0)[:, None])
    return anchors
