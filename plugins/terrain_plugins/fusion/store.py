"""Named tensors for many items, kept on disk in shards that are written whole and read on demand."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

import terrain

from .batch import Reader
from .files import blaming

Item = TypeVar("Item")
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
        self._shards: dict[str, Any] = {}
        for path in sorted(folder.glob("*.shard")):
            self._attach(path)

    def __contains__(self, key: str) -> bool:
        return key in self._shards

    def reader(self, key: str) -> Reader:
        shard = self._shards[key]
        return lambda field: shard.get_tensor(f"{key}/{field}")

    def fill(
        self, items: Mapping[str, Item], compute: Callable[[dict[str, Item]], Records], title: str
    ) -> None:
        """Computes and stores the records of those items that are not here yet."""
        if missing := {key: item for key, item in items.items() if key not in self}:
            with terrain.progress(title, len(missing)) as advance:
                self._extend(compute(missing), advance)

    def _extend(self, records: Records, advance: Callable[[int], None]) -> None:
        pending: Record = {}
        size, started = 0, time.monotonic()
        for key, record in records:
            for field, tensor in record.items():
                pending[f"{key}/{field}"] = tensor.cpu().contiguous().clone()
                size += tensor.nbytes
            advance(1)
            if size >= SHARD_BYTES or time.monotonic() - started > SHARD_SECONDS:
                self._write(pending)
                pending, size, started = {}, 0, time.monotonic()
        if pending:
            self._write(pending)

    def _write(self, tensors: Record) -> None:
        path = self._folder / f"{uuid.uuid4().hex}.shard"
        with blaming(self._folder), terrain.atomic_path(path) as temporary:
            temporary.write_bytes(save(tensors))
        self._attach(path)

    def _attach(self, path: Path) -> None:
        try:
            shard = safe_open(path, framework="pt")
        except SafetensorError:  # cut short by a power failure or a copy: its records are computed again
            return
        names = shard.keys()
        self._shards.update((name.partition("/")[0], shard) for name in names)
