"""Searching a folder of pictures by text. Each picture is embedded once for a model, into an index on disk."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

import torch

import terrain
from terrain_plugins.data.captions import tidy
from terrain_plugins.data.files import digest
from terrain_plugins.data.pictures import find_pictures

from .batch import Batch
from .features import Extractor, picture_key
from .models.base import Embedding, Model
from .store import Store

EMBED_BATCH = 16
SCORE_BATCH = 1024


@torch.inference_mode()
def search(
    model: Model, extractor: Extractor, index: Store, folder: Path, query: str
) -> tuple[list[tuple[Path, float]], dict[str, str]]:
    """Every readable picture with its score, best first, and for each of the others the reason."""
    paths = {_key(path): path for path in find_pictures(folder)}
    failures: dict[str, str] = {}
    index.fill(paths, lambda missing: _embed(model, extractor, missing, failures), "Indexing pictures")
    keys = [key for key in paths if key in index]
    if not keys:
        raise terrain.TerrainError(f"{folder}: holds no picture that can be read")
    device = extractor.text.device
    text = model.embed_text(Batch.of(dict(extractor.text.encode({"query": tidy(query)})).values(), device))
    scores: list[float] = []
    for chunk in Batch([index.reader(key) for key in keys], device).chunks(SCORE_BATCH):
        scores += model.score(text, {field: chunk.stacked(field) for field in model.image_fields})[0].tolist()
    hits = sorted(zip((paths[key] for key in keys), scores, strict=True), key=lambda hit: -hit[1])
    return hits, {paths[key].relative_to(folder).as_posix(): reason for key, reason in failures.items()}


def _key(path: Path) -> str:
    """Not a hash of the contents: that would read a whole photo library for every query."""
    status = path.stat()
    return picture_key(digest(str(path.resolve()), status.st_size, status.st_mtime_ns), path)


def _embed(
    model: Model, extractor: Extractor, paths: Mapping[str, Path], failures: dict[str, str]
) -> Iterator[tuple[str, Embedding]]:
    records = extractor.vision.encode(paths, failures)
    while batch := dict(islice(records, EMBED_BATCH)):
        embedding = model.embed_images(Batch.of(batch.values(), extractor.vision.device))
        for row, key in enumerate(batch):
            yield key, {field: tensor[row] for field, tensor in embedding.items()}
