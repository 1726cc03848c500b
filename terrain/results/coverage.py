"""A result's rows by metric and kind of weight: which it has, a part of them, and two results as one."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import groupby

import pyarrow as pa

from terrain.aliases import Json
from terrain.model.sites import KINDS
from terrain.results.result import Result
from terrain.results.table import joined

Coverage = Mapping[str, Collection[str]]  # metric → the kinds of weight that it has measured


def coverage(result: Result) -> dict[str, set[str]]:
    return {name: set(result.only(name) or KINDS) for name in result.metadata["metrics"]}


def still_valid(result: Result, metrics: Mapping[str, Json]) -> dict[str, set[str]]:
    """The coverage of those of its metrics that finished, with the code and settings that `metrics` records."""
    stored, records = result.metadata["metrics"], json.loads(json.dumps(metrics))
    return {
        name: kinds
        for name, kinds in coverage(result).items()
        if name in records
        and all(
            stored[name].get(key) == records[name].get(key) for key in ("version", "settings", "precision")
        )
        and f"metric {name}" not in result.failures
    }


def rows_of(result: Result, wanted: Coverage) -> dict[str, pa.Table]:
    """Each wanted metric's rows of the wanted kinds."""
    table, covered, start = result.table, coverage(result), 0
    # A metric's rows stand together, so slices find them without a copy.
    slices: dict[str, list[pa.Table]] = defaultdict(lambda: [table.slice(0, 0)])
    for name, run in groupby(name for chunk in table["metric"].chunks for name in chunk.to_pylist()):
        length = sum(1 for _ in run)
        slices[name].append(table.slice(start, length))
        start += length

    def part(name: str, kinds: Collection[str]) -> pa.Table:
        rows = pa.concat_tables(slices[name])
        if covered.get(name, set()) <= set(kinds):
            return rows
        import pyarrow.compute as pc  # a tenth of a second, which most runs do without

        return rows.filter(pc.match_substring_regex(rows["kind"], f"^({'|'.join(kinds)})$"))

    return {name: part(name, kinds) for name, kinds in wanted.items() if kinds}


def as_only(kinds: Collection[str]) -> list[str] | None:
    """As the metadata has it: null stands for all."""
    return None if set(kinds) >= set(KINDS) else [kind for kind in KINDS if kind in kinds]


def merged(stored: Result, new: Result) -> tuple[pa.Table, bool]:
    """Two results of the same weights as one, and whether that drops or alters any of the stored rows."""
    had, has = coverage(stored), coverage(new)
    valid = still_valid(stored, new.metadata["metrics"])
    kept = {
        name: kinds - has[name] if name in valid else kinds
        for name, kinds in had.items()
        if name in valid or name not in has
    }
    replaced = {name: kinds - kept.get(name, set()) for name, kinds in had.items()}
    before, after = rows_of(stored, replaced), rows_of(new, replaced)
    lossy = any(not before[name].equals(after[name]) for name in before)

    records = stored.metadata["metrics"] | new.metadata["metrics"]
    covered = {name: kept.get(name, set()) | has.get(name, set()) for name in sorted(records)}
    partial = [kinds for kinds in covered.values() if as_only(kinds)]
    failures = {f"metric {name}" for name in had.keys() - has.keys()} & stored.failures.keys()
    metadata = {
        **new.metadata,
        "only": [kind for kind in KINDS if any(kind in kinds for kinds in partial)] or None,
        "metrics": {name: records[name] | {"only": as_only(kinds)} for name, kinds in covered.items()},
        "failures": {name: stored.failures[name] for name in failures} | new.failures,
    }
    parts = rows_of(stored, kept), rows_of(new, has)
    return joined([part[name] for name in covered for part in parts if name in part], metadata), lossy
