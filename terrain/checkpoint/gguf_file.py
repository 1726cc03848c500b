"""GGUF files, through the `gguf` package."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from terrain import limits
from terrain.checkpoint.tensors import Checkpoint, FileTensor, Floats, Tensor, read_bytes
from terrain.errors import TerrainError, first_line

_PLAIN = {
    Type.F64: "float64",
    Type.F32: "float32",
    Type.F16: "float16",
    Type.BF16: "bfloat16",
    Type.I8: "int8",
    Type.I16: "int16",
    Type.I32: "int32",
    Type.I64: "int64",
}


@dataclass(frozen=True, eq=False)
class BlockTensor(Tensor):
    """Blocks of integer codes with their scales."""

    path: Path
    offset: int
    length: int

    def read(self, rows: slice = slice(None)) -> Floats:
        if len(self.shape) == 1:
            return self._decode(0, self.length)[rows]
        start, shape = self.span(rows)
        row = self.length // self.shape[0]
        return self._decode(start * row, shape[0] * row).reshape(shape)

    def _decode(self, start: int, count: int) -> Floats:
        with np.errstate(invalid="ignore", over="ignore"):
            return gguf.dequantize(read_bytes(self.path, self.offset + start, count), Type[self.dtype])

    @property
    def roundoff(self) -> float:
        """Half a step of the codes, which span about five times the values' rms."""
        values, size = gguf.GGML_QUANT_SIZES[Type[self.dtype]]
        return min(2.5 * 2.0 ** -(8 * size // values), 0.5)


class _Reader(gguf.GGUFReader):
    """Steps over lists. The package spends seconds on a vocabulary, and loops on a corrupt length."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        end = orig_offs + 12
        limits.check("the length of a list in its header", count, limits.HEADER_BYTES // 8)
        if kind == gguf.GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", data, end)[0]
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[gguf.GGUFValueType(kind)]).itemsize
        return end - orig_offs, [], [], [gguf.GGUFValueType.ARRAY]


def open_gguf(path: Path) -> Checkpoint:
    try:
        with path.open("rb") as file:
            counts = struct.unpack("<8xQQ", file.read(24))
        limits.check("the number of entries in its header", max(counts), limits.TENSORS)
        reader = _Reader(path)
        fields = reader.fields.items()
        header = {key: f.contents() for key, f in fields if f.types[0] != gguf.GGUFValueType.ARRAY}
    except Exception as error:  # the package checks little, so a damaged file can raise anything
        raise TerrainError(
            f"{path} is cut short or corrupt ({first_line(error)}); download it again"
        ) from error
    if header.get("general.type") == "adapter":
        raise TerrainError(f"{path} is a LoRA in GGUF format, which terrain does not read; use its PEFT file")
    family = header.get("general.architecture")
    config = {key.removeprefix(f"{family}.").replace(".", "_"): value for key, value in header.items()}
    checkpoint = Checkpoint({}, {"gguf": config})
    for entry in reader.tensors:
        shape, offset = tuple(int(n) for n in reversed(entry.shape)), int(entry.data_offset)
        if dtype := _PLAIN.get(entry.tensor_type):
            checkpoint.tensors[entry.name] = FileTensor(shape, dtype, path, offset)
        elif entry.tensor_type in gguf.quants._type_traits:
            checkpoint.tensors[entry.name] = BlockTensor(
                shape, entry.tensor_type.name, path, offset, entry.n_bytes
            )
        else:
            raise TerrainError(
                f"{path}: {entry.name} is quantised as {entry.tensor_type.name}, which is not read"
            )
    return checkpoint
