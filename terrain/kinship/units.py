"""Describe a layer's strongest units, each twice over, in ways that a disguise leaves alone.

A unit is an MLP's neuron, a convolution's filter, or a row of a matrix whose place is unknown. A frame is one
way to describe it:

| Frame | The two descriptions | Left alone by |
|---|---|---|
| tokens, rows | Input and output weights, projected on anchors | Any order, rotation or width of the stream |
| kernels | Halves of the covariance of a filter's kernels | Any order, sign or scale of the channels |
| values | The largest input and output weights, sorted | Any order of the columns |
| coordinates | The leading input and output weights | A new vocabulary, and the longest training |
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from terrain.checkpoint.tensors import Floats
from terrain.kinship.anchors import ANCHORS, Anchors
from terrain.kinship.sampling import Indices, finite, row_blocks, whitened
from terrain.model.layout import Layout
from terrain.model.sites import Address, Weight
from terrain.model.views import through

FRAMES = ("tokens", "rows", "coordinates", "kernels", "values")
UNITS = 96
FEWEST = 8  # units in a block, or inputs to a unit
EXPERTS = 2  # of a mixture that are described
_QUANTILES = 24


@dataclass(frozen=True)
class Block:
    """Units that are described together: the rows of `weight`, which `output` reads if they are neurons."""

    address: Address
    weight: Weight
    output: Weight | None = None

    @property
    def reads(self) -> list[Weight]:
        """In the order in which they are needed."""
        norms = self.output and self.output.wiring.after, self.weight.wiring.before
        gains = (norm.gain for norm in norms if norm)
        return [weight for weight in (self.output, *gains, self.weight) if weight]

    @property
    def size(self) -> int:
        return self.weight.size + (self.output.size if self.output else 0)


@dataclass(frozen=True)
class Description:
    """The chosen units' indices, strongest first, and for each frame an array `[2, units, features]`."""

    units: Indices
    frames: dict[str, Floats]


def blocks(layout: Layout) -> list[Block]:
    """The MLPs and spatial convolutions of a model; every matrix, if it has none."""
    found = [block for block in _neurons(layout) if (block.address.expert or 0) < EXPERTS]
    matrices = [
        Block(address, weight)
        for address, weight in layout.items()
        if weight.is_matrix and weight.shape[0] >= FEWEST and address.kind != "embedding"
    ]
    found += [block for block in matrices if spatial(block.weight)]
    return found or [block for block in matrices if block.weight.size >= 2 * FEWEST * block.weight.shape[0]]


def describe(block: Block, anchors: Mapping[str, Anchors]) -> Description:
    if block.output:
        return _describe_neurons(block.weight, block.output, anchors)
    values = finite(block.weight.read())
    rows = values.reshape(len(values), -1)
    chosen = _strongest(np.einsum("ij,ij->i", rows, rows))
    leading = rows[chosen, : min(2 * ANCHORS, rows.shape[1] // 2 * 2)]
    frames = {"coordinates": np.stack(np.split(leading, 2, axis=1))}
    if spatial(block.weight):
        frames["kernels"] = kernel_covariances(values)[:, chosen]
    else:
        frames["values"] = _quantiles(np.stack([np.maximum(rows[chosen], 0), np.minimum(rows[chosen], 0)]))
    return Description(chosen, frames)


def _neurons(layout: Layout) -> Iterator[Block]:
    for site in layout.sites:
        matrices = [(address, weight) for address, weight in site.items() if len(weight.shape) == 2]
        for _, output in matrices:
            space = output.wiring.reads
            if space and space.kind == "neurons" and min(output.shape) >= FEWEST:
                fitting = (m for m in matrices if m[1].wiring.writes == space)
                first = next((m for m in fitting if m[1].shape[0] == output.shape[1]), None)
                if first and first[1].shape[1] == output.shape[0]:
                    yield Block(*first, output)


def spatial(weight: Weight) -> bool:
    return len(weight.shape) > 2 and weight.shape[1] >= FEWEST and 9 <= math.prod(weight.shape[2:]) <= 49


def _strongest(energies: Floats) -> Indices:
    """Two copies of a layer choose mostly the same units, whatever their order, and pruning spares them."""
    weakness = np.where(np.isfinite(energies), -energies, 0)
    bar = np.partition(weakness, UNITS)[UNITS] if len(weakness) > UNITS else np.inf
    likely = np.flatnonzero(weakness <= bar)
    return likely[np.argsort(weakness[likely], kind="stable")[:UNITS]]


def _describe_neurons(reader: Weight, writer: Weight, anchors: Mapping[str, Anchors]) -> Description:
    with np.errstate(all="ignore"):  # a NaN costs its own neuron alone
        chosen, inputs, outputs = _strongest_neurons(reader, writer)
        inputs = through(reader.wiring.folding(), inputs)
        outputs = through(writer.wiring.folding(), outputs)
    sides = finite(np.stack([inputs, outputs.T]))
    frames = {frame: sides @ each.axes.T for frame, each in anchors.items()}
    return Description(
        chosen, frames | {"values": _quantiles(sides), "coordinates": sides[:, :, :ANCHORS].copy()}
    )


def _strongest_neurons(reader: Weight, writer: Weight) -> tuple[Indices, Floats, Floats]:
    """Their indices, rows and columns. Each matrix is read once, and only the writer is held whole."""
    held = list(row_blocks(writer))
    if gain := writer.wiring.after.factor:
        writing = np.resize(finite(gain.read()) ** 2, writer.shape[0])
        parts = [writing[start : start + len(part)] @ np.square(part) for start, part in held]
    else:
        parts = [np.einsum("ij,ij->j", part, part) for _, part in held]
    written = np.sum(parts, axis=0)
    gain = reader.wiring.before.factor if reader.wiring.before else None
    reading = np.resize(finite(gain.read()) ** 2 if gain else np.float32(1), reader.shape[1])
    energies = np.zeros(reader.shape[0], np.float32)
    candidates, rows = [], []  # each that was among the strongest when it was read
    for start, part in row_blocks(reader):
        stop = start + len(part)
        energies[start:stop] = (np.square(part) @ reading) * written[start:stop]
        chosen = _strongest(energies[:stop])
        candidates.append(np.sort(chosen[chosen >= start]))
        rows.append(part[candidates[-1] - start])
    inputs = np.concatenate(rows)[np.searchsorted(np.concatenate(candidates), chosen)]
    return chosen, inputs, np.concatenate([part.take(chosen, axis=1) for _, part in held])


def kernel_covariances(convolution: Floats) -> Floats:
    """`[2, filters, features]`. What all filters share is whitened away, leaving each one's own."""
    kernels = convolution.reshape(*convolution.shape[:2], -1)
    energies = np.einsum("fcp,fcp->fc", kernels, kernels)
    scales = np.ones_like(energies)
    for axis in (1, 0, 1, 0, 1):  # a norm's gains may have been moved into the filters or the channels
        totals = np.sum(energies * scales, axis=axis, keepdims=True)
        scales /= np.where(totals > 1e-20, totals, np.inf)
    middle = kernels.shape[2] // 2
    balanced = kernels[:, :, middle - 4 : middle + 5] * np.sqrt(scales)[:, :, None]
    features = (balanced.mT @ balanced)[:, *np.triu_indices(9)][:, 1:]
    features = whitened(features - features.mean(axis=0), damping=0.05)
    return np.stack([features[:, ::2], features[:, 1::2]])


def _quantiles(sides: Floats) -> Floats:
    """Of `[2, units, width]`: each unit's largest magnitudes, at ranks that thin out towards the bulk."""
    sizes = np.abs(sides)
    sizes.sort()
    lengths = np.sqrt(np.vecdot(sizes, sizes))[..., None]
    features = sizes.take(-_ranks(sides.shape[2]), axis=2) / np.where(lengths > 0, lengths, 1)
    joined = np.concatenate(features, axis=1)
    return whitened(joined - joined.mean(axis=0), damping=0.02).reshape(len(joined), 2, -1).swapaxes(0, 1)


@cache
def _ranks(width: int) -> Indices:
    return np.array(sorted({*np.geomspace(1, max(width // 3, 4), _QUANTILES).astype(int)}))
