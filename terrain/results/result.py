"""A finished profile, comparison or check."""

from __future__ import annotations  # or `inspect.signature` fails on the names under TYPE_CHECKING

import os
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from terrain.aliases import Json, JsonValue
from terrain.errors import TerrainError
from terrain.measure import Statistic
from terrain.model.sites import Address
from terrain.results import table as tables

if TYPE_CHECKING:
    import pandas

    from terrain.results.readings import Finding

FOLDER = "read"  # the command in the metadata of several results that were read as one
RUN = "track"  # the command in the metadata of a training run


class Row(NamedTuple):
    """One row of the table, less the metric, the statistic and the lists. `position` is its index.

    `skewed` says that its statistic is summarised by a median.

    Example:
        [row.layer for row in result.rows("spectrum", "alpha") if row.beyond == -1]
    """

    position: int
    tensor: str
    component: str | None
    stack: str | None
    kind: str
    layer: int | None
    role: str
    expert: int | None
    head: int | None
    value: float | None
    chance: float | None
    chance_sd: float | None
    beyond: int | None
    note: str | None
    other_tensor: str | None
    other_layer: int | None
    model: str | None = None
    other_model: str | None = None
    other_stack: str | None = None
    other_head: int | None = None
    skewed: bool = False

    @property
    def address(self) -> Address:
        """Where its weight stands in the model."""
        return Address(self.component, self.stack, self.kind, self.layer, self.role, self.expert)


@dataclass(frozen=True, eq=False)
class Result:
    """A finished run: one long table, and what the file says about it.

    Attributes:
        table: The rows, in Arrow. `frame()` gives them in pandas.
        path: Its file, which may hold more metrics than were asked for; None if it was not stored.
        reused: Whether nothing had to be computed.
        displaced: Where the file's earlier version was kept, if this one would have lost rows of it.

    Example:
        result = terrain.read("profiles/t5-small.parquet")
        result.rows("spectrum", "alpha")[0].value
    """

    table: pa.Table
    path: Path | None = None
    reused: bool = False
    displaced: Path | None = None

    def frame(self) -> pandas.DataFrame:
        """The rows as a pandas frame. Integer columns stay integers, though they have nulls."""
        import pandas

        return self.table.to_pandas(
            types_mapper={pa.int32(): pandas.Int32Dtype(), pa.int8(): pandas.Int8Dtype()}.get
        )

    @cached_property
    def metadata(self) -> Json:
        """What the file says about the run: its command, models and metrics."""
        return tables.metadata_of(self.table.schema)

    @property
    def name(self) -> str:
        """That of its model, `a vs b`, or a lineage's title."""
        if self.metadata.get("command") == "lineage" and "title" in self.metadata:
            return self.metadata["title"]
        if self.metadata.get("command") == FOLDER:
            return f"of {len(self.metadata['results'])} files"
        return " vs ".join(model["name"] for model in self.metadata.get("models", ())[:2])

    @property
    def is_comparison(self) -> bool:
        """Whether `compare` made it."""
        return self.metadata.get("command") == "compare"

    @property
    def failures(self) -> dict[str, str]:
        """The plugins that failed, and how. The other plugins' rows are all there."""
        return self.metadata.get("failures", {})

    @property
    def findings(self) -> list[Finding]:
        """What is broken, by every reading. It raises if one of them failed, since then nobody knows."""
        from terrain.results.readings import findings_of

        return findings_of(self)

    def only(self, metric: str) -> list[str] | None:
        """The kinds of weight that a metric was run on; None for all of them."""
        return self.metadata["metrics"].get(metric, {}).get("only", self.metadata.get("only"))

    @cached_property
    def statistics(self) -> dict[tuple[str, str], Statistic]:
        """By metric and name, as declared when the result was made: reading it needs no plugin."""
        declared = self.metadata.get("metrics", {}).items()
        return {(m, name): Statistic(**s) for m, about in declared for name, s in about["statistics"].items()}

    def rows(self, metric: str, statistic: str) -> list[Row]:
        """The rows of one statistic, without the cost of importing pandas."""
        return self._rows.get((metric, statistic), [])

    def values(self, row: Row) -> list[float]:
        """A row's `values` column."""
        return self.table["values"][row.position].as_py() or []

    def array(self, row: Row) -> np.ndarray:
        """The same as a read-only array, without a copy. A null becomes NaN."""
        values = self.table["values"][row.position].values
        if values and values.null_count:
            return np.array(values.to_pylist(), np.float64)
        return np.from_dlpack(values) if values else np.zeros(0)

    def shape(self, row: Row) -> list[int]:
        """That of the row's weight."""
        return self._shapes[row.position].as_py()

    @cached_property
    def _shapes(self) -> pa.ChunkedArray:
        return self.table["shape"]

    @cached_property
    def _rows(self) -> dict[tuple[str, str], list[Row]]:
        rows = defaultdict(list)
        positions, names = count(), ["metric", "statistic", *Row._fields[1:-1]]
        skewed = {key for key, statistic in self.statistics.items() if statistic.is_skewed}
        for batch in self.table.select(names).to_batches(2**12):
            metrics, statistics, *columns = map(_cells, batch.columns)
            keys = list(zip(metrics, statistics, strict=True))
            cells = zip(islice(positions, len(keys)), *columns, map(skewed.__contains__, keys), strict=True)
            for key, row in zip(keys, map(Row._make, cells), strict=True):
                rows[key].append(row)
        return rows

    def __repr__(self) -> str:
        return f"<Result {self.name}: {self.table.num_rows:,} rows" + (
            f" in {self.path}>" if self.path else ">"
        )


class StoredRun(Result):
    """A run's table grows with each checkpoint, so it stays in its file until `table` is asked for.

    The file is held open, and so the rows stay the same when a later checkpoint replaces it. `more` adds to the
    metadata, and a `temporary` file gives the result no `path`.
    """

    def __init__(
        self,
        file: Path,
        more: Mapping[str, object] | None = None,
        *,
        reused: bool = False,
        displaced: Path | None = None,
        temporary: bool = False,
    ) -> None:
        with tables.opening(file):
            # Windows cannot replace a file that is open.
            source = pa.BufferReader(file.read_bytes()) if os.name == "nt" else pa.OSFile(os.fsencode(file))
            self._parquet, self._file = pq.ParquetFile(source), file
            metadata = tables.metadata_of(self._parquet.schema_arrow)
            tables.require_known_format(file, metadata["format_version"])
        self.schema = tables.with_metadata(self._parquet.schema_arrow, metadata | dict(more or {}))
        self.groups: int = self._parquet.num_row_groups
        path, displaced = (None, None) if temporary else (file, displaced)
        vars(self).update(path=path, reused=reused, displaced=displaced)  # the fields are frozen

    @cached_property
    def metadata(self) -> Json:
        return tables.metadata_of(self.schema)

    @cached_property
    def table(self) -> pa.Table:
        return self.read(range(self.groups)).replace_schema_metadata(self.schema.metadata)

    def read(self, groups: Sequence[int], columns: Sequence[str] | None = None) -> pa.Table:
        """Some of the file's row groups."""
        with tables.opening(self._file):
            return self._parquet.read_row_groups(groups, columns, use_threads=False)

    def __repr__(self) -> str:
        place = f" in {self.path}" if self.path else ""
        return f"<Result {self.name}: {self._parquet.metadata.num_rows:,} rows{place}>"

    def __reduce__(self) -> tuple[object, ...]:
        return Result, (self.table, self.path, self.reused, self.displaced)


def _cells(column: pa.Array) -> list[JsonValue]:
    """Names repeat in thousands of rows, and are held once. Many columns are null throughout."""
    if column.null_count == len(column):
        return [None] * len(column)
    cells = column.to_pylist()
    return [cell and sys.intern(cell) for cell in cells] if column.type == pa.string() else cells


def read(path: str | os.PathLike[str]) -> Result:
    """Open a stored result, or all those in a folder as one table.

    Args:
        path: A `.parquet` file, or a folder such as `profiles`. Its subfolders are not read.

    Returns:
        A result. That of a folder has every file's rows, which `model` and `other_model` tell apart. It draws no
        conclusions, and its `metadata["results"]` has each file's own metadata by name.

    Example:
        >>> terrain.read("profiles").frame().groupby(["model", "statistic"])["value"].mean()
    """
    if not (path := Path(path)).is_dir():
        is_run = (tables.peek(path) or {}).get("command") == RUN
        return StoredRun(path) if is_run else Result(tables.load(path), path)
    files = sorted(
        file for file in path.glob("*.parquet") if file.is_file() and not file.name.startswith(".")
    )
    if not files:
        raise TerrainError(f"there are no results in {path}")
    parts = [read(file) for file in files]
    metadata = {
        "command": FOLDER,
        "results": {file.name: part.metadata for file, part in zip(files, parts, strict=True)},
        "metrics": {
            name: about for part in parts for name, about in part.metadata.get("metrics", {}).items()
        },
        "failures": {f"{name} of {part.name}": why for part in parts for name, why in part.failures.items()},
    }
    table = pa.concat_tables([part.table for part in parts], promote_options="permissive")
    return Result(tables.joined([table], metadata), path)
