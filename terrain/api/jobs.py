"""From tasks to stored results: reuse what is finished, resume what is not."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from terrain.aliases import Json
from terrain.api.options import Options
from terrain.files import digest, without_home
from terrain.model.loading import Model
from terrain.results.coverage import as_only, coverage, rows_of, still_valid
from terrain.results.result import Result
from terrain.results.store import Slot, covered_kinds, names_a_file
from terrain.results.table import from_lines, joined
from terrain.run.choice import Choices
from terrain.run.journal import Journal
from terrain.run.rows import Rows
from terrain.run.scheduling import run_tasks
from terrain.run.tasks import Task
from terrain.version import __version__

Kinds = Collection[str]
_DETAILS = ("layer_map", "layers_by", "unpaired", "reshaped", "checks", "fed", "alignment")
Plan = Callable[[Collection[str], Choices, Kinds], Sequence[Task]]


@dataclass
class Job:
    """One result to make. Its rows depend on `record`; `details` only adds to the metadata."""

    id: str
    models: Sequence[Model]
    record: Json
    details: Callable[[Kinds], Json] = lambda kinds: {}

    @cached_property
    def key(self) -> str:
        return digest(__version__, self.record, [(model.name, model.fingerprint) for model in self.models])

    def slot(self, out: Path) -> Slot:
        return Slot(out, [m.name for m in self.models], [m.origin for m in self.models], self.key)


@dataclass
class _Progress:
    """A job's rows so far: the stored ones that still hold, and those of each finished task."""

    job: Job
    stored: Result | None
    valid: Mapping[str, set[str]]
    parts: dict[int, dict[str, pa.Table]] = field(default_factory=dict)
    failures: dict[int, dict[str, str]] = field(default_factory=dict)
    devices: Counter[str] = field(default_factory=Counter)
    fell_back: Counter[str] = field(default_factory=Counter)

    def lacking(self, metrics: Choices, kinds: Kinds) -> dict[frozenset[str], tuple[str, ...]]:
        """The metrics that have yet to run, by the kinds that they lack."""
        groups: dict[frozenset[str], tuple[str, ...]] = defaultdict(tuple)
        for choice in metrics:
            if left := frozenset(kinds) - self.valid.get(choice.name, set()):
                groups[left] += (choice.name,)
        return groups

    def add(self, index: int, rows: Rows) -> None:
        # Rows become Arrow's at once: as text, they would take several times the memory.
        self.parts[index] = _by_metric(rows.lines.get(self.job.id, {}))
        self.failures[index] = rows.failures.get(self.job.id, {})
        self.devices[rows.device] += 1
        self.fell_back.update(filter(None, [rows.fell_back]))

    def details(self, kinds: Kinds) -> Json:
        if self.stored and covered_kinds(self.stored) == set(kinds):
            return {key: self.stored.metadata[key] for key in _DETAILS if key in self.stored.metadata}
        return self.job.details(kinds)

    def result(self, records: Mapping[str, Json], kinds: Kinds) -> Result:
        """Just the rows that were asked for, in order of metric."""
        job, stored, details = self.job, self.stored, self.details(kinds)
        failures = {
            f"adapter {n}": without_home(why) for m in job.models for n, why in m.layout.failures.items()
        }
        for index in sorted(self.failures, reverse=True):
            failures |= self.failures[index]
        computed = {"devices": self.devices, "fell_back": self.fell_back}
        if stored and not self.devices:
            computed = {key: stored.metadata[key] for key in computed}
        metadata = {
            **job.record,
            "only": as_only(kinds),
            "metrics": {name: record | {"only": as_only(kinds)} for name, record in records.items()},
            **details,
            "models": [model.record() for model in job.models],
            **computed,
            "failures": failures,
            "key": job.key,
        }
        reused = {name: have & set(kinds) for name, have in self.valid.items()}
        if stored and not self.parts and reused == coverage(stored):
            return Result(joined([stored.table], metadata))
        parts = [rows_of(stored, reused) if stored else {}, *(self.parts[i] for i in sorted(self.parts))]
        return Result(joined([part[name] for name in records for part in parts if name in part], metadata))


def run_jobs(jobs: Sequence[Job], metrics: Choices, plan: Plan, options: Options, title: str) -> list[Result]:
    """`plan` gives the tasks that run some metrics on some kinds of weight, for the jobs with those ids."""
    kinds, records = options.kinds(), {choice.name: choice.record() for choice in metrics}
    slots = {job.id: job.slot(Path(options.out)) for job in jobs} if options.out is not None else {}
    progress, work = {}, defaultdict(list)
    for job in jobs:
        stored = slots[job.id].stored() if slots and not options.force else None
        progress[job.id] = _Progress(job, stored, still_valid(stored, records) if stored else {})
        for left, names in progress[job.id].lacking(metrics, kinds).items():
            work[left, names].append(job.id)
    pending = {id: progress[id] for ids in work.values() for id in ids}
    models = [*{id(model): model for job in jobs for model in job.models}.values()]
    journal = None
    with _of_one_version(models):
        tasks = [
            task
            for (left, names), ids in work.items()
            for task in plan(ids, [choice for choice in metrics if choice.name in names], left)
        ]
        if slots and pending:
            slot = slots[next(iter(pending))]
            slot.prepare()
            # Tasks are numbered, so the journal also depends on how the work was cut.
            cut = [[[c.name for c in task.metrics], [w.key for w in task.weights]] for task in tasks]
            journal = Journal(slot.work / digest([each.job.key for each in pending.values()], records, cut))
            if options.force:
                journal.clear()
        if tasks:
            lasting = all(model.source for model in models)
            with options.pool(tasks if lasting else ()) as pool:
                for index, rows in run_tasks(tasks, pool, journal if lasting else None, title):
                    for job_id in rows.lines.keys() | rows.failures.keys():
                        pending[job_id].add(index, rows)
        results = {id: each.result(records, kinds) for id, each in progress.items()}
    for job_id, slot in slots.items():
        each, result = progress[job_id], results[job_id]
        # A file that the user names holds just what was asked for.
        to_cut = each.stored and names_a_file(slot.out) and coverage(each.stored) != coverage(result)
        if job_id in pending or to_cut:
            slot.prepare()
            results[job_id] = slot.write(result, each.details)
        else:
            results[job_id] = replace(result, path=slot.path, reused=True)
    if journal:
        journal.clear()
    return [results[job.id] for job in jobs]


@contextmanager
def _of_one_version(models: Sequence[Model]) -> Iterator[None]:
    """A file that was replaced meanwhile voids the rows, and is the real cause of any error."""
    try:
        yield
    finally:
        for model in models:
            if model.source:
                model.source.require_unchanged()


def _by_metric(lines: Mapping[str, list[str]]) -> dict[str, pa.Table]:
    table, start, parts = from_lines([line for own in lines.values() for line in own]), 0, {}
    for name, own in lines.items():
        parts[name] = table.slice(start, len(own))
        start += len(own)
    return parts


def stored_unless_in_memory(options: Options, given: Collection[str], models: Sequence[Model]) -> Options:
    """A model in memory has no lasting identity, so its result is stored only where the caller says."""
    return options if "out" in given or all(model.source for model in models) else replace(options, out=None)
