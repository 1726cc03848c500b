"""Scale that has moved between weights without a change to the function: fold it in before comparing them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from terrain.kinship.corners import SIDE, Corner, corner, movable_gain
from terrain.kinship.evidence import Step, step
from terrain.kinship.members import Couple
from terrain.kinship.pieces import rescaled, rescaling_step
from terrain.kinship.sampling import finite
from terrain.kinship.transforms import Multiply, Transform
from terrain.model.sites import Weight
from terrain.model.views import Scale


def fold_all(couples: Sequence[Couple]) -> None:
    """For a rotated stream, since a gain does not turn with it."""
    absorbed = set()
    for couple in couples:
        if couple.a.is_matrix and couple.a.foldable and couple.b.foldable:
            couple.gauged = couple.a.folded, couple.b.folded
            norms = couple.a.wiring.before, couple.a.wiring.after
            absorbed |= {norm.gain.key for norm in norms if norm and norm.gain}
    _absorb(couples, absorbed)


def fold_moved_gains(couples: Sequence[Couple]) -> Iterator[tuple[str, Step]]:
    """Only those gains whose change most of the matrices after them undo."""
    readers = defaultdict(list)
    for couple in couples:
        if (mine := movable_gain(couple.a)) and (theirs := movable_gain(couple.b)):
            readers[mine.key].append((couple, mine, theirs))
    absorbed, evidence = set(), []
    for key, group in readers.items():
        first, mine, theirs = group[0]
        move = first.moves.get(1)
        if move is None or move.rotates:
            continue
        gains = finite(mine.read()[move.a[:SIDE]]), finite(theirs.read()[move.b[:SIDE]])
        if np.allclose(*gains, rtol=0.01):
            continue
        pairs = [_corners(couple, *gains) for couple, _, _ in group if couple.moves.get(1) is move]
        undone = [pair for pair in pairs if pair[0].shape == pair[1].shape and rescaled(*pair)]
        if 2 * len(undone) > len(pairs):
            for couple, mine, theirs in group:
                couple.gauged = _viewed(couple.a, Scale(mine, 1)), _viewed(couple.b, Scale(theirs, 1))
            absorbed.add(key)
            evidence += undone
    _absorb(couples, absorbed)
    return rescaling_step(evidence)


def scale_stream(couples: Sequence[Couple]) -> Iterator[tuple[str, Step]]:
    """One factor on all that writes a stream, which the norms that read it take out again."""
    writers = defaultdict(list)
    for couple in couples:
        for axis, space in couple.spaces():
            writes = axis == int(couple.a.wiring.lookup)
            if space and space[1].kind == "residual" and writes and axis in couple.moves:
                writers[space].append((couple, axis))
    gains = {w.wiring.before.gain.key for c in couples if (w := c.a).wiring.before and w.wiring.before.gain}
    for space, group in writers.items():
        matrices = [couple for couple, _ in group if couple.a.is_matrix]
        ratios = [_ratio(matrices[0])] if len(matrices) > 2 else [1.0]
        if 0.8 < ratios[0] < 1.25:  # weight decay can do this much
            continue
        ratios += [_ratio(couple) for couple in matrices[1 :: max(1, len(matrices) // 8)]]
        factor = float(np.median(ratios))
        readers = (c for c in couples if not c.a.wiring.lookup and dict(c.spaces()).get(1) == space)
        kept = all(0.8 < _ratio(couple) < 1.25 for couple in islice(readers, 4))  # unlike after long training
        if factor > 0 and np.allclose(ratios, factor, rtol=0.1) and kept:
            biases = {couple.bias for couple, _ in group if couple.a.key in gains}
            for couple, axis in group:
                if couple.a.key not in gains and couple.address not in biases:
                    couple.moves[axis] = _times(couple.moves[axis], factor)
            yield (
                "rescaled",
                step("ratio of the norms", 1 / factor, 1.0, "the whole stream has another scale"),
            )


def _ratio(couple: Couple) -> float:
    mine, theirs = (float(np.linalg.norm(corner(weight).values)) for weight in couple.aligned())
    return mine / theirs if theirs else 0.0


def _times(move: Transform, factor: float) -> Transform:
    factors = np.ones(len(move.b), np.float32) if move.factors is None else move.factors
    return replace(move, factors=factors * np.float32(factor))


def _corners(couple: Couple, *gains: np.ndarray) -> tuple[Corner, Corner]:
    a, b = couple.aligned()
    return replace(corner(a), gain=gains[0]), replace(corner(b), gain=gains[1])


def _viewed(weight: Weight, view: Scale | Multiply) -> Weight:
    return replace(weight, views=(*weight.views, view))


def _absorb(couples: Sequence[Couple], keys: set[str]) -> None:
    """A gain that was folded in shows in its matrices, so it counts as the same. Its bias is divided by it."""
    by_address = {couple.address: couple for couple in couples}
    offsets = {
        norm.gain.key: norm.offset
        for couple in couples
        for weight in (couple.a, couple.b)
        for norm in (weight.wiring.before, weight.wiring.after)
        if norm and norm.gain
    }
    for couple in (couple for couple in couples if couple.a.key in keys and len(couple.a.shape) == 1):
        if bias := by_address.get(couple.bias):
            inverses = (_inverse(gain, offsets.get(gain.key, 0.0)) for gain in (couple.a, couple.b))
            bias.gauged = _viewed(bias.a, next(inverses)), _viewed(bias.b, next(inverses))
            bias.moves = _stream_move(couples, bias) or bias.moves
        couple.gauged, couple.moves = (couple.a, couple.a), {}


def _stream_move(couples: Sequence[Couple], vector: Couple) -> dict[int, Transform]:
    """A norm's bias turns with the stream, although its gain does not."""
    space = dict(vector.spaces()).get(0)
    readers = (c for c in couples if space and dict(c.spaces()).get(1) == space and 1 in c.moves)
    return next(({0: couple.moves[1]} for couple in readers), {})


def _inverse(gain: Weight, offset: float) -> Multiply:
    values = finite(gain.read()) + np.float32(offset)
    return Multiply(1 / np.where(values != 0, values, 1), 0)
