"""Align two attention blocks: the order of their heads, and the basis inside each."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from terrain.checkpoint.tensors import Floats
from terrain.kinship.corners import relative_change
from terrain.kinship.members import Member
from terrain.kinship.sampling import Indices, cosine, unit
from terrain.kinship.transforms import Transform, match_units

Heads = tuple[Floats, Floats]  # of each model: [heads, head size, features]
_FORM = 32  # dimensions of the stream in which a head's two bilinear forms are compared


def align_heads(block: Mapping[str, Member], size: int, rotary: bool) -> Iterator[tuple[str, Transform]]:
    """Move the members q, k, v and o, whose other axes are aligned already. It yields what was found.

    All four get one order, so heads that were shuffled in only some of them are left to show as a change.
    """
    heads = {role: _by_head(member, size) for role, member in block.items()}
    groups = [len(heads["q"][side]) // len(heads["k"][side]) for side in (0, 1)]
    order = match_units(_forms(heads, 0, groups[0]), _forms(heads, 1, groups[1]))
    if order is None:
        return
    shared = np.unique(np.stack([order.a // groups[0], order.b // groups[1]]), axis=1)
    if len(set(shared[0])) < shared.shape[1] or len(set(shared[1])) < shared.shape[1]:
        return  # queries that shared their keys no longer do
    yield "heads", order
    owners = np.searchsorted(shared[0], order.a // groups[0])
    chosen = {"q": (order.a, order.b), "o": (order.a, order.b), "k": tuple(shared), "v": tuple(shared)}
    for role, (mine, theirs) in chosen.items():
        block[role].move(Transform(block[role].sizes, _rows(mine, size), _rows(theirs, size)))
        heads[role] = heads[role][0][mine], heads[role][1][theirs]
    for fitted, opposite in ("vo", "kq"):
        # Rotary positions turn pairs of a query's coordinates, so only a scale leaves its scores alone.
        bases = _basis(heads[fitted], heads[opposite], owners, diagonal=rotary and fitted == "k")
        if bases is not None:
            found = _rebased(block[fitted], bases)
            _rebased(block[opposite], np.linalg.inv(bases).mT[owners])
            yield (
                "coordinates of the heads",
                replace(found, cosine=cosine(heads[fitted][0], bases @ heads[fitted][1])),
            )


def _by_head(member: Member, size: int) -> Heads:
    first, second = (each.reshape(-1, size, each.shape[1]) for each in member.features(max(8 * size, 256)))
    return first, second


def _forms(heads: Mapping[str, Heads], side: int, group: int) -> Floats:
    """QᵀK and O·V of each head, which no change of basis inside it affects."""
    q, k, v, o = (heads[role][side][:, :, :_FORM] for role in "qkvo")
    products = q.mT @ np.repeat(k, group, axis=0), o.mT @ np.repeat(v, group, axis=0)
    return np.concatenate([unit(product.reshape(len(q), -1)) for product in products], axis=1)


def _rows(heads: Indices, size: int) -> Indices:
    return (heads[:, None] * size + np.arange(size)).ravel()


def _basis(fitted: Heads, opposite: Heads, owners: Indices, diagonal: bool) -> Floats | None:
    """For each head, M with A = M·B in one matrix, if its inverse brings the other matrix closer too."""
    before = relative_change(*opposite)
    if min(before, relative_change(*fitted)) < 0.02:
        return None
    a, b = (each.astype(np.float64) for each in fitted)
    scales = np.sum(a * b, axis=2) / np.maximum(np.sum(b * b, axis=2), 1e-30)
    options = [scales[:, :, None] * np.eye(a.shape[1])]
    if not diagonal:
        left, _, right = np.linalg.svd(a @ b.mT)
        options += [left @ right, a @ np.linalg.pinv(b)]
    best, least = None, before / 2
    for bases in options:
        if np.all(np.linalg.cond(bases) < 1e4):
            after = relative_change(opposite[0], np.linalg.inv(bases).mT[owners] @ opposite[1])
            if after < least:
                best, least = bases.astype(np.float32), after / 2
    return best


def _rebased(member: Member, bases: Floats) -> Transform:
    move, (count, size, _) = member.couple.moves[member.axis], bases.shape
    if np.count_nonzero(bases) == count * size:
        move = replace(move, factors=np.diagonal(bases, axis1=1, axis2=2).ravel())
    else:
        matrix = np.zeros((count * size, move.sizes[1]), np.float32)
        for head, columns in enumerate(move.b.reshape(count, size)):
            matrix[head * size : (head + 1) * size, columns] = bases[head]
        move = replace(move, b=matrix)
    member.move(move)
    shared = np.arange(count * size)
    return Transform((len(shared), len(shared)), shared, move.b if move.rotates else shared, move.factors)
