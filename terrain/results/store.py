"""Where a result goes, and when a stored one will do."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from terrain.aliases import Json
from terrain.errors import TerrainError
from terrain.files import atomic_path, digest
from terrain.results import table as tables
from terrain.results.coverage import coverage, merged
from terrain.results.result import Result
from terrain.sources.source import local_origin

DEFAULT_FOLDER = "profiles"
EARLIER = "earlier"
Out = str | os.PathLike[str] | None


def names_a_file(out: Out) -> bool:
    return out is not None and Path(out).suffix.lower() == ".parquet"


@dataclass(frozen=True)
class Slot:
    """The place of one result. `origins` says whose it is, and `key` hashes the weights that it measures."""

    out: Path
    names: Sequence[str]
    origins: Sequence[str]
    key: str

    @property
    def work(self) -> Path:
        """For journals and the lock: beside the results, so on the disk that the user chose."""
        return (self.out.parent if names_a_file(self.out) else self.out) / ".terrain"

    @property
    def path(self) -> Path:
        """`<name>.parquet`, with a hash added if that file belongs to another model."""
        if names_a_file(self.out):
            return self.out
        stem = "--".join(re.sub(r"[^\w.@+-]+", "-", name).strip(".-")[:60] or "model" for name in self.names)
        plain, hashed = (self.out / f"{stem}{tag}.parquet" for tag in ("", f"-{digest(self.origins)[:8]}"))
        if hashed.exists() or (plain.exists() and self._foreign(plain)):
            return hashed
        return plain

    def _foreign(self, path: Path) -> bool:
        models = (tables.peek(path) or {}).get("models", ())
        return [_without_path(model["origin"]) for model in models] != list(self.origins)

    def stored(self) -> Result | None:
        """The result that is there, whatever its metrics, if it is of these very weights."""
        path = self.path
        if (tables.peek(path) or {}).get("key") != self.key:
            return None
        try:
            return Result(tables.load(path), path)
        except TerrainError:
            return None

    def prepare(self) -> None:
        """Fail now, and not after the work, if the result cannot be written."""
        if self.path.is_dir():
            raise TerrainError(f"{self.path} is a folder, so the result cannot be written there")
        self.work.mkdir(parents=True, exist_ok=True)
        (self.work / ".gitignore").write_text("*\n")

    def locked(self) -> AbstractContextManager[object]:
        """So that two models of one name do not both find it free, and two runs both add their rows."""
        from filelock import FileLock

        return FileLock(self.work / "lock")

    def write(self, result: Result, details: Callable[[Collection[str]], Json]) -> Result:
        """Add its rows to those of the same weights. A file that would lose any is first kept in `earlier/`.

        `details` gives the metadata that depends on which kinds of weight the file covers.
        """
        with self.locked():
            path, table, displaced = self.path, result.table, None
            if not names_a_file(self.out) and path.exists():
                lossy = True
                if stored := self.stored():
                    table, lossy = merged(stored, result)
                    whole = Result(table)
                    table = tables.joined([table], whole.metadata | details(covered_kinds(whole)))
                displaced = keep_earlier(path) if lossy else None
            tables.save(table, path)
        return replace(result, path=path, displaced=displaced)


def covered_kinds(result: Result) -> frozenset[str]:
    return frozenset().union(*coverage(result).values())


def keep_earlier(path: Path) -> Path:
    """Copy a result that is about to lose rows into `earlier/`, and say where."""
    with path.open("rb") as file:
        tag = hashlib.file_digest(file, "sha256").hexdigest()[:8]
    kept = path.parent / EARLIER / f"{path.stem}-{tag}.parquet"
    with atomic_path(kept) as temporary:
        shutil.copy2(path, temporary)
    return kept


def _without_path(origin: str) -> str:
    """Results of 0.2.0 hold a local model's full path, where later ones hold its digest."""
    path = re.sub(r"(#[^/\\]*)?( untrained)?$", "", origin, count=1)
    return local_origin(path) + origin.removeprefix(path) if os.path.isabs(path) else origin
