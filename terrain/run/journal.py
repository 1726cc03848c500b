"""The rows of finished tasks, kept until the result is written, so that a broken run can go on."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import orjson

from terrain.files import atomic_path
from terrain.run.rows import Rows


@dataclass(frozen=True)
class Journal:
    """A file for each task, in a folder named after everything that the rows depend on."""

    folder: Path

    def load(self, task: int) -> Rows | None:
        try:
            return Rows(*orjson.loads((self.folder / f"{task}.json").read_bytes()))
        except OSError, ValueError:  # not done yet, or lost in a power cut
            return None

    def save(self, task: int, rows: Rows) -> None:
        # A twin of this run may finish, and clear the folder, at any moment.
        with suppress(FileNotFoundError), atomic_path(self.folder / f"{task}.json") as path:
            path.write_bytes(orjson.dumps([rows.lines, rows.device, rows.fell_back]))

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
