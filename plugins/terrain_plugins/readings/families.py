"""What `terrain lineage` found, in sentences."""

from collections import defaultdict
from collections.abc import Iterator

from terrain import Conclusions, Json, Result, format_number, format_percent, reading

METHODS = {
    "linear": "a linear merge",
    "slerp": "a SLERP merge",
    "task-vector": "its base plus task vectors",
    "scaled-lora": "its base plus scaled LoRAs",
    "stack": "a stack of copied layers",
}
_LISTED = 5


@reading
def families(result: Result) -> Conclusions | None:
    """The answer first, and then whatever it does not cover."""
    found = result.metadata
    if found.get("command") != "lineage":
        return None
    remarks = [*_answer(found), *(line for merge in found["merges"] for line in _merge(merge))]
    for entry in found.get("same_start", ())[:_LISTED]:
        names, cosine = " and ".join(entry["models"]), format_number(entry["evidence"]["value"])
        remarks.append(
            f"{names} are same-start: trained apart from one initialisation (cosine {cosine}, chance 0)."
        )
    undecided = defaultdict(list)
    for entry in () if "related" in found else found.get("undecided", ()):
        undecided[entry["reason"]].append(" and ".join(entry["models"]))
    for reason, pairs in list(undecided.items())[:_LISTED]:
        others = f", nor for {len(pairs) - 1} more" if len(pairs) > 1 else ""
        remarks.append(f"No answer for {pairs[0]}{others}: {reason}.")
    more = len(found.get("same_start", ())[_LISTED:]) + sum(map(len, list(undecided.values())[_LISTED:]))
    if more:
        remarks.append(f"--json lists {more} more such pairs.")
    remarks += [f"{name} was left out: {cause}" for name, cause in found["unread"].items()]
    return Conclusions(remarks)


def _answer(found: Json) -> Iterator[str]:
    if "families" not in found:
        return
    names, groups = [model["name"] for model in found["models"]], found["families"]
    if "related" in found:
        verdict = {True: "are related", False: "are not related", None: "may or may not be related"}
        yield f"{' and '.join(names)} {verdict[found['related']]}: {found['reason']}."
    elif len(names) == 1:
        yield f"{names[0]} is fingerprinted. There is no other model to place it among yet."
    else:
        count, alone = sum(len(group) > 1 for group in groups), sum(len(group) == 1 for group in groups)
        line = f"{len(names)} models: {count} {'family' if count == 1 else 'families'}"
        yield line + (f", and {alone} without a relative found." if alone else ".")


def _merge(merge: Json) -> Iterator[str]:
    residual, rounding = format_percent(merge["residual"]), format_percent(merge["rounding"])
    terms = " + ".join(f"{format_number(c)} × {name}" for name, c in merge["coefficients"].items())
    terms = terms.replace("+ -", "− ").replace("+ −", "− ")
    if merge["base"]:
        terms = f"{merge['base']} plus changes from it of {terms}"
    if not merge["explained"]:
        yield f"These models do not explain {merge['model']}."
        yield (
            f"The best fit, {terms}, leaves {residual} of the weights. Rounding would leave up to {rounding}, "
            f"and the nearest single model leaves {format_percent(merge['nearest'])}."
        )
        if left := merge["unexplained"]:
            several = f"{len(left)} tensors are beyond rounding, most of all"
            yield f"{several if len(left) > 1 else 'One tensor is beyond rounding:'} {', '.join(left[:3])}."
    elif merge["method"] == "stack":
        yield f"{merge['model']} is {METHODS['stack']}, wherever sampled."
    else:
        varies = ", on average over its layers" if merge["layers"] else ""
        yield (
            f"{merge['model']} is {METHODS[merge['method']]}: {terms}{varies}. "
            f"In a sample of each tensor the residual is {residual}, and rounding leaves up to {rounding}."
        )
        if None in merge["errors"].values():
            yield "Some candidates are sums of the others, so other coefficients fit as well."
