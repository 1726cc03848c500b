"""What stands for what in two related fingerprints, and whether it is still in its place."""

import math
from collections.abc import Iterator
from statistics import median

import numpy as np

from terrain.checkpoint.tensors import Floats
from terrain.kinship.anchors import orthonormal
from terrain.kinship.corners import Corner
from terrain.kinship.fingerprint import Place
from terrain.kinship.matching import ANCHORED
from terrain.kinship.relation import IN_PLACE, Relation
from terrain.kinship.sampling import cosine
from terrain.kinship.transforms import Transform, match_stream
from terrain.model.sites import Address

_ANGLES = 0.2  # the correlation of the angles between anchors, in tables whose order could still be found


def counterparts(relation: Relation) -> Iterator[tuple[Address, Corner, Corner | None]]:
    """Each corner of the first model, with that of the same role in its layer's source or outside the layers."""
    theirs = {(Place.of(at), at.kind, at.role, at.expert): c for at, c in relation.b.corners.items()}
    ends = {key[1:]: corner for key, corner in theirs.items() if key[0].layer is None}
    for at, mine in relation.a.corners.items():
        role, place = (at.kind, at.role, at.expert), Place.of(at)
        if at.layer is None:
            yield at, mine, theirs.get((place, *role)) or ends.get(role)
        elif source := relation.sources.get(place) or relation.sources.get(place._replace(conv=True)):
            key = source._replace(conv=place.conv), at.kind, at.role
            # An MLP meets the first of the experts that were made from it.
            stand_in = 0 if at.expert is None else None
            yield at, mine, theirs.get((*key, at.expert)) or theirs.get((*key, stand_in))
        else:
            yield at, mine, None


def stream_transform(relation: Relation) -> Transform | None:
    """From the anchors. There are too few of them to give a rotation, but enough to show one."""
    if (table := relation.shared_table) is None:
        return None
    a, b = table
    sizes = a.shape[1], b.shape[1]
    # Most matrices face the stream, so if they are in place then it is, whatever became of the table.
    if a.shape == b.shape and (relation.in_place or cosine(a, b) > IN_PLACE):
        return Transform.in_place(*sizes)
    anchored = [match for match in relation.matches if match.frame in ANCHORED]
    if not anchored:
        return None
    if found := match_stream((a - a.mean(axis=0)).T, (b - b.mean(axis=0)).T):
        return found
    # After heavy training the order shows only a little above chance, which is known for orthonormal anchors.
    chance = math.sqrt(2 * math.log(2 * max(sizes)) / min(len(a), *sizes))
    if found := match_stream(orthonormal(a).T, orthonormal(b).T, least=1.1 * chance):
        return found
    if relation.table_angles < _ANGLES:
        return None
    unknown = np.empty((0, 0), np.float32)
    return Transform(sizes, unknown, unknown, cosine=median(match.cosine for match in anchored))


def blank(a: Corner, b: Corner) -> bool:
    """One of two matrices has no values left. A fingerprint has zeros for those that are not finite."""
    return a.is_matrix and bool(a.energy) != bool(b.energy)


def misplaced(a: Corner, b: Corner) -> bool:
    """Two matrices are unlike, or some rows or columns are, among others that are the same."""
    if not a.is_matrix or np.array_equal(a.values, b.values):
        return False
    for cosines in _line_cosines(a, b):
        lines = np.count_nonzero(cosines)  # a pruned line is not a moved one
        same = np.count_nonzero(cosines > 0.999)
        if 2 * same >= lines and 10 * np.count_nonzero(cosines[cosines != 0] < IN_PLACE) > lines:
            return True
    return cosine(a.values, b.values) <= IN_PLACE and cosine(a.folded, b.folded) <= IN_PLACE


def _line_cosines(a: Corner, b: Corner) -> Iterator[Floats]:
    """Column by column, and row by row."""
    for x, y in ((a.values.T, b.values.T), (a.values, b.values)):
        lengths = np.sqrt(np.vecdot(x, x)) * np.sqrt(np.vecdot(y, y))
        yield np.vecdot(x, y) / np.maximum(lengths, 1e-37)


def partly_moved(a: Corner, b: Corner) -> bool:
    """Some rows or columns are in place and others are not, as after a shuffle within small groups."""
    return any(np.quantile(each, 0.1) < np.median(each) / 2 for each in _line_cosines(a, b))
