"""Whether, and where, two models agree on the same samples."""

from dataclasses import dataclass
from typing import Literal

from terrain import Result, Row, format_number

TITLES = {"cka": "CKA", "mutual_knn": "mutual neighbours"}
FULL_AGREEMENT = 0.9999  # what both give for equal layers, less rounding


@dataclass(frozen=True)
class Layer:
    model: str | None
    stack: str | None
    layer: int | None


@dataclass(frozen=True)
class BestPair:
    """One metric's best pair of layers. `needed` is the score that is beyond chance."""

    value: float
    chance: float | None
    chance_sd: float | None
    needed: float
    p_value: float
    beyond: bool
    samples: int
    layers: list[Layer]

    @property
    def spreads_above_chance(self) -> float:
        return (self.value - (self.chance or 0)) / self.chance_sd if self.chance_sd else 0.0

    @property
    def place(self) -> str:
        first, second = self.layers
        # The stacks' names tell the two sides apart, unless they are the same.
        by_model = first.stack == second.stack and first.model != second.model
        return " and ".join(
            " ".join(filter(None, [side.model if by_model else None, side.stack, f"layer {side.layer}"]))
            for side in self.layers
        )


@dataclass(frozen=True)
class Agreement:
    """`reason` says why there is no verdict."""

    verdict: Literal["beyond chance", "at chance"] | None
    reason: str | None
    best: dict[str, BestPair]


def pair_metrics(result: Result) -> list[str]:
    return [name for name, about in result.metadata["metrics"].items() if about["on"] == "layer_pairs"]


def agreement(result: Result) -> Agreement | None:
    """None if no metric on pairs of layers was run."""
    if not (metrics := pair_metrics(result)):
        return None
    rows = {name: result.rows(name, "best") for name in metrics}
    best = {name: _best(result, name, row) for name in metrics for row in rows[name] if row.value is not None}
    if not best:
        notes = (row.note for name in metrics for row in rows[name] + result.rows(name, "score") if row.note)
        return Agreement(None, next(notes, "no two layers could be compared"), best)
    if any(pair.beyond for pair in best.values()):
        return Agreement("beyond chance", None, best)
    if _attainable(best):
        return Agreement("at chance", None, best)
    samples = max(pair.samples for pair in best.values())
    return Agreement(None, f"on these {samples:,} samples even equal layers would be within chance", best)


def _best(result: Result, metric: str, row: Row) -> BestPair:
    """With few samples the shuffles' bests are skewed, so the spread alone is not trusted."""
    score, shuffled = row.value or 0.0, result.values(row)
    as_high = sum(value >= score for value in shuffled)
    _, edge = result.statistics[metric, "best"].band(row.chance or 0, row.chance_sd or 0)
    return BestPair(
        value=score,
        chance=row.chance,
        chance_sd=row.chance_sd,
        needed=float(max([edge, *shuffled])),
        p_value=(1 + as_high) / (1 + len(shuffled)),
        beyond=row.beyond == 1 and not as_high,
        samples=result.shape(row)[0],
        layers=[
            Layer(row.model, row.stack, row.layer),
            Layer(row.other_model, row.other_stack, row.other_layer),
        ],
    )


def _attainable(best: dict[str, BestPair]) -> dict[str, float]:
    """The score that is beyond chance, for each metric that can reach it. A plugin's has no known ceiling."""
    return {
        name: pair.needed for name, pair in best.items() if name not in TITLES or pair.needed < FULL_AGREEMENT
    }


def sentences(result: Result, found: Agreement) -> list[str]:
    """The answer, and then each metric's best pair."""
    names = [model["name"] for model in result.metadata["models"]]
    if found.verdict is None:
        return [f"The layers of {' and '.join(names)} could not be compared: {found.reason}."]
    leading = max(found.best.values(), key=lambda pair: (pair.beyond, pair.spreads_above_chance))
    first, second = leading.layers
    subject = " and ".join(names)
    if len(names) == 1:
        subject = f"The {'layers' if first.stack == second.stack else 'stacks'} of {subject}"
    if leading.beyond and len(names) == 1:
        answer = f"{subject} place the samples alike, beyond chance; most of all {leading.place}."
    elif leading.beyond:
        answer = f"{subject} agree beyond chance, most clearly at {leading.place}."
    else:
        limits = (
            f"{TITLES.get(name, name)} above {format_number(needed)}"
            for name, needed in _attainable(found.best).items()
        )
        answer = f"{subject} agree no more than chance gives, on {leading.samples:,} samples."
        answer += f" Beyond chance would take {' or '.join(limits)}."
    return [
        answer,
        *(
            f"Best {TITLES.get(name, name)}: {format_number(pair.value)} at {pair.place}; "
            f"{format_number(pair.chance)} with the pairs shuffled."
            for name, pair in found.best.items()
        ),
    ]
