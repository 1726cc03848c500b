"""Caption files: COCO's JSON, Flickr's token files, and CSV, TSV, JSONL or Parquet tables."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq

import terrain

from . import tables
from .files import blaming, read_text

Records = Iterator[tuple[str, Mapping[str, object]]]
"""Where in the file each record stands, and its `image`, `caption` and `split`."""

FLICKR_LINE = re.compile(r"\s*(?P<image>[^\t]+?)#\d+(?:\s+(?P<caption>[^\t]*))?\s*")


@dataclass(frozen=True)
class Caption:
    image: str
    text: str
    split: str = ""


def tidy(text: str) -> str:
    """One spelling for the same words, without the half emoji of scraped text that stop a tokenizer."""
    return " ".join(unicodedata.normalize("NFC", text).encode(errors="ignore").decode().split())


def read_captions(path: Path, needed: tables.Needed = tables.PAIRS) -> list[Caption]:
    """Every caption in file order. An image that is named without a caption has an empty text.

    With `tables.TEXTS`, a caption needs no image.
    """
    with blaming(path):
        records = _records(path, needed)
        captions = [caption for place, record in records for caption in _captions(place, record, needed)]
    if not any(caption.text for caption in captions):
        raise terrain.TerrainError(f"{path}: holds no captions")
    return captions


def _records(path: Path, needed: tables.Needed) -> Records:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _parquet(path, needed)
    text = read_text(path)
    if suffix in (".jsonl", ".ndjson"):
        return _json_lines(text, needed)
    if suffix == ".json":
        return _coco(json.loads(text))
    header = tables.find_header(text, tables.PAIRS)
    if not header and not is_flickr(text):
        header = tables.find_header(text, needed)
    return tables.delimited_records(text, *header) if header else _flickr(text, needed)


def is_flickr(text: str) -> bool:
    """Whether it names pictures as a Flickr token file does, even if a spreadsheet has saved it otherwise."""
    return bool(re.search(r"\.(jpe?g|png)#\d+\b", text[:4096], re.IGNORECASE))


def _captions(place: str, record: Mapping[str, object], needed: tables.Needed) -> Iterator[Caption]:
    image, given = record.get("image") or "", record["caption"]
    if "image" not in needed and not isinstance(image, str):
        image = ""
    texts = [text or "" for text in (given if isinstance(given, list) and given else [given])]
    if not isinstance(image, str):
        raise ValueError(f"{place}: the image must be a file name, not {type(image).__name__}")
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"{place}: the caption must be text or a list of texts")
    split = unicodedata.normalize("NFKC", tidy(str(record.get("split") or ""))).strip(". ").casefold()
    for text in map(tidy, map(str, texts)):
        if image.strip() or "image" not in needed:
            yield Caption(image.strip(), text, split)
        elif text:
            raise ValueError(f"{place} has a caption but no image: name the image on every row")


def _parquet(path: Path, needed: tables.Needed) -> Records:
    file = pq.ParquetFile(path)
    names = file.schema_arrow.names
    wanted = [names[position] for position in tables.require_columns(names, needed).values()]
    records = (record for batch in file.iter_batches(1024, columns=wanted) for record in batch.to_pylist())
    for number, record in enumerate(records, 1):
        yield f"row {number}", tables.select_columns(record, needed)


def _json_lines(text: str, needed: tables.Needed) -> Records:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            if not isinstance(record, dict):
                raise ValueError("each line must be one JSON object")
            yield f"line {number}", tables.select_columns(record, needed)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON: {error.msg}") from error
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from error


def _coco(document: terrain.JsonValue) -> Records:
    try:
        names = {str(image["id"]): image["file_name"] for image in document["images"]}
        notes = [(str(note["image_id"]), note["caption"]) for note in document["annotations"]]
    except (KeyError, TypeError) as error:
        raise ValueError(
            "is not COCO's caption format, which has 'images' (id, file_name) and 'annotations' "
            "(image_id, caption); for one record a line, name the file .jsonl"
        ) from error
    for number, (image, caption) in enumerate(notes, 1):
        if image not in names:
            raise ValueError(f"annotation {number} is for image {image}, which 'images' does not list")
        yield f"annotation {number}", {"image": names[image], "caption": caption}


def _flickr(text: str, needed: tables.Needed) -> Records:
    started = False
    for number, line in enumerate(text.split("\n"), 1):
        if match := FLICKR_LINE.fullmatch(line):
            started = True
            yield f"line {number}", match.groupdict()
        elif started and line.strip():
            raise ValueError(f"line {number} is not of the form 'picture.jpg#0<tab>caption'")
    if not started:
        raise ValueError(
            f"has no header with {tables.wording(needed)} (separated by commas, semicolons, tabs "
            "or bars, in UTF-8), and its lines are not Flickr's 'picture.jpg#0<tab>caption'"
        )
