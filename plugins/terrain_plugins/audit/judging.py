"""From a claim and the evidence to a reading."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas

from .claims import VERSUS, Claim, Measure, Model
from .evidence import Battery, Evidence, Stored

BEYOND = "reproduced and beyond chance"
AT_CHANCE = "reproduced but at chance"
NOT_REPRODUCED = "not reproduced"
NOT_MEASURED = "not measured"
READINGS = (BEYOND, AT_CHANCE, NOT_REPRODUCED, NOT_MEASURED)


@dataclass(frozen=True)
class Part:
    """A measure on one subject. `low` and `high` differ where every row has to meet the claim."""

    subject: str
    value: float
    low: float
    high: float
    chance: float
    count: int
    above: int
    below: int
    file: str

    def beyond(self, side: str | None) -> bool:
        """Most of its rows are beyond chance, on the side that the claim needs."""
        rows = {"above": self.above, "below": self.below, None: max(self.above, self.below)}[side]
        return 2 * rows > self.count

    def meets(self, claim: Claim) -> bool:
        return claim.low <= self.low and self.high <= claim.high


@dataclass(frozen=True)
class Judgement:
    claim: Claim
    reading: str
    parts: Sequence[Part]
    missing: Sequence[str]
    beside: Mapping[str, Sequence[Part]]
    notes: Sequence[str]
    caveats: Sequence[str]


def judge(claim: Claim, evidence: Evidence, models: Mapping[str, Model]) -> Judgement:
    parts = measure_all(claim.measure, evidence)
    missing = [subject for subject in claim.measure.on if subject not in {part.subject for part in parts}]
    beside = {label: found for label, m in claim.beside.items() if (found := measure_all(m, evidence))}
    notes = [claim.note] if claim.note else []
    asides = (evidence.find(subject, m) for m in claim.beside.values() for subject in m.on)
    notes += dict.fromkeys(stored.data for stored in asides if stored and stored.data)
    stand_ins = [
        f"{name} is not one of the paper's models: it stands in for {other}."
        for part in parts
        for name in part.subject.split(VERSUS)
        if name in models and (other := models[name].stands_in_for)
    ]
    notes += stand_ins
    caveats = ["with a stand-in"] if stand_ins else []
    verdict = reading(claim, parts, missing)
    for subject in claim.measure.on:
        if isinstance(stored := evidence.find(subject, claim.measure), Battery):
            if verdict == NOT_REPRODUCED and not stored.has_papers_encoders:
                verdict = NOT_MEASURED  # a figure on other encoders cannot refute the paper's
            notes.append(stored.setting)
            caveats += [f"on {stored.subject}"] if parts else []
        if stored and subject in missing:
            notes.append(f"{stored.result.path} has too few of the rows that this claim needs.")
            caveats.append("the stored result lacks rows")
    return Judgement(claim, verdict, parts, missing, beside, notes, caveats)


def reading(claim: Claim, parts: Sequence[Part], missing: Sequence[str]) -> str:
    """One subject that misses the figure refutes a claim about all; a claim about any waits for the rest."""
    meeting = [part for part in parts if part.meets(claim)]
    if not parts or (claim.any and missing and not meeting):
        return NOT_MEASURED
    if len(meeting) < (1 if claim.any else len(parts)):
        return NOT_REPRODUCED
    beyond = [part for part in meeting if part.beyond(claim.measure.side)]
    return BEYOND if len(beyond) > len(meeting) / 2 else AT_CHANCE


def measure_all(measure: Measure, evidence: Evidence) -> list[Part]:
    found = ((subject, evidence.find(subject, measure)) for subject in measure.on)
    return [part for subject, stored in found if stored and (part := _part(subject, stored, measure))]


def _part(subject: str, stored: Stored, measure: Measure) -> Part | None:
    rows = stored.rows(measure.statistic, measure.where)
    others = stored.rows(measure.statistic, {**measure.where, **measure.against})
    if min(len(rows), len(others)) < measure.at_least:
        return None
    value, chance = (_reduced(measure, rows, others, column) for column in ("value", "chance"))
    if pandas.isna([value, chance]).any():
        return None
    low, high = (rows["value"].min(), rows["value"].max()) if measure.reduce == "each" else (value, value)
    above, below = (int((rows["beyond"] == sign).sum()) for sign in (1, -1))
    file = str(stored.result.path)
    return Part(subject, value, float(low), float(high), chance, len(rows), above, below, file)


def _reduced(measure: Measure, rows: pandas.DataFrame, others: pandas.DataFrame, column: str) -> float:
    """The values and their chance levels go through the same arithmetic."""
    mean, other = float(rows[column].mean()), float(others[column].mean())
    match measure.reduce:
        case "mean" | "each":
            return mean
        case "spread":
            return float(rows[column].std())
        case "difference":
            return mean - other
        case "ratio":
            return mean / other if other else float("nan")
        case "rising" | "falling":
            steps = rows.groupby(measure.along)[column].mean().diff().dropna()
            return float((steps > 0 if measure.reduce == "rising" else steps < 0).mean())
    raise ValueError(f"a claim has the unknown reduction {measure.reduce!r}")
