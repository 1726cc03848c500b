"""The running sums at one tap: those of its metrics, and a row for each sample."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import cast

import numpy as np
import torch
from torch import Tensor

from terrain.algebra.devices import card_failed
from terrain.aliases import Config
from terrain.errors import TerrainError, first_line
from terrain.measure import Metric, Undefined, Value
from terrain.probing.activations import Activations, LayerPairs, Tally, Tap
from terrain.probing.samples import MOST_PAIRED
from terrain.run.choice import Choices

UNREACHED = "the data does not pass through a module of its own"
NOT_FINITE = "its activations are NaN or infinite"


def null_values(metric: Metric, reason: object, done: Sequence[Value] = ()) -> list[Value]:
    """A null with its reason for each statistic that has no value yet."""
    names = {value.statistic for value in done}
    return [Value(name, note=str(reason)) for name in metric.statistics if name not in names]


def pair_values(metric: Metric, pairs: LayerPairs, settings: Config) -> list[Value]:
    return _collected(metric, lambda: metric.function(pairs, **settings))


def _collected(metric: Metric, start: Callable[[], Iterable[Value]]) -> list[Value]:
    values: list[Value] = []
    try:
        with np.errstate(all="ignore"):
            for value in start():
                values.append(value)  # one at a time, to keep those that came before an Undefined
    except Undefined as reason:
        values += null_values(metric, reason, values)
    return values


class Running:
    """One metric at one tap. Once it has raised `Undefined`, it is given no more."""

    def __init__(self, metric: Metric, tap: Tap, settings: Config) -> None:
        self.metric = metric
        self.reason: str | None = None
        try:
            self.tally = cast(Tally, metric.function(tap, **settings))
        except Undefined as reason:
            self.reason = str(reason)

    def add(self, batch: Activations) -> None:
        try:
            if self.reason is None:
                self.tally.add(batch)
        except Undefined as reason:
            self.reason = str(reason)

    def values(self) -> list[Value]:
        if self.reason is not None:
            return null_values(self.metric, self.reason)
        return _collected(self.metric, lambda: self.tally)


class Tallies:
    """A metric that raises is named in `failures`, and the others go on."""

    def __init__(self, tap: Tap, name: str | None, metrics: Choices) -> None:
        self.tap, self.name, self.metrics = tap, name, metrics
        self.failures: dict[str, str] = {}
        self.tokens = self.width = 0
        self._undefined: str | None = None
        self._running: dict[str, Running] = {}
        for choice in metrics:
            with self._guarding(choice.name):
                self._running[choice.name] = Running(choice.metric, tap, choice.settings)

    def add(self, batch: Activations) -> None:
        if self._undefined or not len(batch.values):
            return
        self.tokens, self.width = self.tokens + len(batch.values), batch.values.shape[1]
        if not math.isfinite(batch.values.sum()):
            raise Undefined(NOT_FINITE)
        for name, running in list(self._running.items()):
            with self._guarding(name):
                running.add(batch)

    @contextmanager
    def receiving(self) -> Iterator[None]:
        """For the code that prepares a batch and adds it, inside the model's own forward pass."""
        try:
            with ExitStack() as in_float32:
                for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                    in_float32.enter_context(torch.autocast(device, enabled=False))
                yield
        except Undefined as reason:
            self._undefined = str(reason)

    @property
    def undefined(self) -> str | None:
        """Why nothing can be said of this tap."""
        return self._undefined or (None if self.tokens else UNREACHED)

    def values(self) -> dict[str, list[Value]]:
        """By metric, without those that failed. The sums are freed."""
        if self.undefined:
            return {choice.name: null_values(choice.metric, self.undefined) for choice in self.metrics}
        found = {}
        for name in list(self._running):
            with self._guarding(name):
                found[name] = self._running.pop(name).values()
        return found

    @contextmanager
    def _guarding(self, metric: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, TerrainError) or card_failed(error):
                raise
            self._running.pop(metric, None)
            self.failures[metric] = f"{type(error).__name__} on {self.name}: {first_line(error)}"


class SampleRows:
    """One layer's pooled activations, for the first `MOST_PAIRED` samples."""

    def __init__(self, tallies: Tallies, pool: str) -> None:
        self.tallies, self.pool = tallies, pool
        self.fault: str | None = None
        self._rows = torch.empty(0, 0)
        self._is_filled = np.zeros(MOST_PAIRED, bool)

    def add(self, samples: Sequence[int], rows: Tensor) -> None:
        if not len(self._rows):
            # In one piece: small ones that outlive their batch would keep its freed memory from being reused.
            self._rows = torch.empty(MOST_PAIRED, rows.shape[1])
        numbers = np.asarray(samples)
        is_kept = numbers < MOST_PAIRED
        self._rows.numpy()[numbers[is_kept]] = rows.cpu().numpy()[is_kept]
        self._is_filled[numbers[is_kept]] = True

    def matrix(self, samples: int) -> Tensor:
        """`[samples, width]`."""
        if reason := self.tallies.undefined or self.fault:
            raise Undefined(reason)
        if not self._is_filled[:samples].all():
            raise Undefined("only some of the samples pass through it")
        rows = self._rows[:samples]
        if (rows - rows[0]).abs().max() <= 1e-6 * rows.abs().max():
            raise Undefined(f"all samples are the same there, when pooled by '{self.pool}'")
        return rows
