"""A tensor that several processes saved in pieces."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from terrain import Floats, Tensor


@dataclass(frozen=True, eq=False)
class Mosaic(Tensor):
    """Each of `pieces` has its first value at the index that `corners` gives."""

    pieces: tuple[Tensor, ...]
    corners: tuple[tuple[int, ...], ...]

    def read(self, rows: slice = slice(None)) -> Floats:
        return self._assemble(rows, lambda piece, part: piece.read(part))

    def read_stored(self, rows: slice = slice(None)) -> np.ndarray:
        return self._assemble(rows, lambda piece, part: piece.read_stored(part))

    def _assemble(self, rows: slice, read: Callable[[Tensor, slice], np.ndarray]) -> np.ndarray:
        start, shape = self.span(rows)
        if len(self.pieces) == 1:
            return read(self.pieces[0], rows)
        whole = None
        for piece, (top, *corner) in zip(self.pieces, self.corners, strict=True):
            first, last = max(start, top), min(start + shape[0], top + piece.shape[0])
            if first < last:
                values = read(piece, slice(first - top, last - top))
                whole = np.empty(shape, values.dtype) if whole is None else whole
                across = (slice(at, at + n) for at, n in zip(corner, piece.shape[1:], strict=True))
                whole[first - start : last - start, *across] = values
        return np.empty(shape, np.float32) if whole is None else whole

    @property
    def is_whole(self) -> bool:
        """Whether the pieces cover every value exactly once."""
        if len(self.pieces) == 1:
            return self.pieces[0].shape == self.shape and not any(self.corners[0])
        if sum(piece.size for piece in self.pieces) != self.size:
            return False
        if not self.size:
            return True
        low = np.array(self.corners)
        high = low + [piece.shape for piece in self.pieces]
        if low.min() < 0 or (high > self.shape).any():
            return False
        overlaps = (
            ((low < stop) & (start < high)).all(axis=1).sum() for start, stop in zip(low, high, strict=True)
        )
        return all(count == 1 for count in overlaps)
