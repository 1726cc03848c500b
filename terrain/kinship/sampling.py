"""Reading parts of weights, and the small algebra on what was read."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from terrain.checkpoint.tensors import Floats
from terrain.model.sites import Weight
from terrain.sources.ahead import reading_ahead

Indices = NDArray[np.intp]

# In values, by whether the file is at hand: a cache's worth, or enough to be worth a request.
_BLOCK = {True: 2**20, False: 2**23}
_GAP = {True: 2**13, False: 2**15}  # between two wanted rows, that are cheaper to read than to skip


def row_blocks(weight: Weight) -> Iterator[tuple[int, Floats]]:
    """All rows as `[rows, columns]`, a block at a time, each with its first row's index."""
    rows = weight.shape[0]
    step = max(1, _BLOCK[weight.stored.at_hand] * rows // weight.size) if weight.streams else rows
    for start in range(0, rows, step):
        block = weight.read(slice(start, start + step))
        yield start, block.reshape(len(block), -1)


def take_rows(weight: Weight, rows: Sequence[int] | Indices) -> Floats:
    """These rows, in this order."""
    if not weight.streams:
        return weight.read()[np.asarray(rows)]
    wanted, places = np.unique(rows, return_inverse=True)
    at_hand = weight.stored.at_hand
    far = np.diff(wanted) * (weight.size // weight.shape[0]) > _GAP[at_hand]
    runs = np.split(wanted, np.flatnonzero(far) + 1)
    cuts = [slice(int(run[0]), int(run[-1]) + 1) for run in runs]
    with reading_ahead(span for cut in cuts if not at_hand for span in weight[cut].spans()):
        parts = [weight.read(cut)[run - run[0]] for cut, run in zip(cuts, runs, strict=True)]
    return np.concatenate(parts)[places]


def finite(values: Floats) -> Floats:
    """In float32, with zero for whatever is not a number or would overflow when squared."""
    if values.dtype != np.float32:
        with np.errstate(over="ignore"):
            values = values.astype(np.float32)
    if not values.size or -1e15 < values.min() <= values.max() < 1e15:
        return values
    return np.where(np.abs(values) < 1e15, values, np.float32(0))


def unit(values: Floats, axis: int = -1) -> Floats:
    """At unit length along an axis. Zeros stay zeros."""
    if axis == -1:
        lengths = np.sqrt(np.vecdot(values, values))[..., None]
    else:  # where a dot product would take long strides
        lengths = np.sqrt(np.sum(values * values, axis=axis, keepdims=True))
    return values / np.where(lengths > 0, lengths, 1)


def whitened(values: Floats, damping: float) -> Floats:
    """The nearest matrix with equal singular values, U·Vᵀ, less the directions weaker than `damping`·rms."""
    wide = values.shape[0] <= values.shape[1]
    short = (values if wide else values.T).astype(np.float64)
    energies, directions = np.linalg.eigh(short @ short.T)
    scales = 1 / np.sqrt(np.maximum(energies, 0) + damping**2 * energies.mean() + 1e-30)
    result = ((directions * scales) @ directions.T @ short).astype(np.float32)
    return result if wide else result.T


def cosine(a: Floats, b: Floats) -> float:
    """Of the flattened arrays; 0 if either is all zeros."""
    a, b = a.ravel().astype(np.float64), b.ravel().astype(np.float64)
    return float(a @ b / (np.sqrt((a @ a) * (b @ b)) or 1))


def centred_cosine(a: Floats, b: Floats) -> float:
    """Of two tables, less what all their rows share; 0 if their shapes differ."""
    return cosine(a - a.mean(axis=0), b - b.mean(axis=0)) if a.shape == b.shape else 0.0
