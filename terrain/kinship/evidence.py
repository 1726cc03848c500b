"""What backs a finding: a number beside chance, and for a step of a model's making, what it says."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypedDict

ORDER = ("reordered", "permuted", "rotated", "rescaled", "pruned", "upcycled", "quantised", "trained")


class Evidence(TypedDict):
    """A number, what it is, and what chance would give."""

    statistic: str
    value: float
    chance: float | None


class Step(Evidence):
    """`text` says it in a few words. `made` is the model that the step produced, if the step shows which."""

    text: str
    made: str | None


Steps = dict[str, Step]


def step(statistic: str, value: float, chance: float | None, text: str, made: str | None = None) -> Step:
    return {"statistic": statistic, "value": float(value), "chance": chance, "text": text, "made": made}


def collect(*found: Iterable[tuple[str, Step]]) -> Steps:
    """One entry a step. If two pieces of evidence point opposite ways, the step has no direction."""
    groups = defaultdict(list)
    for entries in found:
        for name, each in entries:
            groups[name].append(each)
    steps = {}
    for name in sorted(groups, key=ORDER.index):
        made = {each["made"] for each in groups[name]} - {None}
        steps[name] = groups[name][0].copy()
        steps[name]["text"] = "; ".join(dict.fromkeys(each["text"] for each in groups[name]))
        steps[name]["made"] = made.pop() if len(made) == 1 else None
    return steps
