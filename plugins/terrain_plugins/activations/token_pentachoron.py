"""The paper's pentachoron CV, on tokens in place of a matrix's rows."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

import terrain
from terrain import Activations, Tap, Undefined, Value, metric
from terrain_plugins.metrics.pentachoron import pentachoron, simplex_statistics

KEPT = SIMPLICES = 1000
BLOCKS = 50  # of simplices, so that the vertices of each stay in the cache
STATISTICS = {**pentachoron.statistics, "cv": replace(pentachoron.statistics["cv"], headline=5)}


@metric("residual", by_default=True, **STATISTICS)
class token_pentachoron:
    """The variation of simplex volumes, among a thousand tokens drawn evenly from all."""

    def __init__(self, tap: Tap) -> None:
        self.rng = tap.random()
        self.tokens = 0
        self.kept = np.zeros((KEPT, 0), np.float32)

    def add(self, batch: Activations) -> None:
        """Reservoir sampling: token number n takes a random one of n + 1 slots, of which the first exist."""
        import torch

        count, width = batch.values.shape
        if not self.tokens:
            self.kept = np.zeros((KEPT, width), np.float32)
        numbers = self.tokens + np.arange(count)
        slots = np.where(numbers < KEPT, numbers, (self.rng.random(count) * (numbers + 1)).astype(int))
        entering = np.flatnonzero(slots < KEPT)
        rows = batch.values.index_select(0, torch.from_numpy(entering).to(batch.values.device))
        self.kept[slots[entering]] = rows.cpu().numpy()
        self.tokens += count

    def __iter__(self) -> Iterator[Value]:
        points = self.kept[: self.tokens]
        rows, width = points.shape
        if rows < 6 or width < 4:
            raise Undefined("simplices need six tokens to differ, and four dimensions")
        picks = terrain.draw_simplices(rows, SIMPLICES, self.rng)
        blocks = (points[block].astype(np.float64) for block in np.array_split(picks, BLOCKS))
        grams = [np.vecdot(vertices[:, :, None], vertices[:, None]) for vertices in blocks]
        yield from simplex_statistics(np.concatenate(grams), rows, width)
