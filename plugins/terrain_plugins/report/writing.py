"""Choose a report's format and place, and write it."""

import os
import re
from pathlib import Path

import terrain
from terrain import Result, TerrainError

from .inputs import Given, Tell, gather
from .page import html
from .plaintext import csv_table, markdown

FORMATS = {"html": html, "md": markdown, "csv": csv_table}
SUFFIXES = {".html": "html", ".htm": "html", ".md": "md", ".markdown": "md", ".csv": "csv"}
FOLDER = Path("reports")


def write_report(
    *results: Given,
    out: str | os.PathLike[str] | None = None,
    format: str | None = None,
    on_skip: Tell = lambda message: None,
) -> Path:
    """Write one report of results, files, folders or names in `profiles/`, and return its path.

    `out` is a file or a folder. `on_skip` is told of each file in a folder that is not a result.
    """
    target = FOLDER if out is None else Path(out).expanduser()
    is_folder = out is None or target.is_dir() or os.fspath(out).endswith(("/", os.sep))
    form = _format(None if is_folder else target, format)
    chosen = gather(results, on_skip)
    if is_folder:
        target /= f"{_stem([*chosen.values()])}.{form}"
    if target.is_dir():
        raise TerrainError(f"{target} is a folder, so the report cannot be written there")
    if target.resolve() in {result.path.resolve() for result in chosen.values() if result.path}:
        raise TerrainError(f"{target} is one of the results; write the report to another file")
    content = FORMATS[form](chosen).encode(errors="backslashreplace")
    try:
        with terrain.atomic_path(target) as temporary:
            temporary.write_bytes(content)
    except OSError as error:
        raise TerrainError(f"cannot write {target}: {error.strerror}") from error
    return target


def _format(file: Path | None, asked: str | None) -> str:
    if asked is not None and asked not in FORMATS:
        raise TerrainError(f"unknown format {asked!r}. Choose from: {', '.join(FORMATS)}")
    if file is None:
        return asked or "html"
    implied = SUFFIXES.get(file.suffix.lower())
    if file.suffix.lower() == ".parquet":
        raise TerrainError(f"{file} is named like a result; a report ends in .html, .md or .csv")
    if asked and implied and asked != implied:
        raise TerrainError(f"the format is {asked}, but {file} ends in {file.suffix}")
    if not (form := asked or implied):
        raise TerrainError(f"{file} does not end in .html, .md or .csv; rename it, or give --format")
    return form


def _stem(results: list[Result]) -> str:
    if len(results) > 1:
        return "zoo"
    only = results[0]
    return only.path.stem if only.path else re.sub(r"[^\w.@+-]+", "-", only.name).strip(".-")[:120] or "model"
