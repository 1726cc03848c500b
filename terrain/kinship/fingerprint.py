"""All that `lineage` keeps of a model: a megabyte or a few, from which its relatives can be told."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from terrain.aliases import Config
from terrain.checkpoint.tensors import Floats
from terrain.kinship.anchors import ANCHORS, Anchors, entrance, stream_anchors
from terrain.kinship.corners import BFLOAT_GRID, Corner, Flat, corners
from terrain.kinship.sampling import Indices, unit
from terrain.kinship.units import EXPERTS, FRAMES, UNITS, Block, Description, blocks, describe
from terrain.kinship.vocabulary import vocabulary
from terrain.model.loading import Model
from terrain.model.sites import Address
from terrain.model.spaces import Space
from terrain.sources.ahead import reading_ahead

BUDGET = 2**30  # values read to describe units; a larger model has only some of its layers described
_SIGNATURE = 32


class Place(NamedTuple):
    """A layer. Convolutions are numbered apart from transformer blocks in the same stack."""

    component: str | None
    stack: str | None
    conv: bool
    layer: int | None

    @classmethod
    def of(cls, address: Address) -> Place:
        return cls(address.component, address.stack, address.kind == "conv", address.layer)


@dataclass(frozen=True)
class Units:
    """A block of `count` units, of which those at `chosen` are described."""

    address: Address
    count: int
    chosen: Indices


@dataclass(frozen=True)
class Frame:
    """The blocks that one frame describes, stacked.

    `labels` name the features, and only equal labels can be compared. A block's signature does not depend on
    the order or signs of its units, and suggests which blocks are worth matching.
    """

    members: Indices  # into the fingerprint's blocks
    descriptions: NDArray[np.int8]  # [blocks, 2, units, features], padded with zeros
    labels: Indices  # [blocks, features]
    signatures: Floats  # [blocks, 1024]


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """`table` has the anchors of the model's first stream. `gap` says why part of the model could not be read."""

    name: str
    parameters: int
    blocks: Sequence[Units]
    frames: Mapping[str, Frame]
    table: Mapping[str, Anchors]
    corners: Mapping[Address, Corner]
    blocks_left_out: int = 0
    experts: int = 0
    update: bool = False
    gap: str | None = None
    run: str | None = None  # checkpoints of one run share it
    step: int | None = None
    key: str = ""  # changes with the weights, and with the name
    facts: Config = field(default_factory=dict)  # how the store knows the model

    @cached_property
    def flat(self) -> Flat:
        return Flat.of(self.matrices)

    @cached_property
    def coarse(self) -> bool:
        """Most of a few of its matrices are quantised."""
        some = list(self.matrices.values())[:: max(1, len(self.matrices) // 4) | 1]
        return 2 * sum(corner.coded or corner.grid > 2.5 * BFLOAT_GRID for corner in some) > len(some)

    @cached_property
    def outline(self) -> Floats:
        """One vector for the whole model, near to those of its nearest relatives whatever their shapes."""
        frame = next((self.frames[name] for name in FRAMES if name in self.frames), None)
        return unit(frame.signatures.sum(axis=0)) if frame else np.zeros(_SIGNATURE**2, np.float32)

    @cached_property
    def places(self) -> list[Place]:
        """The layers that have matrices, in order within each stack."""
        found = {Place.of(address) for address in self.matrices}
        return sorted(found, key=lambda place: (str(place[:3]), place.layer or 0, place.layer is None))

    @cached_property
    def matrices(self) -> dict[Address, Corner]:
        """Without the tables: those of one vocabulary resemble each other in unrelated models."""
        found = {at: c for at, c in self.corners.items() if c.is_matrix and at.kind != "embedding"}
        return found or {at: c for at, c in self.corners.items() if c.is_matrix}

    @cached_property
    def patterns(self) -> dict[object, tuple[Indices, Floats]]:
        """By role and shape: indices into `places`, and the corners less what all rows or columns share."""
        numbers = {place: number for number, place in enumerate(self.places)}
        groups = defaultdict(list)
        for at, corner in self.matrices.items():
            groups[at.kind, at.role, at.expert, corner.shape].append((numbers[Place.of(at)], corner.values))
        patterns: dict[object, tuple[Indices, Floats]] = {}
        for role, members in groups.items():
            values = np.stack([values for _, values in members])
            for axis in (1, 2):
                if values.shape[axis] > 2:
                    values = values - values.mean(axis=axis, keepdims=True)
            patterns[role] = np.array([n for n, _ in members]), unit(values.reshape(len(values), -1))
        return patterns


def fingerprint(model: Model, budget: int | None = BUDGET) -> Fingerprint:
    """Read a model's MLPs or convolutions once, and the corner of every other weight."""
    model.require_values()
    layout, everything = model.layout, [] if model.update else blocks(model.layout)
    chosen, tokens = _within(everything, budget), vocabulary(model, enough=4 * ANCHORS)

    @cache
    def anchors(component: str | None, stream: Space | None, width: int) -> dict[str, Anchors]:
        table = entrance(layout, component, stream, width)
        return stream_anchors(table, tokens) if table else {}

    anchored = [
        anchors(block.address.component, block.output.wiring.writes, block.weight.shape[1])
        if block.output
        else {}
        for block in chosen
    ]
    with reading_ahead(span for block in chosen for weight in block.reads for span in weight.spans()):
        descriptions = list(map(describe, chosen, anchored, strict=True))
    return Fingerprint(
        name=model.name,
        parameters=layout.parameters,
        blocks=[
            Units(block.address, block.weight.shape[0], description.units)
            for block, description in zip(chosen, descriptions, strict=True)
        ],
        frames=_frames(descriptions, anchored),
        table=next(filter(None, anchored), {}),
        corners=corners((at, weight) for at, weight in layout.items() if (at.expert or 0) < EXPERTS),
        blocks_left_out=len(everything) - len(chosen),
        experts=max((site.expert + 1 for site in layout.sites if site.expert is not None), default=0),
        update=model.update,
        gap=_gap(model, descriptions),
    )


def centred(descriptions: NDArray[np.int8], features: NDArray[np.bool_] | None = None) -> Floats:
    """`[…, units, features]` at unit length, less what a block's units share."""
    values = unit((descriptions if features is None else descriptions * features).astype(np.float32))
    present = (np.vecdot(values, values)[..., None] > 0).astype(np.float32)
    values -= present * (present.mT @ values / np.maximum(present.sum(axis=-2, keepdims=True), 1))
    return unit(values)


def _within(found: list[Block], budget: int | None) -> list[Block]:
    """The first layers, which pruning and stacking tend to keep in place, and others spread over the rest."""
    total = sum(block.size for block in found)
    if budget is None or total <= budget:
        return found
    count = min(len(found), max(4, len(found) * budget // total))
    spread = np.linspace(count // 3, len(found) - 1, count - count // 3).round().astype(int)
    return [found[index] for index in sorted({*range(count // 3), *spread})]


def _frames(
    descriptions: Sequence[Description], anchored: Sequence[Mapping[str, Anchors]]
) -> dict[str, Frame]:
    frames = {}
    for name in sorted({name for description in descriptions for name in description.frames}):
        members = [number for number, each in enumerate(descriptions) if name in each.frames]
        width = max(descriptions[number].frames[name].shape[2] for number in members)
        padded = np.zeros((len(members), 2, UNITS, width), np.float32)
        labels = np.zeros((len(members), ANCHORS), np.intp)
        for row, number in enumerate(members):
            values = descriptions[number].frames[name]
            _, units, features = values.shape
            padded[row, :, :units, :features] = values
            labels[row, :features] = anchored[number][name].labels if name in anchored[number] else 1
        peaks = np.abs(padded).max(axis=3, keepdims=True)
        padded /= np.where(peaks > 0, peaks, math.inf)
        padded *= 127
        packed = np.rint(padded, out=padded).astype(np.int8)
        frames[name] = Frame(np.array(members), packed, labels, _signatures(packed))
    return frames


def _signatures(packed: NDArray[np.int8]) -> Floats:
    leading = centred(packed)[..., :_SIGNATURE]
    width = leading.shape[3]
    products = np.zeros((len(packed), _SIGNATURE, _SIGNATURE), np.float32)
    # Apart from the diagonal, which is alike in all models where a neuron writes what it reads.
    products[:, :width, :width] = (leading[:, 0].mT @ leading[:, 1]) * ~np.eye(width, dtype=bool)
    return unit(products.reshape(len(packed), -1))


def _gap(model: Model, descriptions: Sequence[Description]) -> str | None:
    if missed := [*sorted(model.layout.unread), *model.layout.faults]:
        return f"{missed[0]} could not be read" + (f", nor {len(missed) - 1} more" if len(missed) > 1 else "")
    blank = sum(not each.frames["coordinates"].any(axis=(1, 2)).all() for each in descriptions)
    return "most of its layers are zero or not finite" if 2 * blank > len(descriptions) else None
