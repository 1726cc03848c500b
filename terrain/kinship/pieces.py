"""The steps that show in the values of two weights, once they are in the same coordinates."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median

import numpy as np

from terrain.checkpoint.tensors import ROUNDOFF
from terrain.kinship.corners import BFLOAT_GRID, Corner, relative_change
from terrain.kinship.evidence import Step, step

COMPUTED = 0.008  # the relative change that a little arithmetic on bfloat16 leaves in a weight
_FEW_LEVELS = 0.2  # the collisions among the values that are not zero


def rescaled(a: Corner, b: Corner) -> bool:
    """Two matrices are much closer with the gains of the norms before them folded in."""
    if a.gain is None or b.gain is None or relative_change(a.gain, b.gain) < 0.01:
        return False
    return 2 * relative_change(a.folded, b.folded) < relative_change(a.values, b.values)


def rescaling_step(found: Sequence[tuple[Corner, Corner]]) -> Iterator[tuple[str, Step]]:
    """From the matrices that are `rescaled`. Chance is their change as they are stored."""
    if found:
        folded = median(relative_change(a.folded, b.folded) for a, b in found)
        stored = median(relative_change(a.values, b.values) for a, b in found)
        text = "scale has moved between norms and the matrices after them"
        yield "rescaled", step("relative change with the gains folded in", folded, stored, text)


@dataclass(frozen=True)
class Piece:
    """The same part of two models. `slack` is the relative change that aligning them may have caused."""

    a: Corner
    b: Corner
    slack: float = 0.0

    @cached_property
    def change(self) -> float:
        """Among the values that are left, if one side is sparse."""
        if self.sparse is None:
            return relative_change(self.a.values, self.b.values)
        kept = (self.a, self.b)[self.sparse].values != 0
        return relative_change(self.a.values * kept, self.b.values * kept)

    @cached_property
    def quantised(self) -> tuple[int, float] | None:
        """The coarser side, and the relative error that its grid explains. It may be stored as plain floats."""
        sides = (self.a, self.b)
        if not self.a.is_matrix or np.array_equal(self.a.values, self.b.values):
            return None
        stated = [(side.roundoff or 0.1) if side.coded else 0.0 for side in sides]
        if stated[0] != stated[1]:
            return int(stated[1] > stated[0]), 1.5 * math.hypot(*stated)
        grids = [side.grid for side in sides]
        side = int(grids[1] > grids[0])
        # One outlier can stretch a grid until most values round to zero, which its collisions do not count.
        zeros = self._zeros[side]
        has_few_levels = grids[side] > _FEW_LEVELS * (1 - zeros) ** 2
        if grids[side] > 2 * grids[1 - side] and (has_few_levels or grids[side] > 2 * BFLOAT_GRID):
            # On a finer grid the zeros are those of pruning, and would excuse any training.
            return side, max(2.5 * grids[side], zeros - self._zeros[1 - side] if has_few_levels else 0)
        return None

    @cached_property
    def _zeros(self) -> list[float]:
        return [1 - np.count_nonzero(side.values) / side.values.size for side in (self.a, self.b)]

    @cached_property
    def sparse(self) -> int | None:
        """The side in which single values were set to zero, and not just rounded to it."""
        zeros = self._zeros
        side = int(zeros[1] > zeros[0])
        if not (self.a.is_matrix and 0.05 + min(zeros) < max(zeros) < 0.99):
            return None
        return None if self.quantised and self.quantised[0] == side else side

    @property
    def trained(self) -> bool:
        if self.change <= self.slack + (self.quantised[1] if self.quantised else 0):
            return False
        rounding = ROUNDOFF["bfloat16"] * np.abs(self.a.values) + 2.0**-24
        return not np.all(np.abs(self.a.values - self.b.values) <= 1.01 * rounding)


def storage_steps(pieces: Sequence[Piece], names: tuple[str, str]) -> Iterator[tuple[str, Step]]:
    """From single values that were rounded, or set to zero."""
    matrices = [piece for piece in pieces if piece.a.is_matrix]
    for side, name in enumerate(names):
        rounded = [piece for piece in matrices if piece.quantised and piece.quantised[0] == side]
        if 10 * len(rounded) > len(matrices):
            error = median(piece.change for piece in rounded)
            coded = (corner for piece in rounded if (corner := (piece.a, piece.b)[side]).coded)
            kind = next((corner.dtype for corner in coded), "floats on a coarse grid")
            text = f"the matrices are stored as {kind}"
            yield "quantised", step("relative change", error, math.sqrt(2), text, name)
        thinned = [(piece.a, piece.b)[side].values for piece in matrices if piece.sparse == side]
        if 10 * len(thinned) > len(matrices):
            zeros = median(float(np.mean(values == 0)) for values in thinned)
            yield "pruned", step("share of zeros", zeros, 0.0, f"{zeros:.0%} of the values are zero", name)


def training_step(pieces: Sequence[Piece], names: tuple[str, str]) -> Iterator[tuple[str, Step]]:
    """From the change that nothing else explains."""
    if not (changed := [piece for piece in pieces if piece.trained]):
        return
    text, made = "the weights changed", None
    if rank := _low_rank(changed):
        side = _grown(changed)
        text, made = f"the change has rank {rank}", None if side is None else names[side]
    size = typical_change([piece for piece in changed if piece.a.is_matrix] or changed)
    yield "trained", step("relative change", size, math.sqrt(2), text, made)


def typical_change(pieces: Sequence[Piece]) -> float:
    """The root mean square."""
    return math.sqrt(sum(piece.change**2 for piece in pieces) / max(len(pieces), 1))


def _low_rank(changed: Sequence[Piece]) -> int | None:
    """The rank of a merged LoRA, which leaves all vectors alone and stands well clear of rounding."""
    if not all(piece.a.is_matrix and not piece.slack and not piece.quantised for piece in changed):
        return None
    ranks = []
    for piece in changed[:: max(1, len(changed) // 6)]:
        before, after = piece.a.values.astype(np.float64), piece.b.values
        sigma = np.linalg.svd(after - before, compute_uv=False)
        heaviest = sum(np.linalg.norm(before, axis=axis).max() for axis in (0, 1))
        noise = 0.6 * max(piece.a.roundoff or 0, piece.b.roundoff or 0, 1e-6) * heaviest
        ranks.append(int(np.count_nonzero(sigma > noise)))
        if 4 * ranks[-1] > 3 * len(sigma) or sigma[0] < 3 * noise:
            return None
    return max(ranks)


def _grown(changed: Sequence[Piece]) -> int | None:
    """The side that an update was added to, if that is clear.

    Low rank alone has no direction, since B − A has the rank of A − B. But an update is nearly at right angles
    to the weights that it is added to, so the squared norm grows by its own.
    """
    growth = update = variance = 0.0
    for piece in changed:
        a, b = piece.a, piece.b
        values = len(a.values) * math.prod(a.shape[1:])
        own = float(np.mean(np.square(b.values - a.values))) * values / (a.energy or 1)
        growth += (b.energy - a.energy) / (a.energy or 1)
        update += own
        variance += 4 * own / values
    clear = 2 * abs(growth) * update / (variance or 1) > 3  # the log of the odds between the two directions
    fits = abs(abs(growth) - update) < 0.5 * update + 2 * math.sqrt(variance)
    return int(growth > 0) if clear and fits else None
