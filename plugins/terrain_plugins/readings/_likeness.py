"""What the `procrustes` metric shows of two models' matrices, as they are stored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from terrain import Json, Result, Row, beside_chance, grouped, measured

# Spectra match where they are closer, by this factor, than chance leaves them.
MATCH = 0.25
FEWEST_VALUES = 16  # in a spectrum, for a match to be no accident


@dataclass(frozen=True)
class Pair:
    """The evidence on one pair of matrices."""

    raw: Row
    aligned: Row | None
    distance: Row | None
    shape: Sequence[int]

    @property
    def close(self) -> bool:
        return self.raw.beyond == 1

    @property
    def angle(self) -> float:
        return math.sqrt(max(2 - 2 * (self.raw.value or 0), 0))

    @property
    def changed(self) -> bool:
        return self.angle > 1e-5

    @property
    def moved(self) -> bool:
        """The matrices differ, and yet share their singular values or a rotation brings them together."""
        short, long = sorted([self.shape[0], math.prod(self.shape[1:])])
        if self.distance and self.changed and short >= FEWEST_VALUES:
            # A random change by this angle shifts each singular value by angle/√long of their rms.
            by_chance = min(self.angle / math.sqrt(long), self.distance.chance or 0)
            if (self.distance.value or 0) < MATCH * by_chance:
                return True
        if not self.aligned or self.aligned.beyond != 1:
            return False
        value, chance = self.aligned.value or 0, self.aligned.chance or 0
        # Nearer to 1 than to chance: a mean that all neurons share lifts unrelated matrices a little.
        return (value - chance) / (1 - chance) > max(0.5, 2 * abs(self.raw.value or 0))


def evidence(result: Result) -> list[Pair]:
    """Of the layers' matrices. Embeddings of one vocabulary resemble each other without any relation."""
    aligned, distance = (
        {row.address: row for row in measured(result, "procrustes", name)}
        for name in ("aligned_cosine", "spectral_distance")
    )
    rows = result.rows("procrustes", "raw_cosine")
    layered = [row for row in rows if row.layer is not None and row.kind != "embedding"] or rows
    return [
        Pair(row, aligned.get(row.address), distance.get(row.address), result.shape(row))
        for row in layered
        if row.value is not None
    ]


def unaligned(pairs: list[Pair]) -> bool:
    """A rotation or shuffle shows in half of the matrices even after training has moved their spectra."""
    return 4 * sum(pair.moved for pair in pairs) > sum(pair.changed for pair in pairs)


def copied(pairs: list[Pair]) -> bool:
    """Most matrices, or a whole layer, are nearer to a copy than to chance. It needs no wiring.

    A faint likeness is not enough: two trainings from one random seed leave that much.
    """
    copies = {
        pair.raw.position for pair in pairs if pair.moved or (pair.close and (pair.raw.value or 0) > 0.5)
    }
    layers = grouped([pair.raw for pair in pairs], lambda row: (row.component, row.stack, row.layer)).values()
    copied_layer = any(len(rows) > 3 and all(row.position in copies for row in rows) for rows in layers)
    return copied_layer or 2 * len(copies) > len(pairs)


def counts(result: Result, pairs: list[Pair]) -> Json:
    return {
        "matrices": len(pairs),
        "raw_cosine": beside_chance([pair.raw for pair in pairs]),
        "aligned_cosine": beside_chance([pair.aligned for pair in pairs if pair.aligned]),
        "spectral_distance": beside_chance(measured(result, "procrustes", "spectral_distance")),
        "moved": sum(pair.moved for pair in pairs),
    }


def describe_evidence(found: Json) -> str:
    raw = found["raw_cosine"]
    moved = f", and {found['moved']} match only once shuffled or rotated" if found["moved"] else ""
    return (
        f"{raw['above']} of {found['matrices']} matrices in the layers have a cosine above chance "
        f"(mean {raw['value']:z.3f}, chance 0){moved}."
    )
