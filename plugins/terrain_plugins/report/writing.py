"""Choose a report's format and place, and write it."""

import os
from pathlib import Path

import terrain
from terrain import TerrainError

from .inputs import Given, Tell, gather
from .naming import anchors, report_stem
from .page import html
from .plaintext import csv_table, markdown
from .sections import section
from .zoo import Zoo, overview

FORMATS = ("html", "md", "csv")
SUFFIXES = {".html": "html", ".htm": "html", ".md": "md", ".markdown": "md", ".csv": "csv"}
FOLDER = Path("reports")


def write_report(
    *results: Given,
    out: str | os.PathLike[str] | None = None,
    format: str | None = None,
    on_skip: Tell = lambda message: None,
) -> Path:
    """Write one report, as `terrain report` does.

    Args:
        results: `Result` objects, files, folders, or names in `profiles/`. By default, all of that folder.
        out: A file or a folder, by default `reports/`.
        format: "html", "md" or "csv", by default as `out` ends.
        on_skip: Is told of each file in a folder that is not a result, and of each page that is not whole.

    Returns:
        The report's path.

    Example:
        write_report("t5-small", "bert-large", out="two.html")
    """
    target = FOLDER if out is None else Path(out).expanduser()
    is_folder = out is None or target.is_dir() or os.fspath(out).endswith(("/", os.sep))
    form = _format(None if is_folder else target, format)
    chosen = gather(results, on_skip)
    if is_folder:
        target /= f"{report_stem(results, [*chosen.values()])}.{form}"
    if target.is_dir():
        raise TerrainError(f"{target} is a folder, so the report cannot be written there")
    if target.resolve() in {result.path.resolve() for result in chosen.values() if result.path}:
        raise TerrainError(f"{target} is one of the results; write the report to another file")
    content = _content(chosen, form, on_skip).encode(errors="backslashreplace")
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


def _content(results: Zoo, form: str, on_skip: Tell) -> str:
    if form == "csv":
        return csv_table(results)
    sections = [section(label, result) for label, result in results.items()]
    for each in sections:
        if each.trouble:
            on_skip(f"{each.label}: {each.trouble}")
    together = overview(results) if len(results) > 1 else None
    if form == "md":
        return markdown(sections, together)
    return html(dict(zip(anchors([*results.values()]), sections, strict=True)), together)
