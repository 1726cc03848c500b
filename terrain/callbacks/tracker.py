"""Measure a model as it trains, in any loop."""

from __future__ import annotations  # or `inspect.signature` fails on the names under TYPE_CHECKING

import atexit
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self, SupportsFloat, Unpack

from terrain.api.checking import ignored_kinds
from terrain.api.keywords import Keywords
from terrain.api.options import Names, Options
from terrain.api.recording import Recorder, tracked_metrics
from terrain.callbacks.scalars import scalars
from terrain.errors import TerrainError, first_line
from terrain.results.readings import Finding, conclude
from terrain.results.result import Result
from terrain.sources.source import local_origin
from terrain.terminal import plain
from terrain.tracking.runs import run_name
from terrain.tracking.saves import number
from terrain.tracking.store import RunTable, Step, thinned

if TYPE_CHECKING:
    import torch

Log = Callable[[dict[str, float], int], object]  # is given the scalars and their step
LOGGER = logging.getLogger("terrain")
_WINDOW = 24  # steps that a new one is judged against, so that its cost does not grow with the run
_WRITING_SHARE = 0.02  # of the time, at most, for rewriting the table


class Tracker:
    """Measures a model every so many steps, and writes the table of `terrain.track`.

    It changes no weight and draws no random number. A failure while it measures is logged, and never raised.

    Args:
        name: What to call the run. The table is `profiles/<name>--live.parquet`.
        every: Steps between measurements. The first call measures too.
        stop: Whether a finding, other than a restart, sets `should_stop`.
        ignore: Findings to accept, each as `KIND` or `KIND:GLOB`.
        log: Is given the scalars and their step after each measurement, on rank 0.
        options: Those of `profile`. `metrics` adds to a cheap set, and `device` is the model's by default.

    Attributes:
        findings: Those so far, on rank 0.
        should_stop: The same on every rank.

    Example:
        with terrain.Tracker("small", every=100, stop=True, log=wandb.log) as tracker:
            for step, batch in enumerate(loader):
                tracker.step(model, step)
                if tracker.should_stop:
                    break
                train(model, batch)
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        every: int = 100,
        stop: bool = False,
        ignore: Names = None,
        log: Log | None = None,
        **options: Unpack[Keywords],
    ) -> None:
        self._options = Options.of(Tracker, options)
        self._metrics = tracked_metrics(self._options, usual=False)
        cheap = tracked_metrics(Options(), usual=False)
        self._added = {choice.name for choice in self._metrics} - {choice.name for choice in cheap}
        if not isinstance(every, int) or every < 1:
            raise TerrainError(f"every takes a number of steps from 1 on, and not {every!r}")
        if self._options.out is None or self._options.scheduler:
            raise TerrainError("a tracker needs `out` for its table, and takes no `scheduler`")
        self.name, self.every, self.stop, self.log = name, every, stop, log
        self.findings: list[Finding] = []
        self.should_stop = False
        self._ignore, self._out = ignored_kinds(ignore), Path(self._options.out).absolute()
        self._recorder: Recorder | None = None
        self._folder: Path | None = None
        self._last: int | None = None
        self._abandoned: str | None = None
        self._losses: dict[int, float] = {}
        self._next_write = 0.0
        self._told: set[str] = set()

    def begin(self, folder: str | os.PathLike[str]) -> None:
        """Start a run that belongs to a trainer's output folder, which then names it by default."""
        self.close()
        self._losses = {}
        self._folder, self._recorder, self._last, self.should_stop = Path(folder).resolve(), None, None, False

    def step(
        self, model: torch.nn.Module, step: int, *, loss: SupportsFloat | None = None, force: bool = False
    ) -> dict[str, float]:
        """Call it at every step, on every rank. `force` measures a step that is not due, such as the last.

        Returns:
            The scalars, by names such as `terrain/speed`. Empty if the step is not due, or the rank is not 0.
        """
        from terrain.callbacks import live, ranks

        last, step = self._last, int(step)  # a tensor that counts the steps may be raised in place
        if step == last or not (
            force or last is None or step < last or step // self.every > last // self.every
        ):
            return {}
        self._last, found = step, {}
        with self._never_raising(step):
            if (weights := live.gather(model)) is not None:
                self.note_loss(step, loss)
                found = self._measure(weights, step, live.device_of(model))
                if self.log:
                    self.log(found, step)
        if self.stop:
            with self._never_raising(step):
                self.should_stop = ranks.from_the_writer(self.should_stop)
        return found

    def note_loss(self, step: int, loss: SupportsFloat | None) -> None:
        """Give the loss of the step that was measured last, where it is known only afterwards."""
        value = number({"loss": getattr(loss, "data", loss)}, ["loss"])  # a tensor's, outside autograd
        if step == self._last and value is not None:
            self._losses[step] = value

    @property
    def path(self) -> Path | None:
        """The table, once a step has been measured."""
        return self._recorder.table.slot.path if self._recorder else None

    def close(self) -> None:
        """Put the last steps into the table. It is also called when Python exits."""
        atexit.unregister(self.close)
        if self._recorder:
            with self._never_raising(self._last), self._recorder.table.locked():
                if self._recorder.table.steps:
                    self._enter_losses(self._recorder.table)
                    self._recorder.table.write()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @contextmanager
    def _never_raising(self, step: int | None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._tell(f"{type(error).__name__}: {first_line(error)}", step)

    def _tell(self, failure: str, step: int | None) -> None:
        if failure not in self._told:
            self._told.add(failure)
            LOGGER.warning("terrain failed at step %s, and training goes on: %s", step, plain(failure))

    def _open(self, device: str) -> Recorder:
        if self._recorder is None:
            name = self.name or (run_name(self._folder) if self._folder else "run")
            origin = local_origin(str(self._folder / name)) if self._folder else f"live:{name}"
            run = replace(self._options, device=device) if self._options.device == "auto" else self._options
            self._recorder = Recorder(name, origin, "live", self._out, run, self._metrics)
            atexit.register(self.close)
        return self._recorder

    def _measure(self, weights: torch.nn.Module, at: int, device: str) -> dict[str, float]:
        recorder = self._open(device)
        table, model = recorder.table, recorder.run.load(weights, recorder.name)
        step = Step(at, f"step {at}", "memory", model.fingerprint, time.time(), replaces=self._abandoned)
        with table.locked():
            # Steps from here on are an earlier run's, or those that this one has gone back on.
            anew = at <= min(table.steps, default=at)
            later = [other for other in table.steps if anew or other > at]
            self._abandoned = table.steps[min(later)].name if later and not anew else None
            table.drop(later)
            recorder.add(step, lambda: model, lambda stored: None)
            self._enter_losses(table)
            recent = [table.rows(other) for other in thinned(sorted(table.steps), _WINDOW)]
            result = table.result(recent, ignore=self._ignore)
            news = self._judge(result, at)
            if news or time.monotonic() >= self._next_write:
                start = time.monotonic()
                table.write()
                self._next_write = start + (time.monotonic() - start) / _WRITING_SHARE
        return scalars(result, at, self._added) | {"terrain/findings": float(len(news))}

    def _enter_losses(self, table: RunTable) -> None:
        for step in self._losses.keys() & table.steps.keys():
            table.steps[step].loss = self._losses[step]

    def _judge(self, result: Result, step: int) -> list[Finding]:
        conclusions = conclude(result)
        for plugin, cause in (result.failures | conclusions.failures).items():
            self._tell(f"the {plugin}: {cause}", step)
        if news := [finding for finding in conclusions.findings if finding.step == step]:
            first, more = news[0], f" And {len(news) - 1} more findings." if len(news) > 1 else ""
            LOGGER.warning(
                "terrain, step %s: %s", step, plain(f"{first.tensor} ({first.kind}): {first.text}{more}")
            )
        self.findings += news
        self.should_stop |= self.stop and any(finding.kind != "restart" for finding in news)
        return news
