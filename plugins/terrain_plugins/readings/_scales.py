"""Layers and norms whose scale is far from that of their like."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median_low

from terrain import Finding, Row, format_number, grouped, measured
from terrain_plugins.readings._tensors import Notice, Tensors

JUMP = 3  # times the neighbours' scale, for a matrix
NORM_JUMP = 10
LARGE_BIAS = 0.5  # an rms
UPDATE_JUMP = 30  # the layers of a LoRA learn at very different rates
STEPS = 8  # times the usual change from one layer to the next
CERTAIN = 30  # a jump that no unevenness explains
LONE_NORM = 50  # times the largest, or under the smallest, of the other norms


def out_of_scale(tensors: Tensors) -> Iterator[Finding]:
    scales = log_scales(tensors)
    layers = [row for row in scales if row.layer is not None and tensors.is_layer(row)]
    update = tensors.model["update"]
    for row, gap in _strays(layers, scales, UPDATE_JUMP if update else JUMP):
        if update and gap < 0:
            continue  # people turn single blocks of a LoRA down
        text = f"its weights are {times(gap)} than in the layers beside it, as after a bad merge or update."
        # The convolutions of one stack differ in shape and duty, and a norm after each undoes its scale.
        mild = row.kind == "conv" and abs(gap) < math.log(CERTAIN)
        yield (Notice if mild else Finding)("stray layer", row.tensor, text)
    if not update:
        yield from _stray_norms(tensors, scales)
        yield from _stray_biases(tensors, scales)


def _stray_biases(tensors: Tensors, scales: dict[Row, float]) -> Iterator[Finding]:
    """Biases start at zero, so a small one means nothing, however it compares."""
    biases = [row for row in scales if row.layer is not None and tensors.is_bias(row)]
    for row, gap in _strays(biases, scales, NORM_JUMP):
        if gap > 0 and scales[row] > math.log(LARGE_BIAS):
            yield Finding("stray layer", row.tensor, f"it is {times(gap)} than in the layers beside it.")


def _stray_norms(tensors: Tensors, scales: dict[Row, float]) -> Iterator[Finding]:
    gains = {row: scale for row, scale in scales.items() if tensors.is_gain(row)}
    for row in filter(tensors.is_offset_gain, tensors.rows("rms")):
        gains[row] = math.log(math.hypot(1, row.value or 0))
    gaps = {row: gap for row, gap in _lone_norms(gains) if tensors.is_named_norm(row)}
    gaps.update(_strays([row for row in gains if row.layer is not None], gains, NORM_JUMP))
    for row, gap in gaps.items():
        text = f"its gain is {times(gap)} than that of the norms around it."
        yield Finding("stray norm", row.tensor, text)


def log_scales(tensors: Tensors) -> dict[Row, float]:
    result = tensors.result
    if rows := tensors.rows("rms"):
        return {row: math.log(row.value) for row in rows if row.value}
    norms = measured(result, "spectrum", "frobenius_norm")
    return {row: math.log(row.value / math.sqrt(math.prod(result.shape(row)))) for row in norms if row.value}


def _strays(rows: Sequence[Row], scales: dict[Row, float], jump: float) -> Iterator[tuple[Row, float]]:
    """Each role is followed through the layers of its stack. Scales and gaps are logarithms."""
    for series in grouped(rows, lambda row: row.address._replace(layer=None)).values():
        if len(series) > 1:
            series.sort(key=lambda row: row.layer or 0)
            for run, gap in _stray_runs([scales[row] for row in series], math.log(jump)):
                yield from ((row, gap) for row in series[run])


def _stray_runs(scales: Sequence[float], jump: float) -> Iterator[tuple[slice, float]]:
    """Runs of layers that jump away from their neighbours and back. A stack's ends often differ by design."""
    steps = [after - before for before, after in pairwise(scales)]
    least = max(jump, min(STEPS * _usual_step(scales), math.log(CERTAIN)))
    cuts = [index for index, step in enumerate(steps, 1) if abs(step) > least]
    if not cuts:
        return
    typical = median_low(scales)
    for start, stop in pairwise([0, *cuts, len(scales)]):
        gaps = [steps[start - 1]] if start else []
        gaps += [-steps[stop - 1]] if stop < len(scales) else []
        gap = min(gaps, key=abs)
        apart = gaps[0] * gaps[1] > 0 if len(gaps) == 2 else abs(gap) > least + jump
        if apart and all(abs(scale - typical) > jump / 2 for scale in scales[start:stop]):
            yield slice(start, stop), gap


def _usual_step(scales: Sequence[float]) -> float:
    """One stray layer makes two steps, which in a stack of three or four are most of them."""
    if len(scales) in (3, 4):
        typical = median_low(scales)
        farthest = max(range(len(scales)), key=lambda index: abs(scales[index] - typical))
        scales = [*scales[:farthest], *scales[farthest + 1 :]]
    return median_low(abs(after - before) for before, after in pairwise(scales))


def _lone_norms(gains: dict[Row, float]) -> Iterator[tuple[Row, float]]:
    """The first and last norms of a model have no like in other layers."""
    if len(ranked := sorted(gains, key=gains.__getitem__)) > 2:
        for row, neighbour in (ranked[0], ranked[1]), (ranked[-1], ranked[-2]):
            if abs(gap := gains[row] - gains[neighbour]) > math.log(LONE_NORM):
                yield row, gap


def times(gap: float) -> str:
    factor = math.exp(min(abs(gap), 700))  # beyond which it overflows
    return f"{format_number(factor)} times {'larger' if gap > 0 else 'smaller'}"
