"""Gains and biases that were never loaded, or that have the wrong sign."""

import math
from collections.abc import Iterator

from terrain import Finding, Row, grouped
from terrain_plugins.readings._tensors import SMALLEST_SIDE, Notice, Tensors

TRAINED = 0.05  # the range of a vector that has evidently left its start
FEWEST = 4  # layers, for a role to have a usual look


def as_initialised(tensors: Tensors) -> Iterator[Finding]:
    """What a loader leaves where a key was missing: exact ones or zeros, among layers that were trained."""
    for series in _by_role(tensors):
        trained = sum(_range(tensors, row) > TRAINED for row in series)
        if trained < 0.75 * len(series):
            continue
        last = max(row.layer or 0 for row in series)
        for row in series:
            if row.value == _start(tensors, row) and not _range(tensors, row):
                text = (
                    f"it is all {row.value:.0f}s, as initialised, while {trained} other layers' were trained."
                )
                # No gradient reaches the part of a last layer whose output is unused.
                yield (Notice if row.layer == last else Finding)("untrained", row.tensor, text)


def reset_statistics(tensors: Tensors) -> Iterator[Finding]:
    """A save or an average of the parameters alone leaves them so. So does folding them into the gains."""
    rows = tensors.rows("minimum")
    variances = {(row.value, _range(tensors, row)) for row in rows if tensors.is_variance(row)}
    if variances == {(1, 0)} and any(_range(tensors, row) > TRAINED for row in rows if tensors.is_gain(row)):
        text = "their running variances are all 1, as initialised, though the gains were trained."
        yield Notice("untrained", "the batch norms", text)


def negative_gains(tensors: Tensors) -> Iterator[Finding]:
    """Gains start at one. Training turns a few values negative, and seldom the largest."""
    gains = [row for row in tensors.rows("minimum") if tensors.is_plain_gain(row)]
    negative = [
        row for row in gains if (row.value or 0) < 0 and -(row.value or 0) == tensors.value("max_abs", row)
    ]
    if len(negative) > max(2, len(gains) / 3):
        text = f"{len(negative)} of {len(gains)} are negative at their largest, as if stored less one."
        yield Finding("negative gain", "the gains", text)
        return
    roles = grouped(gains, lambda row: row.address._replace(layer=None))
    for row in negative:
        others = [other for other in roles[row.address._replace(layer=None)] if other is not row]
        peers = others or [other for other in gains if other is not row]
        if len(peers) >= FEWEST - 1 and all((peer.value or 0) > 0 for peer in peers):
            text = f"its largest value is {row.value:.3g}, and the gains like it are positive throughout."
            yield Finding("negative gain", row.tensor, text)


def _by_role(tensors: Tensors) -> list[list[Row]]:
    """Without experts, since one that no token chose stays as it began."""
    rows = [
        row
        for row in tensors.rows("minimum")
        if row.layer is not None
        and row.expert is None
        and math.prod(tensors.result.shape(row)) >= SMALLEST_SIDE
    ]
    roles = grouped(rows, lambda row: row.address._replace(layer=None))
    return [series for series in roles.values() if len(series) >= FEWEST]


def _range(tensors: Tensors, row: Row) -> float:
    """From the least value to the largest magnitude."""
    return (tensors.value("max_abs", row) or 0) - (row.value or 0)


def _start(tensors: Tensors, row: Row) -> float | None:
    if tensors.is_bias(row) or tensors.is_offset_gain(row) or row.tensor.endswith("running_mean"):
        return 0
    is_norm = tensors.is_gain(row) and tensors.is_named_norm(row)
    return 1 if is_norm or tensors.is_variance(row) else None


CHECKS = [as_initialised, reset_statistics, negative_gains]
