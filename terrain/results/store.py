"""Where a result goes, and when a stored one will do."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from terrain.errors import TerrainError
from terrain.files import digest
from terrain.results import table as tables
from terrain.results.result import Result

DEFAULT_FOLDER = "profiles"
Out = str | os.PathLike[str] | None


def names_a_file(out: Out) -> bool:
    return out is not None and Path(out).suffix.lower() == ".parquet"


@dataclass(frozen=True)
class Slot:
    """The place of one result. `origins` says whose it is, and `key` hashes all that its rows depend on."""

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
        return [model["origin"] for model in models] != list(self.origins)

    def stored(self) -> Result | None:
        """The finished result, if weights, settings and plugins are all unchanged."""
        path = self.path
        metadata = tables.peek(path)
        if not metadata or metadata.get("key") != self.key or metadata.get("failures"):
            return None
        try:
            return Result(tables.load(path), path, reused=True)
        except TerrainError:
            return None

    def prepare(self) -> None:
        """Fail now, and not after the work, if the result cannot be written."""
        if self.path.is_dir():
            raise TerrainError(f"{self.path} is a folder, so the result cannot be written there")
        self.work.mkdir(parents=True, exist_ok=True)
        (self.work / ".gitignore").write_text("*\n")

    def write(self, table: pa.Table) -> Result:
        from filelock import FileLock

        with FileLock(self.work / "lock"):  # so that two models of one name do not both find it free
            path = self.path
            tables.save(table, path)
        return Result(table, path)
