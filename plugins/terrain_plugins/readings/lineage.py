"""Is one checkpoint derived from the other, and what changed?"""

from terrain import Conclusions, Json, Result, Row, reading
from terrain_plugins.readings._changes import (
    changed_rows,
    changes,
    describe_changes,
    describe_errors,
    quantised,
)
from terrain_plugins.readings._likeness import Pair, copied, counts, describe_evidence, evidence, unaligned
from terrain_plugins.readings._steps import (
    DISGUISES,
    Steps,
    covers_all,
    describe_steps,
    steps_of,
    tokens_lost,
)

MEANINGS = {
    "identical": "every stored tensor is the same",
    "quantised": "the same weights, stored with fewer bits",
    "fine-tuned": "one derives from the other, or both from a common base",
    "transformed": "one derives from the other, with its weights moved, rescaled or cut down",
    "same-start": "trained apart from one initialisation, so neither derives from the other",
    "unrelated": "no sign of a relation",
}
EVIDENCE = {"relation": "evidence", "same_start": "same_start"}


@reading
def lineage(result: Result) -> Conclusions | None:
    """The verdict of a comparison, with its evidence."""
    if not result.is_comparison:
        return None
    pairs = evidence(result)
    changed = changed_rows(result)
    damaged = broken_tensors(result)
    sound = [row for row in changed if not damaged & {row.tensor, row.other_tensor}]
    related, why = kinship(result, pairs, damaged)
    steps = find_steps(result, related, pairs, sound, quantised(result, sound))
    unread = any(model.get("faults") or model.get("unread") for model in result.metadata["models"][:2])
    if related and "trained" not in (steps or ()) and (unread or len(sound) < len(changed)):
        steps = None  # damage is no training, and the two do not compute the same function either
    verdict, why = decide(result, (related, why), steps, pairs, changed)
    if related and tokens_lost(result, sound):
        verdict, steps = None, None
        why = "the models are related, but their tokens are shuffled or replaced; a shuffle needs both tokenizers"
    remarks = [
        f"Verdict: {verdict} ({why})" if verdict else f"No verdict: {why}",
        *describe_steps(steps or {}),
    ]
    found = changes(result, changed)
    data: Json = {
        "verdict": verdict,
        "reason": why,
        "related": related,
        "steps": steps,
        "evidence": counts(result, pairs)
        | {key: aligning(result).get(name) for key, name in EVIDENCE.items()},
        "changes": found if "delta" in result.metadata["metrics"] else None,
    }
    if (
        pairs
        and verdict not in ("identical", "quantised")
        and not aligning(result).get("steps", {}).keys() - {"trained"}
    ):
        remarks.append(describe_evidence(data["evidence"]))
    if verdict == "quantised":
        remarks += describe_errors(found)
    elif verdict in ("fine-tuned", None) or (verdict == "transformed" and aligning(result).get("related")):
        remarks += describe_changes(result, found)
    return Conclusions(remarks, data=data, brief=verdict or "none")


def aligning(result: Result) -> Json:
    """What aligning the two models found. Results of 0.2.0 have none of it."""
    return result.metadata.get("alignment", {})


def kinship(result: Result, pairs: list[Pair], damaged: set[str]) -> tuple[bool | None, str]:
    """Whether the models are related, and why. False needs evidence about both models as a whole."""
    found = aligning(result)
    # Short trainings from one seed are as alike as copies.
    if found.get("related") or (copied(pairs) and not found.get("same_start")):
        return True, MEANINGS["fine-tuned"]
    first, second = result.metadata["models"][:2]
    if first["update"] != second["update"]:
        return (
            None,
            "one is an update, such as a LoRA, and resembles no whole model; add it to its base first",
        )
    unknown = len(damaged) + len(first.get("unread", ())) + len(second.get("unread", ()))
    if unknown > len(pairs) / 10:
        return None, f"the sound weights show no relation, but {unknown} tensors are broken or unread"
    if found.get("related") is False:
        return False, MEANINGS["same-start" if found["same_start"] else "unrelated"]
    if found and not first["update"] and not unknown:
        return None, found["reason"]
    if not pairs:
        return None, "no two sound matrices have the same shape, so nothing shows whether they are related"
    kinds = result.only("procrustes")
    scope = f" in the {' and '.join(kinds)} weights" if kinds else ""
    scope += f" in layers {first['layers']}" if first.get("layers") else ""
    return False, MEANINGS["unrelated"] + scope


def find_steps(
    result: Result, related: bool | None, pairs: list[Pair], changed: list[Row], is_quantised: bool
) -> Steps | None:
    if not related or not aligning(result):
        return {} if related is False else None
    steps = steps_of(result, changed, is_quantised)
    if unaligned(pairs) and not aligning(result)["steps"].keys() & DISGUISES:
        return None  # the weights were moved in a way that the wiring does not cover
    return steps


def decide(
    result: Result, kin: tuple[bool | None, str], steps: Steps | None, pairs: list[Pair], changed: list[Row]
) -> tuple[str | None, str]:
    """A verdict needs evidence about all that it covers. Otherwise it is None, with the reason."""
    related, why = kin
    if not result.table.num_rows:
        return None, "no weights have the same kind, role and layer in both; see `terrain inspect`"
    if failed := [name for name in ("delta", "procrustes") if f"metric {name}" in result.failures]:
        return None, f"the {failed[0]} metric failed"
    damaged, names = broken_tensors(result), set(steps or aligning(result).get("steps", ()))
    if result.rows("delta", "changed_share") and not names - {"trained", "quantised"}:
        sound = [row for row in changed if not damaged & {row.tensor, row.other_tensor}]
        is_quantised = quantised(result, sound) or (bool(sound) and names == {"quantised"})
        if (is_quantised or not sound) and "new" not in (steps or {}).get("trained", {}).get("text", ""):
            doubt = unaccounted(result, changed, damaged)
            return (None, doubt) if doubt else same_weights(result, is_quantised)
    if related is None:
        return None, why
    if not related:
        return "same-start" if aligning(result).get("same_start") else "unrelated", why
    if names & DISGUISES or (steps is None and unaligned(pairs)):
        return "transformed", MEANINGS["transformed"]
    if steps and "trained" not in steps and names - {"quantised"}:
        return "transformed", MEANINGS["transformed"]
    if not (names or covers_all(result) or any(pair.changed for pair in pairs)):
        return None, "it needs the delta metric, to tell identical from fine-tuned"
    return "fine-tuned", why


def same_weights(result: Result, is_quantised: bool) -> tuple[str | None, str]:
    """The verdict where all that is paired is the same. A head that only one has was trained on the other."""
    unpaired = [place for side in result.metadata["unpaired"] for place in side.items()]
    keys = [key for _, key in unpaired]
    if any(word.isdigit() or word == "embedding" for address, _ in unpaired for word in address.split()):
        return None, f"the weights that both have are the same, but {some(keys)} in only one"
    if reshaped := [pair["tensors"][0] for pair in result.metadata.get("reshaped", ())]:
        return None, f"the values that both have are the same, but {some(reshaped)} of another shape"
    if is_quantised:
        return "quantised", MEANINGS["quantised"]
    if unpaired:
        return "fine-tuned", f"one has the other's weights, and {some(keys)} in it alone"
    rounded = any(row.value for row in result.rows("delta", "relative_change"))
    return "identical", MEANINGS["identical"] + (", up to rounding" if rounded else "")


def broken_tensors(result: Result) -> set[str]:
    """Those whose values are damaged in either model."""
    kinds = ("nonfinite", "zero", "outlier", "fp16 overflow", "stray norm", "empty", "flattened", "missing")
    checks = result.metadata.get("checks", ())
    return {
        finding["tensor"] for check in checks for finding in check["findings"] if finding["kind"] in kinds
    }


def unaccounted(result: Result, changed: list[Row], damaged: set[str]) -> str | None:
    """Why two models cannot be called the same, although their sound weights are."""
    models = result.metadata["models"][:2]
    broken = [key for model in models for key in model.get("faults", ())]
    broken += [row.tensor for row in changed if damaged & {row.tensor, row.other_tensor}]
    broken += [row.tensor for row in result.rows("delta", "relative_change") if "NaN" in (row.note or "")]
    if broken:
        return f"the sound weights are the same, but {some(broken)} broken"
    if unread := [key for model in models for key in model.get("unread", ())]:
        return f"the weights that were read are the same, but {some(unread)} unread"
    if result.only("delta"):
        return "the weights compared are the same, but --only leaves the others out"
    if models[0].get("layers"):
        return "the weights compared are the same, but --layers leaves the others out"
    if models[0].get("view") == "folded":
        return "the folded matrices are the same; compare without --view to say so of the stored ones"
    return None


def some(keys: list[str]) -> str:
    first, *others = dict.fromkeys(keys)
    return f"{first} and {len(others)} more are" if others else f"{first} is"
