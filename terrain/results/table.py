"""The result format: one long table, with a JSON document in the file's metadata."""

import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from terrain.aliases import Json
from terrain.errors import TerrainError, first_line
from terrain.files import atomic_path
from terrain.version import __version__

FORMAT_VERSION = 1
_MOST_CHUNKS = 256
_KEY = b"terrain"
_GROUP_ROWS = 2**13
_SIGNATURE = b"PAR1"
_COPIED_BYTES = 2**20  # at a time

SCHEMA = pa.schema(
    {
        **dict.fromkeys(["model", "tensor", "component", "stack"], pa.string()),
        "layer": pa.int32(),
        **dict.fromkeys(["kind", "role"], pa.string()),
        **dict.fromkeys(["expert", "head"], pa.int32()),
        **dict.fromkeys(["metric", "statistic"], pa.string()),
        "value": pa.float64(),
        "values": pa.list_(pa.float64()),
        **dict.fromkeys(["chance", "chance_sd"], pa.float64()),
        "beyond": pa.int8(),
        "note": pa.string(),
        "shape": pa.list_(pa.int64()),
        "dtype": pa.string(),
        **dict.fromkeys(["other_model", "other_tensor", "other_stack"], pa.string()),
        **dict.fromkeys(["other_layer", "other_head"], pa.int32()),
    }
)


def from_lines(lines: Sequence[str]) -> pa.Table:
    """Rows arrive as JSON lines: Arrow parses those quickly, and without importing pandas."""
    text = "\n".join(lines or ["{}"]).encode()
    return pyarrow.json.read_json(
        pa.BufferReader(text),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
        pyarrow.json.ParseOptions(explicit_schema=SCHEMA),
    ).slice(0, len(lines))


def joined(parts: Sequence[pa.Table], metadata: Mapping[str, object]) -> pa.Table:
    text = json.dumps(document(metadata))
    table = pa.concat_tables(parts or [from_lines([])]).replace_schema_metadata({_KEY: text})
    # Arrow walks the chunks to find a cell, and a large mixture has one for each task and metric.
    return table.combine_chunks() if table.column(0).num_chunks > _MOST_CHUNKS else table


def with_metadata(schema: pa.Schema, metadata: Mapping[str, object]) -> pa.Schema:
    return schema.with_metadata({_KEY: json.dumps(metadata)})


def document(metadata: Mapping[str, object]) -> Json:
    return {**metadata, "format_version": FORMAT_VERSION, "terrain": __version__}


def save(table: pa.Table, path: Path) -> None:
    starts = range(0, len(table), _GROUP_ROWS)
    save_groups((table.slice(start, _GROUP_ROWS) for start in starts), table.schema, path)


def save_groups(groups: Iterable[pa.Table], schema: pa.Schema, path: Path) -> None:
    """Each table becomes one row group, which can be read alone."""
    with _replacing(path) as file, _writer(file, schema) as writer:
        for group in groups:
            writer.write_table(group, row_group_size=len(group))


def append_groups(groups: Iterable[pa.Table], schema: pa.Schema, path: Path) -> None:
    """Add row groups to a file of the same columns, and give it the schema's metadata.

    Arrow cannot append, and encoding the stored groups again would take far longer than copying their bytes.
    So those are slipped in ahead of the new groups, and the writer's footer gives way to one that lists both.
    """
    with _replacing(path) as file, path.open("rb") as old:
        footers = [pq.read_metadata(old)]
        sink = pa.PythonFile(file, "w")  # it counts the bytes, which gives the new groups their offsets
        with _writer(sink, schema, footers) as writer:
            end = _seek_footer(old)
            old.seek(sink.tell())  # the writer has begun with the format's signature
            while chunk := old.read(min(_COPIED_BYTES, end - old.tell())):
                sink.write(chunk)
            for group in groups:
                writer.write_table(group, row_group_size=len(group))
        _seek_footer(file)
        file.truncate()
        # This writes a Parquet file that is all footer, and so starts with the signature too.
        pq.write_metadata(schema, footer := io.BytesIO(), footers)
        file.write(footer.getvalue().removeprefix(_SIGNATURE))


def _seek_footer(file: BinaryIO) -> int:
    """A Parquet file ends with its footer, four bytes of the footer's length, and the signature."""
    end = file.seek(-4 - len(_SIGNATURE), os.SEEK_END)
    return file.seek(end - int.from_bytes(file.read(4), "little"))


def _writer(
    file: BinaryIO, schema: pa.Schema, footers: list[pq.FileMetaData] | None = None
) -> pq.ParquetWriter:
    return pq.ParquetWriter(
        file, schema, compression="zstd", use_dictionary=_TEXT, metadata_collector=footers
    )


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    with atomic_path(path) as temporary, temporary.open("w+b") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_results(
    rows: Iterable[Mapping[str, object]], path: str | os.PathLike[str], metadata: Mapping[str, object]
) -> None:
    """Store a plugin's own rows as a result.

    Args:
        rows: Columns that they lack are null, and other keys become extra columns.
        path: The Parquet file, which is replaced in one step.
        metadata: Plain data, for `Result.metadata`.

    Example:
        terrain.write_results([{"metric": "loss", "value": 2.3}], "loss.parquet", {"command": "mine"})
    """
    cleaned = ({k: None if v != v else v for k, v in row.items()} for row in rows)
    save(joined([from_lines([json.dumps(row, allow_nan=False) for row in cleaned])], metadata), Path(path))


def metadata_of(schema: pa.Schema) -> Json:
    return json.loads(schema.metadata[_KEY])


def peek(path: Path) -> Json | None:
    """The metadata alone; None if the file is not a result."""
    try:
        with path.open("rb") as file:
            return metadata_of(pq.ParquetFile(file).schema_arrow)
    except OSError, ValueError, KeyError, TypeError:
        return None


def require_known_format(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise TerrainError(f"{path} has format version {version}; a newer terrain is needed to read it")


@contextmanager
def opening(path: Path) -> Iterator[None]:
    """Say in one line why a result cannot be read."""
    try:
        yield
    except FileNotFoundError as error:
        raise TerrainError(f"no such result: {path}") from error
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise TerrainError(
            f"{path} is not a result of terrain's, or is corrupt ({first_line(error)})"
        ) from error


def load(path: Path) -> pa.Table:
    with opening(path), path.open("rb") as file:
        table = pq.ParquetFile(file).read(use_threads=False)
        version = metadata_of(table.schema)["format_version"]
    require_known_format(path, version)
    if "other_layer" in table.column_names and "other_head" not in table.column_names:  # stored by 0.2.0
        place = table.column_names.index("other_layer") + 1
        table = table.add_column(place, SCHEMA.field("other_head"), pa.nulls(len(table), pa.int32()))
    return table


_TEXT = [column.name for column in SCHEMA if column.type == pa.string()]
