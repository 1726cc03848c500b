"""The two containers that `torch.save` writes: where the pickle is, and where each storage's bytes are."""

import struct
import zipfile
from dataclasses import dataclass, field
from typing import NamedTuple

from terrain import File, Span, TerrainError
from terrain_plugins.formats._files import Inflated
from terrain_plugins.formats._unpickling import Shell, Unpickled, unpickle

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LOCAL_HEADER = struct.Struct("<4s22xHH")
# The types of the storage classes, such as torch.FloatStorage.
_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt32": "int32",
}


class Storage(NamedTuple):
    """The bytes that some tensors are views of."""

    span: Span
    dtype: str


@dataclass
class Archive:
    """A file's pickle, and the storage that each of its references stands for."""

    content: Unpickled
    storages: dict[Shell, Storage] = field(default_factory=dict)
    big_endian: bool = False
    has_constants: bool = False  # TorchScript keeps some tensors with its code


def open_archive(file: File) -> Archive:
    """Read a zip file, a file from before PyTorch 1.6, or a plain pickle."""
    return _open_zip(file) if file.read_header(0, 2) == b"PK" else _open_legacy(file)


def width(dtype: str) -> int:
    """The bytes of one value."""
    bits = "".join(filter(str.isdigit, dtype.partition("_")[0]))
    return max(int(bits or 8) // 8, 1)


def _dtype(storage_class: Shell) -> str:
    return _STORAGES.get(storage_class.name.rpartition(".")[2].removesuffix("Storage"), "uint8")


def _open_zip(file: File) -> Archive:
    stored: list[Shell] = []
    with file.open() as stream, zipfile.ZipFile(stream) as zipped:
        names = [name for name in zipped.namelist() if name.rpartition("/")[2] == "data.pkl"]
        if not names:
            raise TerrainError(f"{file} {_other_zip(zipped.namelist())}")
        top = min(names, key=len).removesuffix("data.pkl")
        entries = {e.filename.removeprefix(top): e for e in zipped.infolist() if e.filename.startswith(top)}
        with zipped.open(entries["data.pkl"]) as pickled:
            archive = Archive(unpickle(pickled, stored))
            pickled.read(1)  # its checksum is verified at its end
        if "byteorder" in entries:
            with zipped.open(entries["byteorder"]) as order:
                archive.big_endian = order.read(3) == b"big"
    archive.has_constants = any(e.file_size and name.startswith("constants/") for name, e in entries.items())
    data = {name.removeprefix("data/"): entry for name, entry in entries.items() if name.startswith("data/")}
    size = file.size
    if any(not 0 <= entry.header_offset <= size - _LOCAL_HEADER.size for entry in data.values()):
        raise file.corrupt("an entry lies outside it")
    headers = file.read_many([(entry.header_offset, _LOCAL_HEADER.size) for entry in data.values()])
    spans = {
        key: _entry_span(file, size, entry, header.tobytes())
        for (key, entry), header in zip(data.items(), headers, strict=True)
    }
    for reference in stored:
        _, storage_class, key, *_ = reference.arguments[0]
        if not isinstance(key, str) or key not in spans:
            raise file.corrupt("the values of a tensor are missing")
        archive.storages[reference] = Storage(spans[key], _dtype(storage_class))
    return archive


def _entry_span(file: File, size: int, entry: zipfile.ZipInfo, local_header: bytes) -> Span:
    """Only an entry's own header says where its data start, since zip tools pad it as they like."""
    magic, name_length, extra_length = _LOCAL_HEADER.unpack(local_header)
    start = entry.header_offset + _LOCAL_HEADER.size + name_length + extra_length
    if magic != b"PK\x03\x04" or start + entry.compress_size > size:
        raise file.corrupt(f"{entry.filename} is not where its directory says")
    if entry.compress_type == zipfile.ZIP_STORED:
        return Span(file, start, entry.compress_size)
    if entry.compress_type != zipfile.ZIP_DEFLATED:
        raise TerrainError(f"{file} was zipped again by a method other than deflate; use the original file")
    return Span(Inflated(file, start, entry.file_size, entry.compress_size), 0, entry.file_size)


def _other_zip(names: list[str]) -> str:
    if any(name.endswith(".npy") for name in names):
        return "is a NumPy archive, which is not read; pass numpy.load's dict to safetensors.numpy.save_file"
    if "model.weights.h5" in names:
        return "is a Keras model, which is not read; export it to ONNX"
    return "is a zip archive and not a PyTorch file; unpack it"


def _open_legacy(file: File) -> Archive:
    """Five pickles, and then each storage as its length and its values."""
    stored: list[Shell] = []
    with file.open() as stream:
        first = unpickle(stream)
        if not isinstance(first, int) or first != _LEGACY_MAGIC:
            return Archive(first)
        _version, _system = unpickle(stream), unpickle(stream)
        archive = Archive(unpickle(stream, stored))
        keys, position = unpickle(stream), stream.tell()
    # The other references are to the source code of a pickled module's classes.
    references = {shell: shell.arguments[0][1:] for shell in stored if shell.arguments[0][0] == "storage"}
    lengths = {}
    for storage_class, key, _, count, *_ in references.values():
        if not (isinstance(key, str) and isinstance(count, int) and count >= 0):
            raise file.corrupt("a storage has no name or no length")
        lengths[key] = count * width(_dtype(storage_class))
    starts = {}
    for key in keys:
        if not isinstance(key, str) or key in starts:
            raise file.corrupt("its list of storages is damaged")
        starts[key] = position + 8
        position += 8 + lengths[key]
    if position != file.size:
        raise file.corrupt(f"it has {file.size:,} bytes, and its pickle describes {position:,}")
    for shell, (storage_class, key, _, _, *view) in references.items():
        dtype = _dtype(storage_class)
        skipped = abs(view[0][1]) * width(dtype) if view and view[0] else 0  # PyTorch 0.3's views of storages
        archive.storages[shell] = Storage(Span(file, starts[key] + skipped, lengths[key] - skipped), dtype)
    return archive
