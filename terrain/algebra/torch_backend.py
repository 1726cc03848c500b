"""The arithmetic through torch, on a GPU."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import array_api_compat.torch
import numpy as np
import torch

from terrain.algebra.backend import Array, Backend, Precision
from terrain.algebra.devices import card_failed
from terrain.checkpoint.memory import MemoryTensor
from terrain.model.sites import Weight

_FAST_DOUBLES = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}  # P100, V100, A100, H100 and B200


class TorchBackend(Backend):
    block = 2**24
    xp = array_api_compat.torch
    _starting = threading.Lock()

    def __init__(self, device: str, precision: Precision = "auto") -> None:
        self.device = device
        with self._starting:  # torch loads its CUDA solvers at the first call, and fails if two threads race
            torch.linalg.eigvalsh(torch.eye(2, device=device))
        fast_doubles = device != "cpu" and torch.cuda.get_device_capability(device) in _FAST_DOUBLES
        self._tries_single = precision == "auto" and not fast_doubles
        self._own = threading.local()

    @property
    def single(self) -> bool:  # type: ignore[override]
        """A program that trains may have traded float32's digits for speed."""
        return self._tries_single and torch.backends.cuda.matmul.fp32_precision in ("none", "ieee")

    def gave_out(self, error: Exception) -> bool:
        return card_failed(error)

    def put(self, values: np.ndarray) -> Array:
        return torch.from_numpy(values).to(self.device)

    def get(self, values: Array) -> np.ndarray:
        return values.cpu().numpy()

    def read(self, weight: Weight, rows: slice = slice(None)) -> Array:
        """The rows of a model in memory do not go by way of NumPy, so on a GPU they never leave it."""
        if not isinstance(weight.stored, MemoryTensor) or weight.row_span is None:
            return super().read(weight, rows)
        wanted = weight.row_span[rows]
        return weight.stored.copy_to(self.device, slice(wanted.start, wanted.stop))

    def solver(self, symmetric: Array, shift: float) -> Callable[[Array], Array] | None:
        shifted = symmetric.clone()
        shifted.diagonal().add_(shift)
        if (factor := self._cholesky(shifted)) is None:
            return None
        return lambda rows: torch.cholesky_solve(rows.to(factor.dtype).mT, factor).mT

    def _cholesky(self, gram: Array) -> Array | None:
        factor, failed = torch.linalg.cholesky_ex(gram)
        return None if failed.any() else factor

    @contextmanager
    def working(self) -> Iterator[None]:
        """A stream for each worker, so that one's copies and small kernels overlap with another's.

        torch caches memory by stream, so a new one for each task would strand the blocks of those before.
        """
        if self.device != "cpu" and not hasattr(self._own, "stream"):
            self._own.stream = torch.cuda.Stream(self.device)
        stream = nullcontext() if self.device == "cpu" else torch.cuda.stream(self._own.stream)
        with super().working(), stream, torch.autocast(torch.device(self.device).type, enabled=False):
            yield
