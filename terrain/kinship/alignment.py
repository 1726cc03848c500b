"""Bring the paired weights of two related models into the same coordinates, so that what is left is change."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from terrain.kinship.corners import corner, relative_change
from terrain.kinship.evidence import Step, Steps, collect
from terrain.kinship.gauges import fold_all, fold_moved_gains, scale_stream
from terrain.kinship.members import Couple
from terrain.kinship.pieces import COMPUTED, Piece, rescaled, storage_steps, training_step
from terrain.kinship.relation import Relation
from terrain.kinship.spaces import Solver
from terrain.kinship.steps import layer_steps, new_layers, space_steps
from terrain.kinship.transforms import Transform
from terrain.kinship.vocabulary import Vocabulary
from terrain.model.layout import Layout
from terrain.model.sites import Address, Weight

_CLOSE = 0.2  # a matrix that has changed by less than this is in place


@dataclass
class Alignment:
    """`weights` has, by the first model's address, the pairs that are not to be compared as they are stored.

    `rounding` has the relative change that arithmetic may leave in those that took any, even in a perfect copy.
    `resized` are those whose two shapes a step explains, and `explained` those whose change is that of
    quantising or of zeros. `steps` has `trained` only as far as a sample shows it.
    """

    weights: dict[Address, tuple[Weight, Weight]] = field(default_factory=dict)
    rounding: dict[Address, float] = field(default_factory=dict)
    resized: set[Address] = field(default_factory=set)
    explained: set[Address] = field(default_factory=set)
    steps: Steps = field(default_factory=dict)


def align(
    relation: Relation,
    couples: Sequence[Couple],
    layouts: tuple[Layout, Layout],
    tokens: tuple[Vocabulary, Vocabulary],
) -> Alignment:
    """Of two related models, given their paired weights."""
    stored = {
        couple.address: Piece(
            relation.a.corners.get(couple.address) or corner(couple.a),
            relation.b.corners.get(couple.partner) or corner(couple.b),
        )
        for couple in couples
        if couple.a.is_matrix and couple.a.shape == couple.b.shape
    }
    close = {at for at, piece in stored.items() if relative_change(piece.a.values, piece.b.values) < _CLOSE}
    transforms: list[tuple[str, Transform]] = []
    rescaling: list[tuple[str, Step]] = []
    # Most relatives are fine-tunes, whose corners show at once that nothing has moved.
    in_place = len(close) == len(stored) and all(couple.a.shape == couple.b.shape for couple in couples)
    if not in_place or tokens[0] != tokens[1] or any(rescaled(piece.a, piece.b) for piece in stored.values()):
        transforms = Solver(couples, close, tokens, _head_sizes(couples, layouts)).solve()
        if any(units.endswith("stream") and each.rotates for units, each in transforms):
            fold_all(couples)
        else:
            rescaling += fold_moved_gains(couples)
        if len(close) < len(stored):
            rescaling += scale_stream(couples)
    # The transforms were fitted on all the weights, so the coarsest type limits them all.
    roundoffs = [weight.stored.roundoff or 0.0 for couple in couples for weight in (couple.a, couple.b)]
    alignment, rounding = Alignment(), min(2 * max(roundoffs, default=0.0), COMPUTED) + 1e-4
    for couple in couples:
        a, b = couple.aligned()
        if a is not couple.a or b is not couple.b:
            alignment.weights[couple.address] = a, b
            alignment.rounding |= {couple.address: rounding} if couple.computed else {}
            alignment.resized |= {couple.address} if a.shape == b.shape and _pruned(couple) else set()
    pieces = {at: piece for at, piece in stored.items() if at not in alignment.weights}
    for at, (a, b) in alignment.weights.items():
        if a.is_matrix and a.shape == b.shape and at.kind != "embedding":
            pieces[at] = Piece(corner(a), corner(b), alignment.rounding.get(at, 0.0))
    names, samples = (relation.a.name, relation.b.name), list(pieces.values())
    storage = list(storage_steps(samples, names))
    if storage:
        coded = (at for at, piece in pieces.items() if piece.quantised or piece.sparse is not None)
        alignment.explained = {at for at in coded if not pieces[at].trained}
    alignment.steps = collect(
        layer_steps(relation),
        space_steps(transforms, names),
        rescaling,
        storage,
        new_layers(relation),
        training_step([*samples, *_vectors(relation, couples, alignment)], names),
    )
    return alignment


def _vectors(relation: Relation, couples: Sequence[Couple], alignment: Alignment) -> Iterator[Piece]:
    for couple in couples:
        mine, theirs = relation.a.corners.get(couple.address), relation.b.corners.get(couple.partner)
        if (
            mine
            and theirs
            and not mine.is_matrix
            and mine.shape == theirs.shape
            and couple.address not in alignment.weights
        ):
            yield Piece(mine, theirs)


def _pruned(couple: Couple) -> bool:
    """The sizes differ only in spaces inside the model. A table that lost rows may have been cut short."""
    resized = [space for axis, space in couple.spaces() if len({*couple.sizes(axis)}) > 1]
    return not any(space and space[1].kind in ("tokens", "positions") for space in resized)


def _head_sizes(couples: Sequence[Couple], layouts: tuple[Layout, Layout]) -> dict[Address, int]:
    """By the first model's addresses, where both models have heads of one size."""
    mine, theirs = (
        {address: site.head_size for site in layout.sites if site.head_size for address, _ in site.items()}
        for layout in layouts
    )
    both = (couple for couple in couples if mine.get(couple.address, 0) == theirs.get(couple.partner))
    return {couple.address: mine[couple.address] for couple in both}
