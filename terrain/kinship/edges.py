"""How two related models differ, as far as their fingerprints show."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median

import numpy as np

from terrain.checkpoint.tensors import Floats
from terrain.kinship.corners import Corner
from terrain.kinship.counterparts import blank, counterparts, misplaced, partly_moved, stream_transform
from terrain.kinship.evidence import Step, Steps, collect, step
from terrain.kinship.fingerprint import Place
from terrain.kinship.pieces import (
    COMPUTED,
    Piece,
    rescaled,
    rescaling_step,
    storage_steps,
    training_step,
    typical_change,
)
from terrain.kinship.relation import IN_PLACE, Relation
from terrain.kinship.sampling import centred_cosine, unit
from terrain.kinship.steps import later_models, layer_steps, new_layers, space_steps
from terrain.kinship.transforms import Transform
from terrain.model.sites import Address

_STILL = 0.5  # less than the change from moving a fifth of the units, and fewer are not called a shuffle
_DESCRIBED = 0.03  # the change that eight bits leave in a unit's description


@dataclass(frozen=True)
class Edge:
    """The steps between two related models, and the size of the change."""

    relation: Relation

    @cached_property
    def steps(self) -> Steps:
        steps = collect(
            layer_steps(self.relation),
            space_steps(self._transforms, self._names),
            self._token_order(),
            self._lost_heads(),
            rescaling_step(list(self._rescaled.values())),
            storage_steps(self._pieces, self._names),
            training_step([*self._pieces, *self._disguised], self._names),
            self._trained_units(),
            new_layers(self.relation),
        )
        if self._moved and "trained" in steps:
            steps["trained"]["value"] = self.size
        return steps

    @cached_property
    def size(self) -> float:
        """The relative change of the matrices once aligned, as a root mean square."""
        matrices = [piece for piece in self._pieces if piece.a.is_matrix]
        if matrices and not self._moved:
            return typical_change(matrices)
        changes = [piece.change for piece in [*matrices, *self._disguised]]
        changes += self._unit_changes if self._exact_units or not changes else []
        return float(np.sqrt(np.mean(np.square(changes or [1.0]))))

    @cached_property
    def later(self) -> dict[str, str]:
        """By name, the evidence that a model came later. With evidence for both, neither is the parent."""
        a, b = self.relation.a, self.relation.b
        if a.run and a.run == b.run and a.step is not None and b.step is not None and a.step != b.step:
            return {(a if a.step > b.step else b).name: "step number"}
        words = {"trained": "low-rank update", "reordered": "stacked"}
        return {
            name: words.get(found, found) for name, found in later_models(self.steps, self._names).items()
        }

    @property
    def unexplained(self) -> int:
        """Matrices that are not alike as stored, although no step says why. Heads may be shuffled."""
        if self._moved:
            return 0
        addresses = [at for at, (a, b) in self._corners.items() if at in self._misplaced and not blank(a, b)]
        return sum(at.layer is not None or not self._moved_tokens for at in addresses)

    @property
    def remarks(self) -> list[str]:
        """Differences that are no step, and what the sample leaves open."""
        matrices = [(at, a, b) for at, a, b in self._counterparts if a.is_matrix]
        ends = [(a, b) for at, a, b in matrices if at.layer is None]
        paired = sum(b is not None for _, b in ends)
        theirs = sum(at.layer is None and each.is_matrix for at, each in self.relation.b.corners.items())
        counts = {
            "not in place": self.unexplained,
            "zero or not finite in one model": sum(blank(a, b) for a, b in self._corners.values()),
        }
        if "trained" not in self.steps:  # training often brings a new head or new tokens
            resized = sum(b is not None and a.shape != b.shape for a, b in ends)
            counts["of another size"] = 0 if self._moved else resized
            counts["in only one model"] = len(ends) - paired + max(theirs - paired, 0)
        remarks = [
            f"{count} {'matrix is' if count == 1 else 'matrices are'} {state}"
            for state, count in counts.items()
            if count
        ]
        if "trained" in self.steps and not self.size:
            remarks.append("only vectors changed")
        if self._moved and "trained" not in self.steps:
            remarks.append("slight training is not ruled out")
        return remarks

    @property
    def _names(self) -> tuple[str, str]:
        return self.relation.a.name, self.relation.b.name

    @cached_property
    def _corners(self) -> dict[Address, tuple[Corner, Corner]]:
        """The counterparts that have one shape."""
        return {at: (a, b) for at, a, b in self._counterparts if b and a.shape == b.shape}

    @cached_property
    def _misplaced(self) -> set[Address]:
        return {at for at, pair in self._corners.items() if misplaced(*pair)}

    @cached_property
    def _rescaled(self) -> dict[Address, tuple[Corner, Corner]]:
        return {at: pair for at, pair in self._corners.items() if rescaled(*pair)}

    @cached_property
    def _counterparts(self) -> list[tuple[Address, Corner, Corner | None]]:
        return list(counterparts(self.relation))

    @cached_property
    def _stream(self) -> Transform | None:
        return stream_transform(self.relation)

    @cached_property
    def _moved_tokens(self) -> tuple[Floats, Floats] | None:
        """The anchors' vectors, if they are alike token by token, and not row by row."""
        tables = self.relation.a.table, self.relation.b.table
        if not all({"tokens", "rows"} <= table.keys() for table in tables):
            return None
        if (shared := self.relation.shared_table) is None:
            return None
        by_token, by_row = centred_cosine(*shared), centred_cosine(*(t["rows"].vectors for t in tables))
        return shared if by_token > max(IN_PLACE, 2 * by_row) else None

    def _token_order(self) -> Iterator[tuple[str, Step]]:
        if self._moved_tokens:
            evidence = "cosine of a token with its counterpart", centred_cosine(*self._moved_tokens), 0.0
            yield "permuted", step(*evidence, "the tokens are in another order")

    def _lost_heads(self) -> Iterator[tuple[str, Step]]:
        """Heads are not described, but attention that is smaller on a stream of the same width has lost some."""
        if self._stream and self._stream.sizes[0] != self._stream.sizes[1]:
            return
        sizes = [
            (math.prod(a.shape), math.prod(b.shape))
            for at, a, b in self._counterparts
            if b and at.kind == "attention" and a.is_matrix
        ]
        totals = [sum(size[side] for size in sizes) for side in (0, 1)]
        if totals[0] != totals[1]:
            evidence = "cosine of a layer with its source", median(self.relation.links.values()), 0.0
            text = f"{min(totals) / max(totals):.0%} of the attention weights are left"
            yield "pruned", step(*evidence, text, self._names[totals[1] < totals[0]])

    @cached_property
    def _transforms(self) -> list[tuple[str, Transform]]:
        mine, theirs = self.relation.a.flat, self.relation.b.flat
        if mine.shapes == theirs.shapes and mine.varied and mine.changes(theirs).max() < _STILL:
            return []
        found = [("dimensions of the stream", self._stream)] if self._stream else []
        for match in self.relation.matches:
            a, b = match.a.chosen[match.rows[0]], match.b.chosen[match.rows[1]]
            each = Transform((match.a.count, match.b.count), a, b, cosine=match.cosine)
            if each.descents < 0.2:  # a few wrong matches are no shuffle
                each = replace(each, a=np.sort(a), b=np.sort(b))
            if (Place.of(match.a.address), Place.of(match.b.address)) in self.relation.links:
                found.append(("filters" if match.a.address.kind == "conv" else "neurons", each))
        return found

    @cached_property
    def _moved(self) -> bool:
        return any(
            t.rotates or t.descents or t.factors is not None or t.sizes[0] != t.sizes[1]
            for _, t in self._transforms
        )

    @cached_property
    def _pieces(self) -> list[Piece]:
        """The corners that can be compared as they are, or with their gains folded in."""
        # Whatever moved a matrix has moved its bias too, perhaps beyond the corner of another matrix.
        disguised = self._moved or self._rescaled or self._misplaced
        tokens = self._moved_tokens
        pieces = [Piece(_plain(tokens[0]), _plain(tokens[1]), COMPUTED)] if tokens else []
        for at, (a, b) in self._corners.items():
            if at in self._rescaled:
                pieces.append(Piece(replace(a, values=a.folded), replace(b, values=b.folded), COMPUTED))
            elif not a.is_matrix:
                pieces += [] if disguised else [Piece(a, b)]
            elif at not in self._misplaced and not (self._moved and partly_moved(a, b)):
                pieces.append(Piece(a, b))
        return pieces

    @cached_property
    def _disguised(self) -> list[Piece]:
        """The anchors' vectors in shared coordinates, or under a rotation the angles between them."""
        if not (self._moved and self._stream and (table := self.relation.shared_table)):
            return []
        stream, (a, b) = self._stream, table
        if stream.rotates:
            if stream.sizes[0] != stream.sizes[1]:
                return []
            a, b = (unit(vectors - vectors.mean(axis=0)) for vectors in table)
            a, b = a @ a.T, b @ b.T
        else:
            a, b = a[:, stream.a], b[:, stream.b] * (1 if stream.factors is None else stream.factors)
            a, b = (unit(vectors - vectors.mean(axis=1, keepdims=True)) for vectors in (a, b))
        return [Piece(_plain(a), _plain(b), 2 * COMPUTED if stream.rotates else COMPUTED)]

    @property
    def _exact_units(self) -> bool:
        """A unit's description stays the same as long as none of its inputs are gone."""
        mine, theirs, matches = self.relation.a.corners, self.relation.b.corners, self.relation.matches
        return bool(matches) and all(
            mine[m.a.address].shape[1:] == theirs[m.b.address].shape[1:] for m in matches
        )

    @property
    def _unit_changes(self) -> list[float]:
        exact = [m.change for m in self.relation.matches if m.frame not in ("kernels", "values")]
        return exact or [m.change for m in self.relation.matches]

    def _trained_units(self) -> Iterator[tuple[str, Step]]:
        """Where a disguise leaves no corner to compare."""
        coarse = any(
            c.roundoff is None or c.roundoff > COMPUTED for pair in self._corners.values() for c in pair
        )
        if self._moved and self._exact_units and not coarse and median(self._unit_changes) > _DESCRIBED:
            yield "trained", step("relative change", self.size, 2**0.5, "the weights changed")


def _plain(values: Floats) -> Corner:
    return Corner(values.shape, "float32", None, values, 0.0)
