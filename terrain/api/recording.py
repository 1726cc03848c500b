"""Add one checkpoint to a run's table: its profile, what `check` says of it, and its motion."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from terrain.api.checking import check_metrics
from terrain.api.options import Options
from terrain.api.profiling import profile_loaded
from terrain.errors import TerrainError
from terrain.files import digest
from terrain.measure import PROFILE_SCOPES
from terrain.model.loading import Model
from terrain.results.coverage import as_only
from terrain.results.readings import conclude
from terrain.results.result import RUN, Result
from terrain.results.store import Slot
from terrain.results.table import joined
from terrain.run.choice import Choice, Choices
from terrain.tracking import motion
from terrain.tracking.imprints import IMPRINT, Imprints
from terrain.tracking.motion import MOTION, Past, Version
from terrain.tracking.store import RunTable, Step, stepped

_RANKS = ("spectrum", "probed_rank")  # either shows a collapse


def tracked_metrics(run: Options, usual: bool) -> list[Choice]:
    """Those that the findings rest on, and those that are asked for or else, if `usual`, those of a profile."""
    needed = [*(choice.name for choice in check_metrics("tensor")), "logit_scale"]
    defaults = replace(run, settings={}).choose_metrics(PROFILE_SCOPES, "run") if usual else []
    asked = run.metrics or [choice.name for choice in defaults]

    def chosen(*more: str) -> list[Choice]:
        return replace(run, metrics=[needed, more, asked]).choose_metrics(PROFILE_SCOPES, "run")  # type: ignore[list-item]

    return chosen() if any(choice.name in _RANKS for choice in chosen()) else chosen("probed_rank")


class Profiled(NamedTuple):
    """A checkpoint's profile, which also has the rows of its imprints."""

    model: Model
    metrics: Choices
    result: Result


class Recorder:
    """One run's table, and what to measure for it. Call its methods inside `table.locked()`, one at a time.

    A run that is measured in part, by kind or layer, has a table of its own.
    """

    def __init__(
        self, name: str, origin: str, suffix: str, out: Path, run: Options, metrics: Choices
    ) -> None:
        view = None if run.view == "stored" else run.view
        parts = [run.subfolder, run.component, *(as_only(run.kinds()) or ()), view]
        parts.append(run.layers and f"layers-{run.layers}")
        selection = "".join(f"-{part}" for part in parts if part)
        self.name, self.origin = name + selection, origin + selection
        self.run, self.metrics = replace(run, out=None), metrics
        self.table = RunTable(Slot(out, [self.name, suffix], [self.origin], ""))
        self.digests = {choice.name: self._digest(choice) for choice in metrics}

    def _digest(self, choice: Choice) -> str:
        return digest(choice.record(), self.run.seed, self.run.heads, bool(self.run.adapter))

    def add(self, step: Step, load: Callable[[], Model], may_replace: Callable[[Step], None]) -> bool:
        """Measure what the table lacks of a checkpoint, and say whether there was anything.

        `may_replace` is given the stored step if that has other weights, and raises to refuse.
        """
        table, stored = self.table, self.table.steps.get(step.step)
        if stored is None:
            self.enter(step, self.profile(load(), self._linked(step.step), step.step))
            return True
        weights, model = stored.weights, None
        if stored.fingerprint != step.fingerprint or self._needs_imprints(step.step):
            model = load()
            weights = self._keep_imprints(self.profile(model, [], step.step)).digest
        if weights != stored.weights:
            may_replace(stored)
            if step.step == min(table.steps):  # the whole run is a new one
                table.drop(list(table.steps))
            else:
                table.keep([step.step])
                step.replaces = stored.name
            self.enter(step, self.profile(model or load(), self._linked(step.step), step.step))
            return True
        known = {name: value for name, value in vars(step).items() if value}
        table.steps[step.step] = step = replace(stored, **known)
        if lacking := [c for c in self.metrics if stored.metrics.get(c.name) != self.digests[c.name]]:
            if any(choice.name in stored.metrics for choice in lacking):
                table.keep([step.step])
            self.enter(
                replace(step), self.profile(model or load(), lacking, step.step), table.rows(step.step)
            )
        return bool(lacking)

    def _linked(self, step: int) -> Choices:
        """The metrics, with the rank of the step before if they have another: a collapse may lie between."""
        before = max((number for number in self.table.steps if number < step), default=None)
        ranks = [name for name in _RANKS if before is not None and name in self.table.steps[before].metrics]
        if not ranks or any(name in self.digests for name in ranks):
            return self.metrics
        link = replace(self.run, metrics=ranks[-1], settings={}).choose_metrics(PROFILE_SCOPES, "run")
        return [*self.metrics, *link]

    def _needs_imprints(self, step: int) -> bool:
        """They are lost, and the next checkpoint will be compared with them."""
        steps = sorted(self.table.steps)
        return step in (steps[0], *steps[-2:]) and not self.table.has_imprints(step)

    def profile(self, model: Model, metrics: Choices, step: int) -> Profiled:
        """It leaves the table alone, and so may run beside the other methods."""
        model.require_values()
        title = f"{self.name}, step {step:,}" if model.source else ""  # a trainer draws bars of its own
        return Profiled(model, metrics, profile_loaded(model, [*metrics, IMPRINT], self.run, title))

    def _keep_imprints(self, profiled: Profiled) -> Imprints:
        model, _, result = profiled
        if cause := result.failures.get(f"metric {IMPRINT.name}"):
            raise TerrainError(f"its weights could not be summed: {cause}")
        imprints = Imprints.from_rows(result.table.filter(pc.field("metric") == IMPRINT.name))
        if not (imprints.weights or model.layout.faults):
            raise TerrainError(f"it has no {' or '.join(self.run.kinds())} weights")
        self.table.add_imprints(imprints)
        return imprints

    def enter(self, step: Step, profiled: Profiled, stored: pa.Table | None = None) -> None:
        """Put a step into the table. `stored` has the rows of the same weights, which the profile adds to."""
        self.refresh(before=step.step)
        (model, metrics, result), imprints = profiled, self._keep_imprints(profiled)
        names, found = [choice.name for choice in metrics], conclude(result)
        done = {c.name: self._digest(c) for c in metrics if f"metric {c.name}" not in result.failures}
        step.weights, step.metrics = imprints.digest, step.metrics | done
        step.failures, step.tied = result.failures | found.failures, sorted(model.layout.tied)
        if found.checked or stored is None:
            step.findings = [asdict(finding) for finding in found.findings]
            step.notices = [asdict(notice) for notice in found.notices]
        self._describe(profiled, step.step)
        fresh = stepped(result.table.filter(pc.field("metric") != IMPRINT.name), step.step)
        others = ~pc.field("metric").isin(names)
        rest = self._motion(step, imprints) if stored is None else stored.filter(others)
        self.table.put(step, pa.concat_tables([fresh, rest]))
        self.table.thin_imprints()

    def _describe(self, profiled: Profiled, step: int) -> None:
        """The run's model is described as its last checkpoint is."""
        about, result = self.table.about, profiled.result
        records = {choice.name: choice.record() for choice in (*self.metrics, *profiled.metrics)}
        metrics = about.get("metrics", {}) | records | {MOTION: motion.RECORD}
        about |= {"command": RUN, "title": f"{self.name} over time", "seed": self.run.seed}
        about |= {"only": result.metadata["only"], "metrics": metrics}
        if step >= max(self.table.steps, default=step):
            about["models"] = [result.metadata["models"][0] | {"origin": self.origin}]

    def refresh(self, before: float = math.inf) -> None:
        """Measure the motion again of steps before which a checkpoint has been added or replaced."""
        for number, history in list(self._histories()):
            step = self.table.steps[number]
            if number < before and step.history != history and (imprints := self.table.imprints(number)):
                self.table.keep([number])
                step = replace(step)
                others = self.table.rows(number).filter(pc.field("metric") != MOTION)
                self.table.put(step, pa.concat_tables([others, self._motion(step, imprints)]))

    def _histories(self, steps: dict[int, Step] | None = None) -> Iterator[tuple[int, str]]:
        """For each step, a digest of the weights of all before it."""
        history = ""
        for number, step in sorted((steps or self.table.steps).items()):
            yield number, history
            history = digest(history, number, step.weights)

    def _motion(self, step: Step, imprints: Imprints) -> pa.Table:
        table, now = self.table, Version(step.step, imprints)
        earlier = [number for number in sorted(table.steps) if number < step.step]
        versions = (Version(n, found) for n in earlier[::-1] if (found := table.imprints(n)))
        previous, second_last = next(versions, None), next(versions, None)
        start = table.imprints(earlier[0]) if earlier else None
        walked = {}
        if previous:
            distances = table.rows(previous.step).filter(pc.field("statistic") == "distance")
            rows = Result(joined([distances], {}))
            walked = {row.address: row.chance for row in rows.rows(MOTION, "distance")}
        absent = (
            "the earlier checkpoint and its imprints are gone" if earlier else "it is the first checkpoint"
        )
        first = Version(earlier[0], start) if start else None
        past = Past(first, previous, second_last, walked, absent)
        step.history = dict(self._histories(table.steps | {step.step: step}))[step.step]
        # Two tensors count as tied for as long as they are equal, as when both are zero or NaN.
        tied = {*step.tied, *table.steps[previous.step].tied} if previous else set()
        mismatches = motion.mismatches(now, previous) if previous else ()
        step.mismatches = [asdict(found) for found in mismatches if found.tensor not in tied]
        older = chain(filter(None, [second_last]), versions)
        return stepped(motion.motion_rows(now, past, older, self.name), step.step)
