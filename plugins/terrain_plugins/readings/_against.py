"""Findings that take two versions of a model: tensors that are gone, new, reshaped or far from their base."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from statistics import median

from terrain import Finding, Result, Row, format_number, format_percent, measured
from terrain_plugins.readings._changes import changed_rows
from terrain_plugins.readings._tensors import Notice, Tensors

RUNAWAY = 1.0  # a change as large as the weight itself
APART, LEAST_APART = 20, 0.25  # or this many times the other matrices' change, and at least this much
BIAS_GROWTH = 100
MEASURED = ("reshaped", "untied")  # the faults that leave a tensor's values readable


def departures(result: Result) -> Iterator[Finding]:
    """Of a check against a base."""
    metadata = result.metadata
    base = metadata["against"]
    without_values = [key for key, fault in base["faults"].items() if fault["kind"] not in MEASURED]
    for key in [*base["unread"], *without_values]:
        yield Finding(
            "unread", key, f"it is unreadable or broken in {base['name']}, so no change to it is known."
        )
    gone, new = (dict.fromkeys(side.values()) for side in metadata["unpaired"])
    yield from (Finding("missing", key, f"it is missing, though {base['name']} has it.") for key in gone)
    yield from (
        Finding("extra", key, f"{base['name']} has no such tensor.")
        for key in new
        if key not in base["faults"]
    )
    for pair in metadata["reshaped"]:
        before, after = pair["shapes"]
        yield Finding("reshaped", pair["tensors"][1], f"it is {after}, and {before} in {base['name']}.")
    reshaped = {pair["tensors"][1] for pair in metadata["reshaped"]}
    for findings in (_runaways(result), _unexpected(result)):
        once_each = {
            f.tensor: f for f in findings if f.tensor not in reshaped
        }  # a fused one has several rows
        yield from once_each.values()


def _runaways(result: Result) -> Iterator[Finding]:
    tensors = Tensors(result)
    ratios = {row.address: row.value for row in result.rows("delta", "norm_ratio")}
    scales = {row.tensor: row.value or 0 for row in tensors.rows("rms")}
    changes = measured(result, "delta", "relative_change")
    moved = [row.value for row in changes if row.value and tensors.is_layer(row)]
    usual = median(moved) if len(moved) > 2 else RUNAWAY
    for row in result.rows("delta", "relative_change"):
        key, change, ratio = row.other_tensor or row.tensor, row.value, ratios.get(row.address)
        if change is None:
            if "NaN" in (row.note or ""):
                yield Finding("nonfinite", key, "it, or its base, has NaN or infinite values.")
        elif ratio == 0:
            yield Finding("zero", key, "it is all zeros, and its base is not.")
        elif tensors.is_matrix(row) or tensors.is_gain(row):
            shrunk = ratio is not None and ratio < 1 / 3
            apart = tensors.is_layer(row) and change > max(APART * usual, LEAST_APART)
            if change > RUNAWAY or shrunk or apart:
                text = f"it changed by {format_percent(change)}, and its norm {format_number(ratio)}-fold."
                yield Finding("runaway", key, text)
        elif (ratio or 0) > BIAS_GROWTH and scales.get(key, 0) > 1 and not tensors.is_statistic(row):
            yield Finding("runaway", key, f"it grew {ratio:,.0f}-fold.")  # a bias starts near zero


def _unexpected(result: Result) -> Iterator[Finding]:
    if (globs := result.metadata["only_changed"]) is None:
        return
    for row in changed_rows(result):
        if not any(_matches(row, glob) for glob in globs):
            size = "" if row.value is None else f" by {format_percent(row.value)}"
            text = f"it changed{size}, and --only-changed does not name it."
            yield Finding("changed", row.other_tensor or row.tensor, text)


def _matches(row: Row, glob: str) -> bool:
    return fnmatchcase(row.other_tensor or "", glob) or fnmatchcase(row.tensor, glob)


def idle_globs(result: Result) -> list[str]:
    """A pattern that allows nothing is mistyped, or the training that it expects did not happen."""
    changed = changed_rows(result)
    idle = (
        glob for glob in result.metadata["only_changed"] or () if not any(_matches(r, glob) for r in changed)
    )
    return [f"No tensor that '{glob}' matches has changed." for glob in idle]


def compared(result: Result) -> list[str]:
    total = len({row.other_tensor for row in result.rows("delta", "changed_share")})
    changed = len({row.other_tensor for row in changed_rows(result)})
    return [f"Against {result.metadata['against']['name']}, {changed:,} of {total:,} have changed."]


def mismatched(result: Result) -> Iterator[Finding]:
    """Of a comparison, where the two are versions of one model. Between strangers, these are to be expected."""
    metadata = result.metadata
    models = metadata["models"][:2]
    same_layers = all(method in ("position", "name") for method in metadata["layers_by"].values())
    if not _alike(result) or any(model["update"] for model in models):
        return
    first, second = (model["name"] for model in models)
    for unpaired, owner, other in zip(metadata["unpaired"], (first, second), (second, first), strict=True):
        explained = (
            ("expert", "router") if "upcycled" in metadata.get("alignment", {}).get("steps", ()) else ()
        )
        lost = (
            key for place, key in unpaired.items() if not any(word in place.split() for word in explained)
        )
        keys = dict.fromkeys(lost) if same_layers else ()
        yield from (Finding("missing", key, f"it is missing, though {owner} has it.", other) for key in keys)
    for pair in metadata.get("reshaped", ()):
        before, after = pair["shapes"]
        yield Finding("reshaped", pair["tensors"][1], f"it is {after}, and {before} in {first}.", second)
    tensors = Tensors(result)
    for row in result.rows("delta", "norm_ratio"):
        if row.value == 0:
            yield Finding(
                "zero", row.other_tensor or "", f"it is all zeros, and that of {first} is not.", second
            )
        elif "all zeros" in (row.note or ""):
            # Biases, class tokens and positions start as zeros, which training then leaves.
            never_zero = tensors.is_layer(row) or tensors.is_table(row) or tensors.is_gain(row)
            kind = Finding if never_zero else Notice
            yield kind("zero", row.tensor, f"it is all zeros, and that of {second} is not.", first)


def _alike(result: Result) -> bool:
    """Most matrices are nearer to each other than chance leaves them."""
    near = [row.beyond == -1 for row in measured(result, "delta", "relative_change") if row.chance]
    near = near or [row.beyond == 1 for row in measured(result, "procrustes", "raw_cosine")]
    return 2 * sum(near) > len(near)
