"""The steps from one model to the other: those that aligning them found, and the training that is left."""

import math
from collections.abc import Sequence
from statistics import fmean

from terrain import Json, Result, Row, format_number, measured

Steps = dict[str, Json]
DISGUISES = {"reordered", "permuted", "rotated", "rescaled"}
_AS_CHANCE = 0.9  # of the change between two unrelated matrices


def steps_of(result: Result, changed: Sequence[Row], is_quantised: bool) -> Steps | None:
    """Of related models. None where too little was compared to rule training out."""
    alignment = result.metadata["alignment"]
    steps = dict(alignment["steps"])
    sampled = steps.pop("trained", None)
    explained = set(alignment["explained"])
    trained = (
        []
        if is_quantised
        else [row for row in changed if str(row.address) not in explained and not _resized(row)]
    )
    if is_quantised and "quantised" not in steps:
        errors = measured(result, "delta", "quantisation_error")
        error = fmean(row.value or 0 for row in errors)
        steps["quantised"] = _step(error, f"{len(errors)} tensors are stored with fewer bits")
    new_layers = sampled and "new" in sampled["text"]
    if trained:
        sizes = [row.value for row in trained if row.value and row.chance] or [
            row.value or 0 for row in trained
        ]
        step = _step(math.sqrt(fmean(size**2 for size in sizes)), f"{len(trained)} of the weights changed")
        steps["trained"] = step | {"made": sampled and sampled["made"]}
    elif sampled and (new_layers or not covers_all(result)):
        steps["trained"] = sampled
    elif not covers_all(result):
        return None
    return steps


def tokens_lost(result: Result, changed: Sequence[Row]) -> bool:
    """The token tables are as unlike as chance, and nothing else shows training for sure.

    Tokens that were shuffled look like that, and then a disguise was undone from the wrong ones too.
    """
    sized = [(row.role, row.value / row.chance) for row in changed if row.value and row.chance]
    if not any(role == "token" and share > _AS_CHANCE for role, share in sized):
        return False
    disguised = result.metadata.get("alignment", {}).get("steps", {}).keys() & DISGUISES
    return bool(disguised) or all(share > _AS_CHANCE for _, share in sized)


def covers_all(result: Result) -> bool:
    whole = not result.metadata["models"][0].get("layers") and "metric delta" not in result.failures
    return whole and "delta" in result.metadata["metrics"] and not result.only("delta")


def describe_steps(steps: Steps) -> list[str]:
    return [
        f"{name.capitalize()}: {step['text']} ({step['statistic']} {format_number(step['value'])}, "
        f"chance {format_number(step['chance'])})."
        for name, step in steps.items()
        if name not in ("trained", "quantised") or "new" in step["text"]  # the changes say more of those
    ]


def _resized(row: Row) -> bool:
    return "shapes differ" in (row.note or "")


def _step(size: float, text: str) -> Json:
    return {"statistic": "relative change", "value": size, "chance": math.sqrt(2), "text": text, "made": None}
