"""The feature cache: each caption and each picture passes through its frozen encoder once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

import terrain
from terrain_plugins.data.files import digest
from terrain_plugins.data.pairs import Example

from .batch import Batch
from .encoders import ImageEncoder, TextEncoder
from .store import Store


@dataclass(frozen=True)
class Features:
    """Examples with their features. The captions are in the order of their images."""

    examples: list[Example]
    text: Batch
    images: Batch

    @cached_property
    def counts(self) -> Tensor:
        """How many captions each image has."""
        return torch.tensor([len(example.captions) for example in self.examples])

    @property
    def owners(self) -> Tensor:
        """For each caption, the row of its image."""
        return torch.repeat_interleave(self.counts)

    def subset(self, examples: Sequence[Example]) -> Features:
        """Those of the given examples that are here, in the given order."""
        known = {example.key: row for row, example in enumerate(self.examples)}
        return self.take([known[example.key] for example in examples if example.key in known])

    def take(self, rows: Sequence[int]) -> Features:
        ends = [0, *self.counts.cumsum(0).tolist()]
        captions = (caption for row in rows for caption in range(ends[row], ends[row + 1]))
        return Features(
            [self.examples[row] for row in rows], self.text.take(captions), self.images.take(rows)
        )


def picture_key(key: str, path: Path) -> str:
    """A TIFF's plain key is passed over: a cache of 0.2.0 may hold the features of a black square under it."""
    return f"{key}-tiff" if path.suffix.lower() in (".tif", ".tiff") else key


@dataclass(frozen=True)
class Extractor:
    text: TextEncoder
    vision: ImageEncoder
    cache: Path

    def features(self, examples: Sequence[Example]) -> tuple[Features, dict[str, str]]:
        """The features of the readable examples, and for each of the others the reason, by name."""
        texts, pictures = (Store(self.cache / encoder.key) for encoder in (self.text, self.vision))
        captions = {digest(caption): caption for example in examples for caption in example.captions}
        keys = {example.key: picture_key(example.key, example.path) for example in examples}
        paths = {keys[example.key]: example.path for example in examples}
        failures: dict[str, str] = {}
        texts.fill(captions, self.text.encode, "Encoding captions")
        pictures.fill(paths, lambda missing: self.vision.encode(missing, failures), "Encoding images")
        skipped = {each.name: failures[keys[each.key]] for each in examples if keys[each.key] in failures}
        kept = [example for example in examples if keys[example.key] not in failures]
        if not kept:
            name, reason = next(iter(skipped.items()))
            raise terrain.TerrainError(f"none of the {len(skipped):,} images can be read ({name}: {reason})")
        text = [texts.reader(digest(caption)) for example in kept for caption in example.captions]
        images = [pictures.reader(keys[example.key]) for example in kept]
        return Features(kept, Batch(text, self.text.device), Batch(images, self.vision.device)), skipped
