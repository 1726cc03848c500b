"""The contrastive loss and the paper's two geometric ones."""

import torch
from torch import Tensor
from torch.nn import functional as F

import terrain

CV_TARGET = 0.22
CV_SAMPLES = 200
SIMPLEX_POINTS = 5


def info_nce(logits: Tensor, targets: Tensor, related: Tensor) -> Tensor:
    """InfoNCE in both directions on (captions, images), where caption i belongs to column `targets[i]`.

    `related` marks every caption and column of the same image. These are never negatives.
    """
    positives = logits.gather(1, targets[:, None])[:, 0]
    negatives = logits.masked_fill(related, torch.finfo(logits.dtype).min)
    to_images = F.softplus(negatives.logsumexp(1) - positives)
    to_text = F.softplus(negatives.logsumexp(0)[targets] - positives)
    return (to_images + to_text).mean() / 2


def pentachoron_loss(vectors: Tensor, seed: int) -> Tensor:
    cv: Tensor = terrain.pentachoron_cv(vectors, samples=CV_SAMPLES, seed=seed)
    return (cv - CV_TARGET) ** 2


def procrustes_loss(text: Tensor, images: Tensor) -> Tensor:
    """How far the two centred clouds are from being rotations of each other."""
    cosine: Tensor = terrain.aligned_cosine(_compact(text), _compact(images))
    return 1 - cosine


def _compact(vectors: Tensor) -> Tensor:
    """Centred, in a basis of their own span. Value and gradient stay the same, and the SVD is batch-sized."""
    centred = vectors - vectors.mean(0)
    return centred @ torch.linalg.qr(centred.detach().T).Q
