"""Findings in what weights become: a norm or a logit scale that runs away, and a rank that collapses."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from terrain import Finding, History, format_number
from terrain_plugins.readings._pace import Histories
from terrain_plugins.readings._tensors import SMALLEST_SIDE, Notice, Tensors

GROWTH = 3  # times an earlier norm
POWER = 2.5  # of the step. Under warm-up, a norm grows at most with its square
APART = 10  # times the growth, and the norm, of the same role in other layers
SATURATING = 50  # a logit scale under which softmax stays soft
SUDDEN, GRADUAL = 0.5, 0.25  # of the rank at the checkpoint before, and of the highest so far

Floats = NDArray[np.float64]


def runaway_norms(rms: History) -> Iterator[Finding]:
    tensors = Tensors(rms.latest)
    offsets = np.array([tensors.is_offset_gain(row) for row in rms.rows], bool)
    gains = offsets | np.array([tensors.is_gain(row) for row in rms.rows], bool)
    matrices = np.array([tensors.is_matrix(row) and not tensors.is_statistic(row) for row in rms.rows], bool)
    values = np.where(offsets, np.hypot(1, rms.values), rms.values)
    # What starts near zero may grow at any rate, until it is as large as its like.
    usual = _median(values[:, matrices])[:, None]
    large = (gains & (values > 1)) | (matrices & (values >= usual / 2))
    for now, index, then in _runaways(rms, values, large, power=1):
        text = f"its rms {_grew(rms, values, now, index, then)}"
        yield Finding("runaway norm", rms.rows[index].tensor, text, step=int(rms.steps[now]))


def runaway_logits(scale: History) -> Iterator[Finding]:
    """A logit is a product of two weights, so each limit is squared."""
    for now, index, then in _runaways(scale, scale.values, scale.values > SATURATING, power=2):
        row = scale.rows[index]
        text = f"the largest logit of head {row.head} {_grew(scale, scale.values, now, index, then)}"
        yield Finding("runaway logits", row.tensor, text, step=int(scale.steps[now]))


def _grew(series: History, values: Floats, now: int, index: int, then: int) -> str:
    before, after = (format_number(values[at, index]) for at in (then, now))
    return f"grew from {before} to {after} since step {series.steps[then]:,}, and is running away."


def _runaways(
    series: History, values: Floats, large: NDArray[np.bool_], power: int
) -> Iterator[tuple[int, int, int]]:
    """The line and column of each value that has run away, and the line that it is compared with.

    It has grown faster than any warm-up drives it, or has left its like in the other layers far behind.
    """
    steps, reported = series.steps, np.zeros(len(series.rows), bool)
    relative = values / _of_the_role(series, values)
    positive = np.where(values > 0, values, np.nan)
    lowest = np.fmin.accumulate(positive, axis=0)
    for now in range(1, len(steps)):
        alone = np.minimum(relative[now], relative[now] / relative[0]) > APART**power
        grown = values[now] > GROWTH**power * lowest[now - 1]
        suspects = np.flatnonzero((grown | alone) & large[now] & ~reported)
        limits = np.maximum(GROWTH, (steps[now] / steps[:now]) ** POWER) ** power
        excess = np.nan_to_num(values[now, suspects] / positive[:now, suspects] / limits[:, None])
        largest = excess.max(axis=0)
        for suspect in np.argsort(-largest, kind="stable"):
            index, too_fast = int(suspects[suspect]), largest[suspect] > 1
            if too_fast or alone[index]:
                reported[index] = True
                yield now, index, int(excess[:, suspect].argmax()) if too_fast else 0


def _of_the_role(series: History, values: Floats) -> Floats:
    """For each cell, the median of its role at that step."""
    roles = [(row.component, row.stack, row.kind, row.role) for row in series.rows]
    medians = np.empty_like(values)
    for role in set(roles):
        members = np.array([other == role for other in roles])
        medians[:, members] = _median(values[:, members])[:, None]
    return medians


def _median(values: Floats) -> Floats:
    """The lower median of each line, without its NaN."""
    if not values.shape[1]:
        return np.full(len(values), np.nan)
    middles = (np.isfinite(values).sum(axis=1) - 1) // 2
    return np.sort(values, axis=1)[np.arange(len(values)), middles]


def collapsing_ranks(run: Histories) -> Iterator[Finding]:
    """The whole spectrum sees more, and the probes stand in where it was not measured."""
    for metric in ("spectrum", "probed_rank"):
        rank = run[metric, "effective_rank"]
        tensors, values = Tensors(rank.latest), rank.values
        if tensors.model["update"]:  # a LoRA has a low rank by design
            return
        wide = [
            (tensors.is_layer(r) or tensors.is_table(r)) and (r.chance or 0) >= SMALLEST_SIDE
            for r in rank.rows
        ]
        highest = np.fmax.accumulate(values, axis=0)
        sudden, gradual = values[1:] < SUDDEN * values[:-1], values[1:] < GRADUAL * highest[:-1]
        fallen = (sudden | gradual) & np.array(wide, bool)
        for then, index in sorted(np.argwhere(fallen).tolist(), key=lambda at: values[at[0] + 1, at[1]]):
            row, at_once = rank.rows[index], sudden[then, index]
            start = then if at_once else int(np.nanargmax(values[: then + 1, index]))
            before, after = (format_number(values[at, index]) for at in (start, then + 1))
            text = f"its effective rank fell from {before} at step {rank.steps[start]:,} to {after}."
            # Weight decay before a batch norm thins the filters of most convolutional networks.
            kind = Notice if row.kind == "conv" and not at_once else Finding
            yield kind("rank collapse", row.tensor, text, step=int(rank.steps[then + 1]))
