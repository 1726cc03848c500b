"""A run's one table, which grows a step at a time and is never held whole while it does."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from filelock import FileLock

from terrain.aliases import Json
from terrain.errors import TerrainError
from terrain.files import digest
from terrain.results import table as tables
from terrain.results.result import RUN, Result
from terrain.results.store import Slot, keep_earlier, names_a_file
from terrain.tracking.imprints import Imprints

SCHEMA = pa.schema([("step", pa.int64()), *tables.SCHEMA, ("other_step", pa.int64())])
_MOST_IMPRINTS = 16
_LATEST = 4  # steps that thinning spares


@dataclass
class Step:
    """What the metadata says of one checkpoint.

    `weights` is the digest of its imprints, and `history` that of all before it when its motion was measured.
    `metrics` has a digest of each one's code and settings. `findings` and `notices` are those of `check`, and
    `mismatches` those against the checkpoint before. `replaces` names an earlier save of the same step.
    """

    step: int
    name: str
    origin: str
    fingerprint: str
    written: float
    loss: float | None = None
    learning_rate: float | None = None
    weights: str = ""
    history: str = ""
    metrics: dict[str, str] = field(default_factory=dict)
    findings: list[Json] = field(default_factory=list)
    notices: list[Json] = field(default_factory=list)
    mismatches: list[Json] = field(default_factory=list)
    tied: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    replaces: str | None = None


class RunTable:
    """The file has a row group for each step. A new step waits in a file of its own until `write` is called.

    Use it only inside `locked`, which reads what another process may have added.
    """

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        # A folder's own name stays out of it, so that the folder can be renamed with its imprints.
        file = slot.out.name if names_a_file(slot.out) else ""
        self.work = slot.work / f"run-{digest(slot.origins, file)[:16]}"
        self.steps: dict[int, Step] = {}
        self.about: Json = {}  # the rest of the metadata
        self.displaced: Path | None = None
        self._waiting: dict[int, Path] = {}
        self._file: pq.ParquetFile | None = None
        self._groups: dict[int, list[int]] = {}
        self._stored: Json | None = None
        self._kept: set[int] = set()

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.slot.prepare()
        self.work.mkdir(exist_ok=True)
        with FileLock(self.work / "lock"):
            try:
                self._open()
                self.about = dict(self._stored or {})
                self.steps = {step["step"]: Step(**step) for step in self.about.pop("steps", ())}
                for path in sorted(self.work.glob("*.parquet"), key=lambda path: int(path.stem)):
                    if part := tables.peek(path):
                        step = Step(**part.pop("steps")[0])
                        self.steps[step.step], self._waiting[step.step], self.about = step, path, part
                yield
            finally:
                self._close()
                self._waiting, self._kept = {}, set()

    def _open(self) -> None:
        path = self.slot.path
        stored = tables.peek(path) or {}
        origins = [model.get("origin") for model in stored.get("models", ())]
        self._stored = stored if stored.get("command") == RUN and origins == self.slot.origins else None
        if self._stored:
            tables.require_known_format(path, stored["format_version"])
            self._file = pq.ParquetFile(path.open("rb"))
            with tables.opening(path):
                self._groups = _groups_by_step(self._file)

    def _close(self) -> None:
        if self._file:
            self._file.close(force=True)
        self._file, self._groups = None, {}

    @property
    def waiting(self) -> int:
        """How many steps the file lacks."""
        return len(self._waiting)

    def rows(self, step: int) -> pa.Table:
        if step in self._waiting:
            return stepped(tables.load(self._waiting[step]), step)
        if not self._file or step not in self._groups:
            return SCHEMA.empty_table()
        try:
            rows = self._file.read_row_groups(self._groups[step], use_threads=False)
        except (OSError, ValueError) as error:
            raise TerrainError(f"{self.slot.path} is corrupt; move it away to start anew") from error
        own = pc.equal(rows["step"], step)
        return stepped(rows if pc.all(own).as_py() else rows.filter(own), step)

    def put(self, step: Step, rows: pa.Table) -> None:
        """Add a step, or replace its rows. Call `keep` first if that loses any."""
        path = self.work / f"{step.step}.parquet"
        tables.save(tables.joined([rows], self.about | {"steps": [vars(step)]}), path)
        self.steps[step.step], self._waiting[step.step] = step, path
        self._kept.discard(step.step)

    def keep(self, steps: Collection[int]) -> None:
        """See that `earlier/` has a file with the present rows of these steps."""
        if not self._kept >= set(steps):
            self.write()
            self.displaced, self._kept = keep_earlier(self.slot.path), set(self.steps)

    def drop(self, steps: Collection[int]) -> None:
        if steps:
            self.keep(steps)
            self.steps = {number: step for number, step in self.steps.items() if number not in steps}
            self.write()

    def metadata(self) -> Json:
        steps = [self.steps[number] for number in sorted(self.steps)]
        failures = {plugin: why for step in steps[::-1] for plugin, why in step.failures.items()}
        return tables.document(self.about | {"failures": failures, "steps": [vars(step) for step in steps]})

    def write(self) -> bool:
        """Bring the file up to date, and say whether it was not."""
        metadata = self.metadata()
        if not self._waiting and digest(metadata) == digest(self._stored):
            return False

        schema, appending = tables.with_metadata(SCHEMA, metadata), self._only_grows()
        new = [step for step in sorted(self.steps) if step in self._waiting or not appending]

        def groups() -> Iterator[pa.Table]:
            yield from filter(len, map(self.rows, new))
            self._close()  # or Windows would not let the file be replaced

        with self.slot.locked():
            path = self.slot.path
            if path.exists() and not self._stored:
                self.displaced = keep_earlier(path)
            (tables.append_groups if appending else tables.save_groups)(groups(), schema, path)
        for part in self._waiting.values():
            part.unlink()
        self._waiting = {}
        self._open()
        return True

    def _only_grows(self) -> bool:
        """Whether all of the file's rows stay, and the new steps come after them."""
        if not (self._file and self._groups and self._file.schema_arrow.equals(SCHEMA)):
            return False
        return self._groups.keys() <= self.steps.keys() and all(
            step > max(self._groups) for step in self._waiting
        )

    def result(self, parts: Sequence[pa.Table], **more: object) -> Result:
        """These rows, with the metadata of the whole run."""
        table = tables.joined(parts or [SCHEMA.empty_table()], self.metadata() | more)
        return Result(table, self.slot.path, displaced=self.displaced)

    # Imprints are kept beside the table, for the first step, the latest ones and a few between.

    def has_imprints(self, step: int) -> bool:
        return self._imprints_path(self.steps[step].weights).exists()

    def imprints(self, step: int) -> Imprints | None:
        try:
            return Imprints.load(self._imprints_path(self.steps[step].weights))
        except OSError, ValueError:
            return None

    def add_imprints(self, imprints: Imprints) -> None:
        imprints.save(self._imprints_path(imprints.digest))

    def thin_imprints(self) -> None:
        kept = thinned([step for step in sorted(self.steps) if self.has_imprints(step)], _MOST_IMPRINTS)
        wanted = {self.steps[step].weights for step in kept}
        for path in self.work.glob("*.imprints"):
            if path.stem not in wanted:
                path.unlink()

    def _imprints_path(self, weights: str) -> Path:
        return self.work / f"{weights}.imprints"


def _groups_by_step(file: pq.ParquetFile) -> dict[int, list[int]]:
    """A step has one row group to itself, unless another program has saved the table again."""
    groups: dict[int, list[int]] = {}
    column = file.schema.names.index("step")
    for index in range(file.num_row_groups):
        bounds = file.metadata.row_group(index).column(column).statistics
        if bounds and bounds.has_min_max and bounds.min == bounds.max:
            steps = [bounds.min]
        else:
            steps = file.read_row_group(index, ["step"], use_threads=False)["step"].unique().to_pylist()
        for step in steps:
            groups.setdefault(step, []).append(index)
    return groups


def thinned(steps: Sequence[int], most: int) -> list[int]:
    """The first, the latest few, and between them steps that lie further apart the older they are."""
    kept = list(steps)

    def gap_for_its_age(index: int) -> float:
        return (kept[index + 1] - kept[index - 1]) / (kept[-1] - kept[index - 1])

    while len(kept) > most:
        del kept[min(range(1, len(kept) - _LATEST), key=gap_for_its_age)]
    return kept


def stepped(rows: pa.Table, step: int) -> pa.Table:
    """Rows with the columns of a run's table."""
    have = {"step": pa.repeat(step, len(rows))} | dict(zip(rows.column_names, rows.columns, strict=True))
    columns = [have.get(column.name, pa.nulls(len(rows), column.type)) for column in SCHEMA]
    return pa.Table.from_arrays(columns, schema=SCHEMA)
