"""Tables as records of `image`, `caption` and perhaps `split`, whatever their headings and separator."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

# For each column, the headings that it goes by, in order of preference.
HEADINGS = {
    "image": ("image", "imagename", "imagepath", "filename", "filepath", "file"),
    "caption": ("caption", "captions", "comment", "text", "sentence"),
    "split": ("split",),
}
SEPARATORS = ",;\t|"
HEADER_SEARCH_LINES = 50
ONE_COLUMN = "\x1f"  # a separator that no text holds
Needed = tuple[str, ...]
PAIRS: Needed = ("image", "caption")
TEXTS: Needed = ("caption",)


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).casefold()


def find_columns(headings: Iterable[str], needed: Needed) -> dict[str, int]:
    """The position of each known column, or nothing if a needed one is lacking."""
    plain = [_plain(heading) for heading in headings]
    columns = {}
    for column, names in HEADINGS.items():
        if name := next((name for name in names if name in plain), None):
            if plain.count(name) > 1:
                raise ValueError(f"two columns are called '{name}': remove or rename one")
            columns[column] = plain.index(name)
    return columns if columns.keys() >= set(needed) else {}


def wording(needed: Needed) -> str:
    return "the columns 'image' and 'caption'" if needed == PAIRS else "a column 'text' or 'caption'"


def require_columns(headings: list[str], needed: Needed) -> dict[str, int]:
    if columns := find_columns(headings, needed):
        return columns
    raise ValueError(f"needs {wording(needed)}, but has: {', '.join(headings) or 'none'}")


def select_columns(record: Mapping[str, object], needed: Needed) -> dict[str, object]:
    values = list(record.values())
    return {column: values[position] for column, position in require_columns(list(record), needed).items()}


def find_header(text: str, needed: Needed) -> tuple[int, str] | None:
    """How many lines stand above the header, and the separator that makes it one."""
    lines = list(islice(io.StringIO(text), HEADER_SEARCH_LINES))
    for above, line in enumerate(lines):
        if separator := _separator(line, needed):
            # "Captions" alone is a title, if the next thing after it is a header too.
            following = next((n for n in range(above + 1, len(lines)) if _plain(lines[n])), above)
            if find_columns([line], needed) and (own := _separator(lines[following], needed)):
                return following, own
            return above, separator
    return None


def _separator(line: str, needed: Needed) -> str | None:
    present = [separator for separator in SEPARATORS if separator in line] or [ONE_COLUMN]
    return next((separator for separator in present if find_columns(line.split(separator), needed)), None)


def delimited_records(text: str, above: int, separator: str) -> Iterator[tuple[str, dict[str, object]]]:
    rows = _rows(text, above, separator)
    _, header = next(rows)
    columns = require_columns(header, TEXTS)
    width = max(position for position, heading in enumerate(header) if heading) + 1
    for place, cells in rows:
        # Cells under blank headings may be notes, or the rest of a caption: there is no telling.
        if any(cells[width:]):
            raise ValueError(
                f"{place} has more cells than the header: put quotes around a caption that holds {separator!r}"
            )
        if cells != header:  # files that were joined repeat it
            cells += [""] * (width - len(cells))
            yield place, {column: cells[position] for column, position in columns.items()}


def _rows(text: str, above: int, separator: str) -> Iterator[tuple[str, list[str]]]:
    lines = islice(io.StringIO(text), above, None)
    # Flickr30k's bar-separated table has a space before each caption, and means its quotes literally.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "|", strict=True)
    line = above + 1
    try:
        for cells in reader:
            yield f"line {line}", [cell.strip() for cell in cells]
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {line} has a stray quote ({error}): put the cell in quotes and double those inside it"
        ) from error
