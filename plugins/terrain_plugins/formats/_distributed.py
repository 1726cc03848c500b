"""The folder that `torch.distributed.checkpoint` writes: a pickled index, and each chunk as a saved tensor."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from terrain import Checkpoint, File, Floats, Span, Tensor, TerrainError, unnest
from terrain_plugins.formats._files import Window
from terrain_plugins.formats._mosaic import Mosaic
from terrain_plugins.formats._torch_objects import Objects
from terrain_plugins.formats._unpickling import Entries, Shell, unpickle

Corner = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Chunk(Tensor):
    """A saved tensor inside a file. Its own header waits until it is read, since a run may have millions."""

    place: Span

    def read(self, rows: slice = slice(None)) -> Floats:
        return self._open().read(rows)

    def read_stored(self, rows: slice = slice(None)) -> np.ndarray:
        return self._open().read_stored(rows)

    def spans(self) -> Iterator[Span]:
        yield self.place

    def _open(self) -> Tensor:
        file = Window(*self.place)
        with file.parsing():
            objects = Objects(file)
            tensor = objects.tensor(objects.archive.content)
        if tensor is None or (tensor.shape, tensor.dtype) != (self.shape, self.dtype):
            raise file.corrupt("a chunk is not what .metadata says")
        return tensor


def read_distributed(index: File, files: Mapping[str, File]) -> Checkpoint:
    """Join the chunks of each tensor, and nest the tensors as they were in the state that was saved."""
    with index.open() as stream:
        metadata = unpickle(stream).state
    places = _places(index, metadata["storage_data"], files)
    paths = metadata.get("planner_data") or {}
    state: Entries = {}
    for key, entry in metadata["state_dict_metadata"].items():
        *outer, last = (name if isinstance(name, str) else f"{name:d}" for name in paths.get(key, [key]))
        inner = state
        for name in outer:
            inner = inner.setdefault(name, {})
        is_tensor = entry.name.endswith("TensorStorageMetadata")
        inner[last] = _tensor(index, key, entry.state, places) if is_tensor else None
    return unnest(state)


def _places(
    index: File, data: dict[Shell, Shell], files: Mapping[str, File]
) -> dict[tuple[str, Corner], Span]:
    places, sizes = {}, {name: file.size for name, file in files.items()}
    for chunk, place in data.items():
        name, start, length = (place.state[field] for field in ("relative_path", "offset", "length"))
        if not isinstance(name, str) or not isinstance(chunk.state["fqn"], str):
            raise index.corrupt("a chunk has no name")
        if name not in files:
            raise TerrainError(f"{index} needs {name}, which is missing; copy the files of every rank")
        if place.state.get("transform_descriptors"):
            raise TerrainError(f"{index} has compressed chunks; convert it with torch's dcp_to_torch_save")
        if not (type(start) is type(length) is int and 0 <= start <= start + length <= sizes[name]):
            raise files[name].corrupt("a chunk lies past its end")
        if offset := chunk.state.get("offset"):
            places[chunk.state["fqn"], _counts(offset)] = Span(files[name], start, length)
    return places


def _tensor(index: File, key: str, entry: Entries, places: dict[tuple[str, Corner], Span]) -> Tensor:
    properties = entry["properties"].state
    torch_type = properties["dtype"] if isinstance(properties, dict) else properties[0]
    dtype = torch_type.name.removeprefix("torch.")
    chunks = [(_counts(chunk.state["offsets"]), _counts(chunk.state["sizes"])) for chunk in entry["chunks"]]
    filled = [(corner, shape) for corner, shape in chunks if all(shape)]
    pieces = tuple(Chunk(shape, dtype, places[key, corner]) for corner, shape in filled)
    tensor = Mosaic(_counts(entry["size"]), dtype, pieces, tuple(corner for corner, _ in filled))
    if not tensor.is_whole or any(piece.size > piece.place.length for piece in pieces):
        raise index.corrupt(f"the chunks of {key} do not make up the tensor")
    return tensor


def _counts(size: Shell) -> Corner:
    """The numbers of a `torch.Size`."""
    counts = tuple(size.arguments[0][:64])
    if not all(type(n) is int and 0 <= n < 2**48 for n in counts):
        raise ValueError("a shape is not made of counts")
    return counts
