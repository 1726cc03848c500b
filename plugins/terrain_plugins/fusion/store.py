"""Named tensors for many items, kept on disk in shards that are written whole and read on demand."""

import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import cast

import torch
from safetensors.torch import save
from torch import Tensor

import terrain
from terrain_plugins.data.files import blaming
from terrain_plugins.formats.safetensors_file import safetensors

from .batch import Reader

Record = dict[str, Tensor]
Records = Iterable[tuple[str, Record]]
SHARD_BYTES = 64 << 20
SHARD_SECONDS = 60


class Store:
    """Records by key. A kill loses at most the shard being filled, and several writers may share a folder."""

    def __init__(self, folder: Path) -> None:
        with blaming(folder):
            folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._places: dict[str, dict[str, terrain.Tensor]] = {}
        for path in sorted(folder.glob("*.shard")):
            self._attach(path)

    def __contains__(self, key: str) -> bool:
        return key in self._places

    def reader(self, key: str) -> Reader:
        places = self._places[key]
        return lambda field: torch.from_numpy(places[field].read()).to(getattr(torch, places[field].dtype))

    def fill[Item](
        self, items: Mapping[str, Item], compute: Callable[[dict[str, Item]], Records], title: str
    ) -> None:
        """Computes and stores the records of those items that are not here yet."""
        if missing := {key: item for key, item in items.items() if key not in self}:
            with terrain.progress(title, len(missing)) as advance:
                self._extend(compute(missing), advance)

    def _extend(self, records: Records, advance: Callable[[int], None]) -> None:
        pending: Record = {}
        size, started = 0, time.monotonic()
        try:
            for key, record in records:
                # All of a record at once, so that an interrupt cannot leave half of one.
                pending |= {f"{key}/{field}": t.cpu().contiguous().clone() for field, t in record.items()}
                size += sum(tensor.nbytes for tensor in record.values())
                advance(1)
                if size >= SHARD_BYTES or time.monotonic() - started > SHARD_SECONDS:
                    self._write(pending)
                    pending, size, started = {}, 0, time.monotonic()
        finally:
            if pending:
                self._write(pending)

    def _write(self, tensors: Record) -> None:
        path = self._folder / f"{uuid.uuid4().hex}.shard"
        with blaming(self._folder), terrain.atomic_path(path) as temporary:
            temporary.write_bytes(save(tensors))
        self._attach(path)

    def _attach(self, path: Path) -> None:
        try:
            tensors = cast(terrain.Checkpoint, safetensors.function(terrain.LocalFile(path))).tensors
        except terrain.TerrainError, ValueError:  # cut short, as by a power failure: it is computed again
            return
        for name, tensor in tensors.items():
            key, _, field = name.partition("/")
            self._places.setdefault(key, {})[field] = tensor
