"""Keep a run's table up to date with its checkpoints, as they come and go."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NotRequired, TypedDict

from terrain.api.checking import ignored_kinds
from terrain.api.options import Names
from terrain.api.recording import Profiled, Recorder
from terrain.errors import TerrainError
from terrain.model.loading import Model
from terrain.results.result import Result, StoredRun
from terrain.tracking.runs import Run, Save, explain
from terrain.tracking.saves import name_pattern
from terrain.tracking.store import Step

LOOK_EVERY = 2.0  # seconds, when watching
LOOK_AT_THE_HUB_EVERY = 60.0
_UNREADABLE = (TerrainError, FileNotFoundError, PermissionError)


class _TwoModels(TerrainError):
    """The checkpoints are not those of one model."""


class _Outdated(Exception):
    """The table has a later save of the same step."""


class _LeftOut(TypedDict):
    """A checkpoint that is not in the table: it has no step, or `trouble` says why it could not be read."""

    name: str
    step: int | None
    trouble: str | None
    gone: NotRequired[bool]


def _has_finished(found: Sequence[Save], measured: Sequence[Save]) -> bool:
    """Only the latest checkpoint tells: a finished run may have been resumed for more steps."""
    stepped = [save for save in found if save.progress.step is not None]
    return stepped[-1] in measured and stepped[-1].progress.finished


def _is_older(save: Save, stored: Step) -> bool:
    """Of two saves of one step, the later counts."""
    return save.origin != stored.origin and save.written <= stored.written


class Follower:
    """Takes the checkpoints that a look at the run has found into its table."""

    def __init__(self, run: Run, recorder: Recorder) -> None:
        self.run, self.recorder, self.table = run, recorder, recorder.table
        self.wrote, self.afresh = False, recorder.run.force

    def watch(self, found: list[Save], timeout: float | None, tell: Callable[[], object]) -> list[Save]:
        """Take checkpoints once they have stopped changing. It returns those for a last pass."""
        taken: list[Save] = []
        news = time.monotonic()
        while timeout is None or time.monotonic() - news < timeout:
            on_the_hub = any(isinstance(save.where, str) for save in found)
            time.sleep(min(LOOK_AT_THE_HUB_EVERY if on_the_hub and taken else LOOK_EVERY, timeout or 1e9))
            before, found = found, self.run.look()
            settled = [save for save in found if save in before]
            if settled != taken and any(save.progress.step is not None for save in settled):
                taken = settled
                if self.take(settled, present=found):
                    measured = [
                        save for save in settled if (save.progress.step or 0) <= max(self.table.steps)
                    ]
                    if tell() or _has_finished(found, measured):
                        return measured
                news = time.monotonic()
            elif found != before:
                news = time.monotonic()
        return found

    def take(self, found: Sequence[Save], present: Sequence[Save] | None = None) -> bool:
        """Bring the table up to date, and say whether it has any step. `present` is given while watching."""
        table = self.table
        left_out: list[_LeftOut] = []

        def add(save: Save, profiled: Profiled | None) -> None:
            trouble = self._add(save, present or found, profiled)
            if trouble or save.progress.step is None:
                left_out.append({"name": save.name, "step": save.progress.step, "trouble": trouble})

        with table.locked():
            if self.afresh:
                table.drop(list(table.steps))
                table.about.pop("left_out", None)
                self.afresh = False
            try:
                self._add_all(found, add)
                self.recorder.refresh()
            finally:  # what was finished before an interruption is in the file too
                if table.steps:
                    if present is not None:
                        # It is still being written, unless the trainer has gone on to another.
                        left_out = [
                            each for each in left_out if (each["step"] or math.inf) < max(table.steps)
                        ]
                    left_out += self._never_read(present or found)
                    table.about |= {"left_out": left_out, "numbered": self.run.numbered}
                    self.wrote |= table.write()
        if not table.steps and present is None:
            causes = [f"{each['name']}: {each['trouble']}" for each in left_out if each["trouble"]]
            raise TerrainError(causes[0] if causes else f"the checkpoints of {self.recorder.name} are gone")
        return bool(table.steps)

    def _add_all(self, found: Sequence[Save], add: Callable[[Save, Profiled | None], None]) -> None:
        """While one new checkpoint is profiled, a thread enters the one before and opens the one after.

        So the workers need not wait for either. Profiles stay on this thread, where Ctrl-C reaches them.
        """
        ahead = self._ahead(found)
        opened: dict[int, Future[Model]] = {}
        with ThreadPoolExecutor(1) as thread:
            entered: Future[None] | None = None
            for index, save in enumerate(found):
                profiled = None
                if index in ahead:
                    with suppress(*_UNREADABLE):  # `add` meets it again, and says so
                        model = opened.pop(index).result() if index in opened else self._load(save)
                        # A download is not begun early: nothing could interrupt it.
                        if index + 1 in ahead and isinstance(found[index + 1].where, Path):
                            opened[index + 1] = thread.submit(self._load, found[index + 1])
                        profiled = self.recorder.profile(
                            model, self.recorder.metrics, save.progress.step or 0
                        )
                if entered:
                    entered.result()
                if profiled:
                    entered = thread.submit(add, save, profiled)
                else:
                    add(save, None)
            if entered:
                entered.result()

    def _ahead(self, found: Sequence[Save]) -> set[int]:
        """The index of the first readable save of each new step that follows another new one.

        One that follows a stored step may need a metric that links it to that.
        """
        firsts: dict[int, int] = {}
        for index, save in enumerate(found):
            if save.progress.step is not None and not save.trouble:
                firsts.setdefault(save.progress.step, index)
        stored = self.table.steps.keys()
        return {firsts[pair[1]] for pair in pairwise(sorted({*firsts, *stored})) if stored.isdisjoint(pair)}

    def _never_read(self, present: Sequence[Save]) -> list[_LeftOut]:
        """Checkpoints that an earlier look could not read, and that are gone."""
        known = {None, *self.table.steps, *(save.progress.step for save in present)}
        before = self.table.about.get("left_out", ())
        return [each | {"gone": True} for each in before if each["step"] not in known]

    def _add(self, save: Save, present: Sequence[Save], profiled: Profiled | None) -> str | None:
        """Why the checkpoint could not be read, if so."""
        number, table = save.progress.step, self.table
        if number is None:
            return save.trouble
        stored = table.steps.get(number)
        twins = (other.origin for other in present if other.progress.step == number)
        if stored and _is_older(save, stored) and stored.origin in twins:
            return save.trouble
        step = Step(number, save.name, save.origin, save.fingerprint, save.written)
        step.loss, step.learning_rate = save.progress.loss, save.progress.learning_rate
        trouble = save.trouble
        try:
            if not trouble:
                if not stored:
                    step.replaces = self._drop_abandoned(step, present)
                if profiled:
                    self.recorder.enter(step, profiled)
                else:
                    self.recorder.add(step, partial(self._load, save), partial(self._give_way, save, present))
        except _Outdated:
            pass
        except _TwoModels:
            raise
        except _UNREADABLE as error:
            trouble = explain(error, save.where)
        deleted = isinstance(save.where, Path) and not save.where.exists()
        return None if deleted else trouble

    def _drop_abandoned(self, new: Step, present: Sequence[Save]) -> str | None:
        """Later steps that were all saved before this one and are all gone are those of a path that the run left.

        It returns the name of the first, unless the whole run is a new one.
        """
        later = [step for number, step in sorted(self.table.steps.items()) if number > new.step]
        there = {(save.progress.step, save.fingerprint) for save in present}
        if not later or any(s.written >= new.written or (s.step, s.fingerprint) in there for s in later):
            return None
        self.table.drop([step.step for step in later])
        return later[0].name if self.table.steps else None

    def _load(self, save: Save) -> Model:
        model = self.recorder.run.load(save.where, self.recorder.name)
        if isinstance(save.where, Path) and model.source and model.source.fingerprint != save.fingerprint:
            raise TerrainError("it was changed while the run was being read; run again once it is written")
        return model

    def _give_way(self, save: Save, present: Sequence[Save], stored: Step) -> None:
        """The run has taken another path from here, so the later steps of the old one go, unless they exist."""
        if _is_older(save, stored):
            raise _Outdated
        patterns = {name_pattern(Path(name).name) for name in (save.name, stored.name)}
        if len(patterns - {None}) > 1 and any(other.origin == stored.origin for other in present):
            raise _TwoModels(
                f"{stored.name} and {save.name} are two models at step {stored.step}; list the files of one"
            )
        there = {other.progress.step for other in present}
        self.table.drop([step for step in self.table.steps if step > stored.step and step not in there])

    def result(self, ignore: Names, temporary: bool = False) -> Result:
        table, accepted = self.table, {"ignore": ignored_kinds(ignore)}
        return StoredRun(
            table.slot.path, accepted, reused=not self.wrote, displaced=table.displaced, temporary=temporary
        )
