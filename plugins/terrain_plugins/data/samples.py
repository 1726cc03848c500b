"""What `--data` stands for: a text file, a table of texts or captions, or a folder of pictures."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import terrain
from terrain import DataFiles, Sample, Samples

from . import splits, tables
from .captions import Caption, is_flickr, read_captions, tidy
from .files import blaming, file_hash, read_text
from .pairs import Example, gather
from .pictures import SUFFIXES, UNREADABLE, find_pictures, load_picture, why_unreadable

TABLES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")


@terrain.reader
def files(data: DataFiles) -> Samples:
    """Text files, caption tables and folders of pictures."""
    path = data.path
    if not path.exists():
        raise terrain.TerrainError(f"{path}: there is no such file or folder")
    if path.suffix.lower() in SUFFIXES and path.is_file():
        raise terrain.TerrainError(f"{path}: is one picture; give --data the folder of pictures")
    if path.is_dir():
        if data.images or data.split:
            raise terrain.TerrainError("--images and --split go with a caption file, and --data is a folder")
        return _folder(path)
    if data.images:
        if not data.images.is_dir():
            raise terrain.TerrainError(f"{data.images}: there is no such folder")
        captions, part = _test_part(read_captions(path), data)
        return _pictures(*gather(captions, data.images), part)
    captions, part = _test_part(_texts(path), data)
    return Samples([Sample(caption.text) for caption in captions if caption.text], part=part)


def _texts(path: Path) -> list[Caption]:
    """A table's text column, or else each line that is not empty."""
    if path.suffix.lower() in TABLES:
        return read_captions(path, tables.TEXTS)
    with blaming(path):
        text = read_text(path)
        # Prose can look like a header: "image, text, and sound".
        names_pictures = any(suffix in text[:65536].lower() for suffix in SUFFIXES)
        if is_flickr(text) or (names_pictures and tables.find_header(text, tables.PAIRS)):
            return read_captions(path, tables.TEXTS)
        # Files that were joined have a byte-order mark at each seam.
        lines = (tidy(line.removeprefix("\ufeff")) for line in text.split("\n"))
        if not (texts := [Caption("", line) for line in lines if line]):
            raise ValueError("holds no text")
        return texts


def _test_part(captions: list[Caption], data: DataFiles) -> tuple[list[Caption], str | None]:
    """The listed images, or the data's own test part; all of it, if it has none."""
    named = {caption.split for caption in captions} - {""}
    if not data.split and named and named.isdisjoint(splits.NAMES["test"]):
        return captions, None
    return splits.select(captions, data.path, "test", data.split) or (captions, None)


def _folder(folder: Path) -> Samples:
    examples: dict[str, Example] = {}
    skipped = {}
    for path in find_pictures(folder):
        name = path.relative_to(folder).as_posix()
        try:
            key = file_hash(path)
        except OSError as error:
            skipped[name] = why_unreadable(error)
        else:
            examples.setdefault(key, Example(name, path, key))
    if not examples and not skipped:
        raise terrain.TerrainError(f"{folder}: holds no pictures; for texts, name the file")
    return _pictures(list(examples.values()), skipped, None)


def _pictures(examples: Sequence[Example], skipped: dict[str, str], part: str | None) -> Samples:
    """Each with its first caption. All are tried now, so that two models are sure to see the same pairs."""
    samples = []
    for example in examples:
        load = partial(load_picture, example.path)
        try:
            load(1)
        except UNREADABLE as error:
            skipped[example.name] = why_unreadable(error)
        else:
            samples.append(Sample(next(iter(example.captions), None), load, example.key))
    if not samples:
        name, reason = next(iter(skipped.items()))
        raise terrain.TerrainError(f"none of the {len(skipped):,} images can be read ({name}: {reason})")
    return Samples(samples, skipped, part)
