"""Is anything broken? Each check names a tensor, and says what is wrong with it."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import median

from terrain import Conclusions, Finding, Json, Result, Row, grouped, reading
from terrain_plugins.metrics.health import NO_NAN
from terrain_plugins.readings import _against, _levels, _scales, _units, _vectors
from terrain_plugins.readings._tensors import Notice, Tensors

FLOAT16_MAX = 65504
OUTLIER = 2000  # times a usual value; healthy models reach 700
SPIKE = 100  # the same, for one value that outweighs all the others together
FLAT = 1.7  # a peak under the √3 of uniform noise
BATCH_NORM_EPSILON = 1e-5
SHARD = 1 / 8  # of a tensor
SHORTEST_RUN = 16
MOST_PADDING = 1024  # rows of zeros that a healthy token table may end in
_BOUND = re.compile(r"[._](min|max)(_val)?$")


@reading
def findings(result: Result) -> Conclusions | None:
    """Signs of damage in a check, a profile or a comparison."""
    if result.is_comparison:
        return _of_both(result)
    if result.metadata.get("command") not in ("profile", "check"):
        return None
    tensors = Tensors(result)
    found = [*header_faults(tensors.model), *extreme_values(tensors), *zeros(tensors)]
    if misread := list(wrong_type(tensors)):  # which explains all that the values could show
        return Conclusions(findings=[*found, *misread], checked=_looked_at(result))
    found += _unexplained(_scales.out_of_scale(tensors), found)
    if not tensors.model["update"]:  # a LoRA has low rank and idle rows by design
        found += _unexplained(_levels.off_level(tensors), found)
        found += _unexplained((finding for check in _units.CHECKS for finding in check(tensors)), found)
        found += _unexplained([*zero_blocks(tensors), *negative_variances(tensors)], found)
        found += _unexplained((finding for check in _vectors.CHECKS for finding in check(tensors)), found)
        found += _unexplained(_units.repeated_tokens(tensors), found)
    conclusions = Conclusions(checked=_looked_at(result))
    if "against" in result.metadata:
        found += _unexplained(_against.departures(result), found)
        conclusions.checked += _against.compared(result) if conclusions.checked else []
        conclusions.remarks += _against.idle_globs(result)
    for finding in dict.fromkeys(found):
        (conclusions.notices if isinstance(finding, Notice) else conclusions.findings).append(finding)
    return conclusions


def _unexplained(new: Iterable[Finding], found: Sequence[Finding]) -> list[Finding]:
    """One fault of a tensor is enough. A change that was not allowed stands, even if that fault is ignored."""
    explained = {finding.tensor for finding in found if not isinstance(finding, Notice)}
    return [finding for finding in new if finding.tensor not in explained or finding.kind == "changed"]


def _of_both(result: Result) -> Conclusions:
    """Each model was checked alone when they were compared."""
    checks, conclusions = result.metadata.get("checks", ()), Conclusions()
    for model, check in zip(result.metadata["models"], checks, strict=False):
        conclusions.findings += [replace(Finding(**f), model=model["name"]) for f in check["findings"]]
        conclusions.notices += [replace(Finding(**f), model=model["name"]) for f in check["notices"]]
    named = {(finding.model, finding.tensor) for finding in conclusions.findings}
    for finding in _against.mismatched(result):
        if (finding.model, finding.tensor) not in named:
            (conclusions.notices if isinstance(finding, Notice) else conclusions.findings).append(finding)
    if checks and all(check["checked"] for check in checks):
        kinds = result.metadata["only"]
        where = f" in layers {layers}" if (layers := _layers(result)) else ""
        conclusions.checked = [
            f"Both models' {' and '.join(kinds) + ' ' if kinds else ''}weights were checked{where}."
        ]
    return conclusions


def _layers(result: Result) -> str | None:
    return result.metadata["models"][0].get("layers")


def _looked_at(result: Result) -> list[str]:
    rows = result.rows("health", "nonfinite")
    if not rows or "metric health" in result.failures:
        return []
    kinds = result.only("health")
    count = len({row.tensor for row in rows})
    part = [*(kinds or ()), *([f"layers {layers}"] if (layers := _layers(result)) else [])]
    read = f"{count:,} tensors ({', '.join(part)} only)" if part else f"all {count:,} weight tensors"
    if not result.rows("health", "rms"):
        return [f"Read {read}, for NaN and overflow; `terrain check` looks for more."]
    checked = [f"Read {read}, for NaN, zeros, outliers, gross scales, dead or copied parts, and gaps."]
    if result.metadata["command"] == "check" and "against" not in result.metadata:
        checked.append("A mild rescaling, or one that all layers share, may show only with --against BASE.")
    return checked


def header_faults(model: Json) -> Iterator[Finding]:
    for key, fault in model.get("faults", {}).items():
        yield Finding(fault["kind"], key, fault["text"])
    for key in model.get("unread", ()):
        yield Finding(
            "unread", key, f"it could not be read, so nothing is known of it ({model['skipped'][key]})."
        )


def extreme_values(tensors: Tensors) -> Iterator[Finding]:
    for row in tensors.rows("nonfinite"):
        largest, peak = tensors.value("max_abs", row) or 0, tensors.value("peak", row) or 0
        if row.value and _is_open_bound(tensors, row):
            yield Notice("nonfinite", row.tensor, "it is infinite, as a bound is that has not been set.")
        elif row.value:
            verb = "is" if row.value == 1 else "are"
            text = f"{row.value:,.0f} of its values {verb} NaN or infinite, which spreads to every output."
            yield Finding("nonfinite", row.tensor, text)
        elif largest > FLOAT16_MAX:
            text = f"its largest value, {largest:.3g}, overflows float16: a half-precision copy would break."
            yield (Notice if tensors.is_statistic(row) else Finding)("fp16 overflow", row.tensor, text)
        elif _is_outlier(tensors, row, largest, peak):
            text = (
                f"its largest value, {largest:.3g}, is {peak:,.0f} times a usual one, as after a flipped bit."
            )
            yield Finding("outlier", row.tensor, text)


def _is_open_bound(tensors: Tensors, row: Row) -> bool:
    """A clipped layer's limits start at ±∞, and so do those of a quantisation observer."""
    return row.note == NO_NAN and not tensors.is_matrix(row) and bool(_BOUND.search(row.tensor))


def wrong_type(tensors: Tensors) -> Iterator[Finding]:
    """Read as float16, any usual bfloat16 value is near 1 or −1. A binary or ternary model has a table too."""
    rows = [row for row in tensors.rows("rms") if row.value and tensors.is_matrix(row)]
    peaks = [tensors.value("peak", row) or 0 for row in rows]
    largest = max((tensors.value("max_abs", row) or 0 for row in rows), default=0)
    near_one = 1 < largest < 4 and all((row.value or 0) > 0.25 for row in rows)
    if near_one and len(peaks) > 3 and 1.01 < median(peaks) < FLAT and max(peaks) < 2 * FLAT:
        text = "nearly all of their values are near ±1, as when bfloat16 bytes are labelled float16."
        yield Finding("wrong type", "the weights", text)


def _is_outlier(tensors: Tensors, row: Row, largest: float, peak: float) -> bool:
    if tensors.is_statistic(row):
        return False
    if not tensors.is_matrix(row):  # most of a bias may be next to zero
        return peak > OUTLIER and largest > SPIKE
    energy = (tensors.value("rms", row) or 0) ** 2 * math.prod(tensors.result.shape(row))
    return peak > OUTLIER or (peak > SPIKE and 2 * largest**2 > energy)


def zeros(tensors: Tensors) -> Iterator[Finding]:
    """A bias, a gate or a mask token may be zero, and often is."""
    by_design, untrained = _zero_by_design(tensors), _is_untrained(tensors)
    for row in tensors.rows("max_abs"):
        if row.value != 0 or tensors.value("nonfinite", row):
            continue
        if tensors.model["update"] and tensors.is_matrix(row):
            yield Finding("zero", row.tensor, "this update is all zeros: it was never trained, or not saved.")
        elif tensors.is_table(row):
            yield Finding("zero", row.tensor, "it is all zeros, so every token is alike to it.")
        elif row.role == "position" and row.tensor.endswith(".weight") and _is_trained(tensors):
            yield Finding(
                "zero", row.tensor, "it is all zeros in a trained model, so positions are alike to it."
            )
        elif tensors.is_variance(row):
            yield Finding(
                "zero", row.tensor, "it is all zeros, so its batch norm divides by next to nothing."
            )
        elif row.tensor in by_design:
            yield Notice(
                "zero", row.tensor, "it is all zeros like most gains here, which may be stored less one."
            )
        elif untrained and row.kind == "other" and tensors.is_layer(row):  # such as a detector's box heads
            yield Notice("zero", row.tensor, "it is all zeros, in a model whose norms were never trained.")
        elif tensors.is_layer(row) or tensors.is_gain(row):
            text = "it is all zeros, perhaps as initialised, and passes nothing on."
            yield Finding("zero", row.tensor, text)


def _is_untrained(tensors: Tensors) -> bool:
    """Every norm's gain is still exactly one."""
    gains = [row for row in tensors.rows("max_abs") if tensors.is_gain(row) and tensors.is_named_norm(row)]
    return len(gains) > 2 and all(row.value == tensors.value("minimum", row) == 1 for row in gains)


def _is_trained(tensors: Tensors) -> bool:
    gains = [row for row in tensors.rows("max_abs") if tensors.is_plain_gain(row)]
    return any(row.value != tensors.value("minimum", row) for row in gains)


def _zero_by_design(tensors: Tensors) -> set[str]:
    """The gains that no adapter knows, if most of their sort are zero: many models start so, and add one."""
    if "plain_gains" not in tensors.model:
        return set()
    gains = [row for row in tensors.rows("max_abs") if tensors.is_gain(row) or tensors.is_offset_gain(row)]
    found: set[str] = set()
    for rows in grouped(
        [row for row in gains if not tensors.is_plain_gain(row)], tensors.is_named_norm
    ).values():
        zero = [row.tensor for row in rows if row.value == 0]
        if len(zero) > max(2, len(rows) / 2):
            found.update(zero)
    return found


def zero_blocks(tensors: Tensors) -> Iterator[Finding]:
    """What a shard leaves that was never gathered. Pruning and weight decay scatter their zeros."""
    for statistic in ("zero_run", "zero_column_run"):
        for row in tensors.rows(statistic):
            if not SHARD <= (share := row.value or 0) < 1:
                continue
            rows, *rest = tensors.result.shape(row)
            if statistic == "zero_column_run":
                noun, count, shortest = "columns", math.prod(rest), SHORTEST_RUN
            else:
                noun, count = "rows" if rest else "values", rows
                shortest = MOST_PADDING if tensors.is_table(row) else SHORTEST_RUN
            learned = tensors.is_layer(row) or tensors.is_table(row) or tensors.is_gain(row)
            if learned and (run := round(share * count)) >= shortest:
                text = f"{run:,} adjacent {noun} of its {count:,} are zeros, as when a shard is lost."
                yield Finding("zero", row.tensor, text)


def negative_variances(tensors: Tensors) -> Iterator[Finding]:
    """Merging by differences, or extrapolating, can leave them in a batch norm."""
    for row in tensors.rows("minimum"):
        if tensors.is_variance(row) and (row.value or 0) < -BATCH_NORM_EPSILON:
            text = f"it has a variance of {row.value:.3g}, whose root is NaN."
            yield Finding("negative variance", row.tensor, text)
