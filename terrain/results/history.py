"""One statistic of a run's table, as an array of steps by weights."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from terrain.model.sites import Address
from terrain.results.result import Result, Row, StoredRun

Indices = NDArray[np.int64]
Key = tuple[str, str]  # a metric, and one of its statistics
_PLACE = ["metric", "statistic", *Address._fields, "head", "other_tensor", "other_head"]
_FIGURES = ["value", "chance", "other_step"]


@dataclass(frozen=True, eq=False)
class History:
    """Each array has a line for each of `steps` and a column for each of `rows`. NaN is null or absent.

    Attributes:
        steps: Those of the whole table, ascending.
        rows: The last row of each weight, or of each head.
        latest: A result of just those rows, for `shape` and `values`.
        values, chances, other_steps: The columns `value`, `chance` and `other_step`.

    Example:
        last_step = dict(zip((row.tensor for row in speed.rows), speed.values[-1]))
    """

    steps: NDArray[np.int64]
    rows: list[Row]
    latest: Result
    values: NDArray[np.float64]
    chances: NDArray[np.float64]
    other_steps: NDArray[np.float64]


def history(result: Result, metric: str, statistic: str) -> History:
    """Follow a statistic through the result of `track`.

    Args:
        result: A table with a `step`.
        metric, statistic: Their names, as in the table.

    Returns:
        Its values and their chance levels, as arrays of steps by weights.

    Example:
        >>> speed = terrain.history(terrain.track("runs/small"), "motion", "speed")
        >>> speed.rows[speed.values[-1].argmax()].tensor
    """
    return histories(result, [(metric, statistic)])[metric, statistic]


def histories(result: Result, keys: Collection[Key]) -> dict[Key, History]:
    """Follow several statistics, in one pass over a run's table and without holding it.

    Args:
        result: A table with a `step`.
        keys: Each statistic's metric and name.

    Returns:
        What `history` gives for each.

    Example:
        >>> terrain.histories(terrain.track("runs/small"), [("motion", "speed"), ("health", "rms")])
    """
    pieces = _Pieces(result)
    steps = np.unique(np.concatenate([np.zeros(0, np.int64), *pieces.steps]))
    series = {key: _Series(len(steps)) for key in keys}
    places, found = None, {}
    for index in range(len(pieces.steps)):
        piece = pieces.read(index, [*_PLACE, *_FIGURES, "step"])
        # One step mostly has the same rows as the last.
        if places is None or not places.equals(piece.select(_PLACE)):
            places = piece.select(_PLACE)
            found = {key: series[key].locate(places, key) for key in keys}
        lines = np.searchsorted(steps, piece["step"].to_numpy())
        figures = np.array([piece[name].to_numpy() for name in _FIGURES], np.float64)
        for key, (positions, columns) in found.items():
            series[key].cells[:, lines[positions], columns] = figures[:, positions]
            series[key].last[columns] = np.column_stack([np.full_like(positions, index), positions])
    latest = {key: Result(pieces.take(each.last)) for key, each in series.items()}
    return {key: History(steps, latest[key].rows(*key), latest[key], *series[key].cells) for key in keys}


class _Series:
    """A history while it is read. `last` has the piece and the position of each column's last row."""

    def __init__(self, steps: int) -> None:
        self.columns: dict[tuple[object, ...], int] = {}
        self.cells = np.zeros((len(_FIGURES), steps, 0))
        self.last = np.zeros((0, 2), np.int64)

    def locate(self, places: pa.Table, key: Key) -> tuple[Indices, Indices]:
        """The positions of the statistic's rows, and the column of each. A new weight gets a new column."""
        import pyarrow.compute as pc  # a profile's summary does without this import

        own = pc.and_(pc.equal(places["metric"], key[0]), pc.equal(places["statistic"], key[1]))
        positions = np.flatnonzero(own.to_numpy())
        rows = zip(*places.take(positions).to_pydict().values(), strict=True)
        columns = [self.columns.setdefault(place, len(self.columns)) for place in rows]
        if new := len(self.columns) - len(self.last):
            self.cells = np.pad(self.cells, [(0, 0), (0, 0), (0, new)], constant_values=np.nan)
            self.last = np.pad(self.last, [(0, new), (0, 0)])
        return positions, np.array(columns, np.int64)


class _Pieces:
    """A table as its file's row groups, or as its chunks in memory. `steps` has those of each piece."""

    def __init__(self, result: Result) -> None:
        self.result = result
        if isinstance(result, StoredRun):
            self.schema, count = result.schema, result.groups
        else:
            self.batches = [batch for batch in result.table.to_batches() if len(batch)]
            self.schema, count = result.table.schema, len(self.batches)
        self.steps = [np.unique(self.read(index, ["step"])["step"].to_numpy()) for index in range(count)]

    def read(self, index: int, columns: Sequence[str] | None = None) -> pa.Table:
        if isinstance(self.result, StoredRun):
            return self.result.read([index], columns)
        return pa.Table.from_batches([self.batches[index].select(columns or self.schema.names)])

    def take(self, rows: Indices) -> pa.Table:
        """Whole rows, each named by its piece and its position there."""
        parts = [
            self.read(index).take(rows[rows[:, 0] == index, 1]) for index in np.unique(rows[:, 0]).tolist()
        ]
        by_piece = np.argsort(rows[:, 0], kind="stable")
        return self.joined(parts).take(np.argsort(by_piece))

    def joined(self, parts: Sequence[pa.Table]) -> pa.Table:
        return pa.concat_tables(parts or [self.schema.empty_table()]).replace_schema_metadata(
            self.schema.metadata
        )


def at_step(result: Result, step: int | None = None) -> Result:
    """Take one step out of a run.

    Args:
        result: Of `track`. One without steps is returned as it is.
        step: By default, the last.

    Returns:
        A result of just that step's rows.

    Example:
        >>> terrain.at_step(terrain.track("runs/small"), 300).rows("spectrum", "alpha")
    """
    if not isinstance(result, StoredRun) and "step" not in result.table.column_names:
        return result
    import pyarrow.compute as pc

    pieces = _Pieces(result)
    if step is None:
        step = max((steps[-1] for steps in pieces.steps), default=0)
    holding = [pieces.read(index) for index, steps in enumerate(pieces.steps) if step in steps]
    return Result(pieces.joined([piece.filter(pc.equal(piece["step"], step)) for piece in holding]))
