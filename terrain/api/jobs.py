"""From tasks to stored results: reuse what is finished, resume what is not."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from terrain.api.options import Options
from terrain.files import digest
from terrain.model.loading import Model
from terrain.results.result import Result
from terrain.results.store import Slot
from terrain.results.table import from_lines, joined
from terrain.run.journal import Journal
from terrain.run.scheduling import run_tasks
from terrain.run.tasks import Task
from terrain.version import __version__


@dataclass
class Job:
    """One result to make. `record` is what the rows depend on; `details` only adds to the metadata."""

    id: str
    models: Sequence[Model]
    record: dict[str, Any]
    details: Callable[[], dict[str, Any]] = dict

    @cached_property
    def key(self) -> str:
        return digest(__version__, self.record, [(model.name, model.fingerprint) for model in self.models])

    def slot(self, out: Path) -> Slot:
        return Slot(out, [m.name for m in self.models], [m.origin for m in self.models], self.key)


def run_jobs(
    jobs: Sequence[Job], plan: Callable[[Collection[str]], Sequence[Task]], options: Options, title: str
) -> list[Result]:
    """`plan` gives the tasks for the jobs, by id, that have no stored result."""
    slots = {job.id: job.slot(Path(options.out)) for job in jobs} if options.out is not None else {}
    results = {id: result for id, slot in slots.items() if not options.force and (result := slot.stored())}
    if pending := [job for job in jobs if job.id not in results]:
        tasks = plan([job.id for job in pending])
        journal = None
        if slots:
            slots[pending[0].id].prepare()
            # Tasks are numbered, so the journal also depends on how the work was cut.
            cut = [[weight.key for weight in task.weights] for task in tasks]
            journal = Journal(slots[pending[0].id].work / digest([job.key for job in pending], cut))
            if options.force:
                journal.clear()
        lasting = all(model.source for job in pending for model in job.models)
        # Rows become Arrow's at once: as text, they would take several times the memory.
        parts, failed = {}, {}
        with options.pool() as pool:
            for index, rows in run_tasks(tasks, pool, journal if lasting else None, title):
                parts[index] = {id: from_lines(lines) for id, lines in rows.lines.items()}
                failed[index] = rows.failures
        for job in pending:
            failures = {f"adapter {n}": why for m in job.models for n, why in m.layout.failures.items()}
            for index in sorted(failed, reverse=True):
                failures |= failed[index].get(job.id, {})
            models = [model.record() for model in job.models]
            metadata = {**job.record, **job.details(), "models": models, "failures": failures, "key": job.key}
            table = joined([parts[i][job.id] for i in sorted(parts) if job.id in parts[i]], metadata)
            results[job.id] = slots[job.id].write(table) if slots else Result(table)
        if journal:
            journal.clear()
    return [results[job.id] for job in jobs]


def stored_unless_in_memory(options: Options, given: Collection[str], models: Sequence[Model]) -> Options:
    """A model in memory has no lasting identity, so its result is stored only where the caller says."""
    return options if "out" in given or all(model.source for model in models) else replace(options, out=None)
