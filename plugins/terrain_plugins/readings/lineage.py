"""Is one checkpoint derived from the other, and what changed?"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from terrain import Conclusions, Result, Row, beside_chance, grouped, measured, reading

MEANINGS = {
    "identical": "every stored tensor is the same",
    "fine-tuned": "one derives from the other, or both from a common base",
    "transformed": "the same weights, up to neuron order or a rotation",
    "unrelated": "no sign of a relation",
}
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


@reading
def lineage(result: Result) -> Conclusions | None:
    """The verdict of a comparison, with its evidence."""
    if not result.is_comparison:
        return None
    pairs = evidence(result)
    verdict, why = decide(result, pairs)
    remarks = [f"Verdict: {verdict} ({why})" if verdict else f"No verdict: {why}"]
    data: dict[str, Any] = {"verdict": verdict, "evidence": counts(result, pairs)}
    if pairs and verdict != "identical":
        remarks.append(describe_evidence(data["evidence"]))
    if verdict == "fine-tuned":
        data["changes"] = changes(result)
        remarks += describe_changes(data["changes"])
    return Conclusions(remarks, data=data, brief=verdict or "none")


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


def decide(result: Result, pairs: list[Pair]) -> tuple[str | None, str]:
    shares = result.rows("delta", "changed_share")
    same = bool(shares) and all(row.value == 0 for row in shares)
    if same and result.metadata["only"]:
        return None, "the weights compared are the same, but --only leaves the others out"
    if same and not any(result.metadata["unpaired"]):
        rounded = any(row.value for row in result.rows("delta", "relative_change"))
        return "identical", MEANINGS["identical"] + (", up to rounding to another type" if rounded else "")
    if "procrustes" not in result.metadata["metrics"]:
        return None, "it needs the procrustes metric"
    if pairs and not shares and not any(pair.changed for pair in pairs):
        return None, "it needs the delta metric, to tell identical from fine-tuned"
    verdict = "unrelated"
    if related(pairs):
        moved, changed = sum(pair.moved for pair in pairs), sum(pair.changed for pair in pairs)
        # A rotation or shuffle shows in half of the matrices even after training has moved their spectra.
        verdict = "transformed" if 4 * moved > changed else "fine-tuned"
        if verdict == "fine-tuned" and median(pair.raw.value or 0 for pair in pairs) < 0.5:
            return verdict, "they share a start, perhaps only a random one, and most of the weights are new"
    elif 10 * sum(pair.close for pair in pairs) > len(pairs):
        return verdict, "neither derives from the other, though a faint likeness suggests a shared start"
    return verdict, MEANINGS[verdict] + ("" if pairs else "; no two matrices have the same shape")


def related(pairs: list[Pair]) -> bool:
    """Most matrices are beyond chance, or a whole layer is nearer to a copy than to chance.

    A faint likeness in a minority is not enough: two trainings from one random seed leave that much.
    """
    copies = {
        pair.raw.position for pair in pairs if pair.moved or (pair.close and (pair.raw.value or 0) > 0.5)
    }
    layers = grouped([pair.raw for pair in pairs], lambda row: (row.component, row.stack, row.layer)).values()
    copied_layer = any(len(rows) > 3 and all(row.position in copies for row in rows) for rows in layers)
    return copied_layer or 2 * sum(pair.close or pair.moved for pair in pairs) > len(pairs)


def counts(result: Result, pairs: list[Pair]) -> dict[str, Any]:
    return {
        "matrices": len(pairs),
        "raw_cosine": beside_chance([pair.raw for pair in pairs]),
        "aligned_cosine": beside_chance([pair.aligned for pair in pairs if pair.aligned]),
        "spectral_distance": beside_chance(measured(result, "procrustes", "spectral_distance")),
        "moved": sum(pair.moved for pair in pairs),
    }


def describe_evidence(found: dict[str, Any]) -> str:
    raw = found["raw_cosine"]
    return (
        f"Of {found['matrices']} matrices, {raw['above']} have a raw cosine above chance "
        f"(mean {raw['value']:z.3f}, chance 0), and {found['moved']} match only once shuffled or rotated."
    )


def changes(result: Result) -> list[dict[str, Any]]:
    """Every tensor that differs, the most changed first."""
    ranks = {row.address: row for row in measured(result, "delta", "rank")}
    same = {row.address for row in result.rows("delta", "changed_share") if row.value == 0}
    found = []
    for row in measured(result, "delta", "relative_change"):
        if row.value and row.address not in same:
            rank = ranks.get(row.address)
            found.append(
                {
                    "tensor": row.tensor,
                    **row.address._asdict(),
                    "matrix": len(result.shape(row)) > 1,
                    "relative_change": row.value,
                    "rank": rank and int(rank.value or 0),
                    "full_rank": rank and int(rank.chance or 0),
                }
            )
    return sorted(found, key=lambda change: -change["relative_change"])


def describe_changes(found: list[dict[str, Any]]) -> list[str]:
    matrices = [change for change in found if change["matrix"]]
    if not found:
        return ["No tensor that both have has changed by a measurable amount."]
    top = (matrices or found)[0]
    lines = [f"{len(matrices)} of the matrices and {len(found) - len(matrices)} of the vectors changed"]
    if matrices:
        lines[0] += f", the matrices by {fmean(c['relative_change'] for c in matrices):.2%} on average"
    lines[0] += f"; most of all {top['tensor']}, by {top['relative_change']:.2%}."
    if ranked := [change for change in matrices if change["rank"]]:
        [(rank, count)] = Counter(change["rank"] for change in ranked).most_common(1)
        low = [change for change in ranked if change["rank"] == rank and 4 * rank <= change["full_rank"]]
        if 2 * len(low) > len(ranked):
            roles = ", ".join(sorted({change["role"] for change in low}))
            lines.append(f"The change has rank {rank} in {count} of them ({roles}), as a merged LoRA has.")
        else:
            share = median(change["rank"] / change["full_rank"] for change in ranked)
            lines.append(f"The median change has {share:.0%} of full rank, above rounding noise.")
    return lines
