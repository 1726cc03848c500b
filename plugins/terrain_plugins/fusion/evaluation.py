"""Retrieval under the headline protocol, and under the paper's together with its control."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import terrain

from .features import Features
from .losses import SIMPLEX_POINTS
from .models.base import Embedding, Model
from .ranking import best_ranks, summarise

Report = terrain.Json  # as `terrain fusion eval --json` prints it
Chunks = Sequence[Embedding]
CV_SAMPLES = 4000
DIRECTIONS = ("text_to_image", "image_to_text")


@torch.inference_mode()
def evaluate(model: Model, data: Features, paper_protocol: bool = False) -> Report:
    """The top level of the report is the headline: every caption and every image is embedded alone."""
    model.eval()
    text = [model.embed_text(chunk) for chunk in data.text.chunks()]
    images = [model.embed_images(chunk) for chunk in data.images.chunks()]
    report = _measure(model, text, images, data.owners)
    if paper_protocol or model.joint:
        own = torch.arange(len(data.images))
        report["paper_protocol"] = {
            "true_pairs": _measure_in_pairs(model, data, own),
            "mismatched_control": _measure_in_pairs(model, data, derangement(len(own))),
        }
    return report


def protocols(report: Report) -> dict[str, Report]:
    """The measurements of a report by protocol, the headline first."""
    return {"headline": report, **report.get("paper_protocol", {})}


def derangement(count: int) -> Tensor:
    """A fixed random permutation that leaves nothing in its place."""
    cycle = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return cycle.roll(1)[cycle.argsort()]


def _measure_in_pairs(model: Model, data: Features, partners: Tensor) -> Report:
    """The first caption of image i is embedded together with image `partners[i]`, and must find that one."""
    captions = data.text.take((data.counts.cumsum(0) - data.counts).tolist())
    pictures = data.images.take(partners.tolist())
    text, images = zip(
        *map(model.embed_pairs, captions.chunks(), pictures.chunks(), strict=True), strict=True
    )
    return _measure(model, text, images, torch.arange(len(partners)))


def _measure(model: Model, text: Chunks, images: Chunks, owners: Tensor) -> Report:
    counts = owners.bincount()
    rows = torch.arange(len(counts))
    to_images = _ranks(model.score, text, owners, images, rows)
    to_text = _ranks(lambda query, candidates: model.score(candidates, query).T, images, rows, text, owners)
    return {
        "text_to_image": summarise(to_images, torch.ones_like(owners), len(rows)),
        "image_to_text": summarise(to_text, counts, len(owners)),
        "pentachoron": {"text": _geometry(text), "image": _geometry(images)},
    }


def _ranks(
    score: Callable[[Embedding, Embedding], Tensor],
    queries: Chunks,
    query_images: Tensor,
    candidates: Chunks,
    candidate_images: Tensor,
) -> Tensor:
    """Takes a chunk of queries at a time, so that the whole score matrix never exists."""
    ranks = []
    for chunk, images in zip(queries, query_images.split([len(q["vector"]) for q in queries]), strict=True):
        scores = torch.cat([score(chunk, block) for block in candidates], dim=1).cpu()
        ranks.append(best_ranks(scores, images[:, None] == candidate_images))
    return torch.cat(ranks)


def _geometry(chunks: Chunks) -> Report | None:
    vectors = torch.cat([chunk["vector"] for chunk in chunks]).cpu().double()
    if min(vectors.shape) <= SIMPLEX_POINTS:
        return None
    cv = float(terrain.pentachoron_cv(vectors, samples=CV_SAMPLES))
    dimension = terrain.equivalent_dimension(cv)
    if math.isnan(dimension):  # the points have collapsed, and span no volume
        return None
    return {
        "cv": cv,
        "chance": terrain.sphere_cv(vectors.shape[1]),
        "dimension": vectors.shape[1],
        "equivalent_dimension": dimension,
    }
