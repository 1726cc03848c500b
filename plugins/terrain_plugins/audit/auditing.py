"""Judge every claim, and compute the results that are missing."""

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import terrain
from terrain import TerrainError

from .claims import BATTERY, VERSUS, Model, load_paper
from .evidence import Evidence
from .judging import READINGS, Judgement, judge

PROFILES = Path("profiles")
BATTERY_FILE = Path("reports/fusion-battery.parquet")


@dataclass(frozen=True)
class Job:
    """A profile or a comparison that some claim needs."""

    models: Sequence[Model]
    folder: Path

    @property
    def command(self) -> str:
        verb = "compare" if len(self.models) > 1 else "profile"
        words = ["terrain", verb, *(model.argument for model in self.models)]
        words += ["--untrained"] if self.models[0].untrained else []
        return shlex.join(words + (["--out", str(self.folder)] if self.folder != PROFILES else []))

    @property
    def millions(self) -> float:
        return sum(model.millions for model in self.models)

    def run(self) -> None:
        first, *others = self.models
        if others:
            terrain.compare(first.argument, others[0].argument, out=self.folder)
        else:
            terrain.profile(first.argument, untrained=first.untrained, out=self.folder)


@dataclass(frozen=True)
class Audit:
    """`battery_command` is set where there is no battery; it needs the user's own data, so it is never run."""

    judgements: Sequence[Judgement]
    jobs: Sequence[Job]
    battery_command: str | None
    left_out: Sequence[str]

    @property
    def counts(self) -> dict[str, int]:
        return {reading: sum(j.reading == reading for j in self.judgements) for reading in READINGS}

    @property
    def commands(self) -> list[str]:
        return [*(job.command for job in self.jobs), *filter(None, [self.battery_command])]


def run_audit(
    profiles: str | os.PathLike[str] = PROFILES, battery: str | os.PathLike[str] = BATTERY_FILE
) -> Audit:
    """Read each claim against the results in a folder and the fusion battery's file. Nothing is computed."""
    folder, battery = Path(profiles), Path(battery)
    if folder.is_file():
        raise TerrainError(f"{folder} is a file; give the folder that holds the results")
    paper = load_paper()
    evidence = Evidence(paper.models, folder, battery)
    absent = {
        subject: None
        for claim in paper.claims
        for subject in claim.measure.on
        if not evidence.find(subject, claim.measure)
    }
    jobs = [Job([paper.models[name] for name in s.split(VERSUS)], folder) for s in absent if s != BATTERY]
    command = "terrain fusion battery CAPTIONS --images DIR --transfer CAPTIONS DIR --recipe paper"
    command += f" --out {shlex.quote(str(battery))}" if battery != BATTERY_FILE else ""
    return Audit(
        [judge(claim, evidence, paper.models) for claim in paper.claims],
        sorted(jobs, key=lambda job: job.millions),
        command if BATTERY in absent else None,
        evidence.left_out,
    )


def compute(jobs: Sequence[Job], tell: Callable[[str], None]) -> dict[str, str]:
    """Run the jobs, and return why some failed, by command. A failure does not stop the others."""
    failures: dict[str, str] = {}
    failed: set[str] = set()
    for job in jobs:
        if lacking := [model.name for model in job.models if model.name in failed]:
            failures[job.command] = f"it needs {' and '.join(lacking)}"
            tell(f"Not running {job.command}: {failures[job.command]}")
            continue
        tell(f"Running {job.command}")
        try:
            job.run()
        except (TerrainError, OSError, MemoryError) as error:
            failures[job.command] = str(error) or "out of memory"
            if len(job.models) == 1:
                failed.add(job.models[0].name)
            tell(f"  failed: {failures[job.command]}")
    return failures
