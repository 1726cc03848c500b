"""The features of several captions or pictures, read only when a model asks for them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Reader = Callable[[str], Tensor]
"""Gives one item's tensor for a field's name."""

MEAN = 1  # along the third axis of `pooled`, after the class token


@dataclass(frozen=True)
class Batch:
    readers: Sequence[Reader]
    device: str = "cpu"

    @classmethod
    def of(cls, records: Iterable[Mapping[str, Tensor]], device: str = "cpu") -> Batch:
        return cls([record.__getitem__ for record in records], device)

    def __len__(self) -> int:
        return len(self.readers)

    def take(self, rows: Iterable[int]) -> Batch:
        return Batch([self.readers[row] for row in rows], self.device)

    def chunks(self, size: int = 256) -> Iterator[Batch]:
        for start in range(0, len(self), size):
            yield Batch(self.readers[start : start + size], self.device)

    def each(self, field: str) -> Iterator[Tensor]:
        """On the CPU, as stored."""
        return (read(field) for read in self.readers)

    def placed(self, tensor: Tensor) -> Tensor:
        """On the device, in the precision of the products."""
        kind = torch.device(self.device).type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        return tensor.to(self.device, dtype)

    def stacked(self, field: str) -> Tensor:
        return torch.stack([*self.each(field)]).to(self.device).float()

    def pooled(self) -> Tensor:
        """(items, taps, 2, width): at each tapped layer, the class token and the mean of the others."""
        return self.stacked("pooled")

    def tokens(self, layer: int, limit: int | None = None) -> tuple[Tensor, Tensor]:
        """(items, length, width), padded with zeros, and the mask of the real tokens."""
        rows = [tokens[:limit] for tokens in self.each(f"tokens.{layer}")]
        return self.placed(pad_sequence(rows, batch_first=True)), self.mask(rows)

    def mask(self, rows: Sequence[Tensor]) -> Tensor:
        """Where the real tokens would be if the rows were padded."""
        lengths = torch.tensor([len(row) for row in rows])
        return (torch.arange(int(lengths.max())) < lengths[:, None]).to(self.device)
