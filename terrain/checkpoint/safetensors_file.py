"""The safetensors format. The library validates the file; ranges of rows are then read directly."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from terrain import limits
from terrain.checkpoint.tensors import Checkpoint, FileTensor
from terrain.errors import TerrainError, first_line

_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def open_safetensors(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        limits.check(f"the size of the header of {path}", length, limits.HEADER_BYTES)
        text = file.read(length)
    limits.check(f"the number of tensors in {path}", text.count(b'"data_offsets"'), limits.TENSORS)
    try:
        with safe_open(path, "np"):
            header = json.loads(text)
    except (SafetensorError, ValueError, RecursionError) as error:
        cause = first_line(error).removeprefix("Error while deserializing header: ")
        raise TerrainError(f"{path} is cut short or corrupt ({cause}); download or save it again") from error
    return from_header(path, header, 8 + length)


def from_header(path: Path, header: dict[str, Any], start: int = 0) -> Checkpoint:
    metadata = header.pop("__metadata__", None)
    checkpoint = Checkpoint({}, {"file_metadata": metadata} if metadata else {})
    for key, entry in header.items():
        if not isinstance(entry, dict) or not isinstance(entry["dtype"], str):
            raise TerrainError(f"{path} is corrupt: its header does not describe {key}")
        dtype = _DTYPES.get(entry["dtype"], entry["dtype"].lower())
        checkpoint.tensors[key] = FileTensor(
            tuple(entry["shape"]), dtype, path, start + entry["data_offsets"][0]
        )
    return checkpoint
