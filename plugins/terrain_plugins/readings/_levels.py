"""Scales that no neighbouring layer can show to be wrong: of a table, of a whole role, or of all the layers."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from statistics import median, median_high, median_low

from terrain import Finding, Row, format_number, grouped
from terrain_plugins.readings._scales import LONE_NORM, log_scales, times
from terrain_plugins.readings._tensors import BLOCK_ROLES, Notice, Tensors

APART = 20  # times the scale of the layers' matrices; healthy models reach 5
ODD = 8  # the same, for a notice
LEAST_RMS, USUAL_RMS, MOST_RMS = 5e-4, 0.05, 3  # of those matrices
LEAST_GAIN, MOST_GAIN = 0.01, 10  # an rms; some role of a healthy model is between them
UNIT_TABLE = 1.5  # torch starts a table with an rms of 1, whatever the layers have
GAUSSIAN_PEAKS = 2, 6.5
LEAST_START = 0.004  # the least rms that it starts their matrices with
T5_QUERIES = 1 / 8  # T5 puts attention's 1/√(head size) into Q, and √width into its table

_T5 = re.compile(r"attention\.relative_attention_bias", re.I)
_TOKENS = re.compile(r"(^|\.)(embed_tokens|word_embeddings|wte|shared|lm_head)\.weight$")

Scales = Mapping[Row, float]  # logarithms of the rms


def off_level(tensors: Tensors) -> Iterator[Finding]:
    scales = log_scales(tensors)
    is_t5 = any(_T5.search(row.tensor) for row in scales)
    layered = [row for row in scales if row.layer is not None]
    matrices = {
        row: scales[row] - math.log(T5_QUERIES if is_t5 and row.role == "q" else 1)
        for row in layered
        if row.role in BLOCK_ROLES and row.kind.endswith(("attention", "mlp"))
    }
    for row, gap in _stray_roles(matrices, USUAL_RMS, APART):
        text = f"in most layers its role is {times(gap)} than the other matrices, as after a bad conversion."
        yield Finding("stray role", row.tensor, text)
    gains = {row: scales[row] for row in layered if tensors.is_gain(row) and tensors.is_named_norm(row)}
    for row, gap in _stray_roles({} if is_t5 else gains, 1, LONE_NORM):  # T5's norms differ 40-fold
        yield Finding("stray role", row.tensor, f"in most layers this gain is {times(gap)} than the others.")
    yield from _all_gains({row: scale for row, scale in gains.items() if tensors.is_plain_gain(row)})
    # Without known roles, the layers' level serves only to judge the tables by.
    known = matrices or {row: scales[row] for row in layered if tensors.is_layer(row)}
    for component, rows in grouped(known, lambda row: row.component).items():
        level = _level(list(_by_role(rows, known).values()), USUAL_RMS)
        if not matrices or LEAST_RMS < math.exp(level) < MOST_RMS:
            tables = {row: scale for row, scale in scales.items() if row.component == component}
            yield from _stray_tables(tensors, tables, level, is_t5)
            yield from _stray_ends(tensors, tables, level)
        else:
            text = (
                f"their weights have an rms of {format_number(math.exp(level))}, far from any usual model's."
            )
            yield Finding("stray scale", " ".join(filter(None, ["the layers", component])), text)


def _all_gains(gains: Scales) -> Iterator[Finding]:
    sizes = [math.exp(scale) for scale in _by_role(list(gains), gains).values()]
    if sizes and (min(sizes) > MOST_GAIN or max(sizes) < LEAST_GAIN):
        text = f"they have an rms of {format_number(median(sizes))}, far from any usual model's."
        yield Finding("stray scale", "the gains", text)


def _by_role(rows: Sequence[Row], scales: Scales) -> dict[tuple[str, str], float]:
    roles = grouped(rows, lambda row: (row.kind, row.role))
    return {role: median(scales[row] for row in series) for role, series in roles.items()}


def _level(scales: Sequence[float], usual: float) -> float:
    """The median. Where half of the roles are off, as a fused QKV makes them, that of the more usual half."""
    return min(median_low(scales), median_high(scales), key=lambda scale: abs(scale - math.log(usual)))


def _stray_roles(scales: Scales, usual: float, factor: float) -> Iterator[tuple[Row, float]]:
    for stack in grouped(scales, lambda row: (row.component, row.stack)).values():
        roles = _by_role(stack, scales)
        level = _level(list(roles.values()), usual)
        gaps = ((row, roles[row.kind, row.role] - level) for row in stack)
        strays = {row.tensor: (row, gap) for row, gap in gaps if abs(gap) > math.log(factor)}
        yield from strays.values()  # a fused tensor is named once


def _stray_tables(tensors: Tensors, scales: Scales, level: float, is_t5: bool) -> Iterator[Finding]:
    for row, scale in scales.items():
        if not (tensors.is_table(row) and (row.role in ("token", "head") or _TOKENS.search(row.tensor))):
            continue
        is_head = row.role.endswith("head")
        by_design = math.log(tensors.result.shape(row)[1]) / 2 if is_t5 and not is_head else 0
        if abs(gap := scale - level - by_design) <= math.log(ODD):
            continue
        text = f"it is {times(gap)} than the layers' weights suggest"
        may_be_fresh = math.log(LEAST_START) < level < scale and (is_t5 or not is_head)
        if abs(gap) <= math.log(APART):
            yield Notice("stray scale", row.tensor, f"{text}, which few models have.")
        elif may_be_fresh and _is_unit_noise(tensors, row, scale):
            yield Notice("stray scale", row.tensor, f"{text}, perhaps as initialised.")
        else:
            yield Finding("stray scale", row.tensor, f"{text}, so it or they were rescaled.")


def _is_unit_noise(tensors: Tensors, row: Row, scale: float) -> bool:
    """A table that was trained at a usual scale has heavier tails."""
    (low, high), peak = GAUSSIAN_PEAKS, tensors.value("peak", row)
    return scale < math.log(UNIT_TABLE) and (peak is None or low < peak < high)


def _stray_ends(tensors: Tensors, scales: Scales, level: float) -> Iterator[Finding]:
    """Stems, poolers, classifiers and positions. They may start near zero, and sinusoids have an rms of 0.7."""
    for row, scale in scales.items():
        is_end = row.layer is None and (tensors.is_layer(row) or row.role == "position")
        if is_end and scale > max(level + math.log(APART), math.log(UNIT_TABLE)):
            text = f"it is {times(scale - level)} than the layers' weights, so it or they were rescaled."
            yield Finding("stray scale", row.tensor, text)
