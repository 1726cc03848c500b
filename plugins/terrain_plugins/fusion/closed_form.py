"""The baselines that need no training: orthogonal Procrustes and regularised CCA on pooled features."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import terrain

from .features import Features
from .models.base import Shape
from .models.linear import LinearMaps, pooled_images, pooled_text

CCA_WIDTH = 256
CCA_RIDGE = 0.3
CCA_POWER = 2


@dataclass(frozen=True)
class Moments:
    """Means, spreads and correlations of the pooled features over all pairs, with the text's features first."""

    mean: Tensor
    spread: Tensor
    correlation: Tensor
    text: slice
    images: slice

    @classmethod
    def of(cls, data: Features) -> Moments:
        total = products = torch.zeros((), dtype=torch.float64)
        paired = data.images.take(data.owners.tolist())
        for captions, pictures in zip(data.text.chunks(1024), paired.chunks(1024), strict=True):
            text = pooled_text(captions)
            rows = torch.cat([text, pooled_images(pictures)], dim=1).cpu().double()
            total, products = total + rows.sum(0), products + rows.T @ rows
        mean = total / len(paired)
        covariance = products / len(paired) - mean.outer(mean)
        spread = covariance.diagonal().clamp(min=1e-8).sqrt()
        return cls(
            mean, spread, covariance / spread.outer(spread), slice(text.shape[1]), slice(text.shape[1], None)
        )


def fit_procrustes(data: Features, text: Shape, vision: Shape) -> LinearMaps:
    """Rotates standardised text onto standardised images; the narrower side is padded with zeros."""
    moments = Moments.of(data)
    cross = moments.correlation[moments.text, moments.images]
    rows, columns = cross.shape
    width = max(rows, columns)
    identity = torch.eye(width, dtype=torch.float64)
    # The best rotation depends on the data only through textᵀ·images, which is I against that product.
    rotation = terrain.procrustes_rotation(identity, F.pad(cross, (0, width - columns, 0, width - rows)))
    # Past its first `rows` rows the rotation is arbitrary: keep the subspace that text can reach.
    return _maps(text, vision, moments, identity[:rows, :rows], rotation[:rows, :columns].T)


def fit_cca(data: Features, text: Shape, vision: Shape) -> LinearMaps:
    """The strongest canonical directions, each weighted by a power of its correlation."""
    moments = Moments.of(data)
    left, right = (_whitener(moments.correlation[side, side]) for side in (moments.text, moments.images))
    cross = left @ moments.correlation[moments.text, moments.images] @ right
    u, correlations, vt = torch.linalg.svd(cross, full_matrices=False)
    weights = correlations[:CCA_WIDTH] ** CCA_POWER
    return _maps(text, vision, moments, left @ u[:, :CCA_WIDTH] * weights, right @ vt[:CCA_WIDTH].T * weights)


def _whitener(correlation: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(correlation)
    whitener: Tensor = vectors * (values + CCA_RIDGE).rsqrt() @ vectors.T
    return whitener


def _maps(text: Shape, vision: Shape, moments: Moments, text_map: Tensor, image_map: Tensor) -> LinearMaps:
    model = LinearMaps(text, vision, width=text_map.shape[1])
    _assign(model.text_head, text_map, moments.mean[moments.text], moments.spread[moments.text])
    _assign(model.image_head, image_map, moments.mean[moments.images], moments.spread[moments.images])
    return model


def _assign(head: nn.Linear, matrix: Tensor, mean: Tensor, spread: Tensor) -> None:
    """Folds the standardisation into the layer."""
    weight = matrix.T / spread
    head.load_state_dict({"weight": weight, "bias": -weight @ mean})
