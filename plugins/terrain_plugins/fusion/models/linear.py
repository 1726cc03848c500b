"""One linear map a side on pooled features: the model of the closed-form baselines."""

from torch import Tensor, nn
from torch.nn import functional as F

from ..batch import MEAN, Batch
from .base import Embedding, Model, Shape


def pooled_text(text: Batch) -> Tensor:
    """The mean of the last layer's tokens."""
    return text.pooled()[:, -1, MEAN]


def pooled_images(images: Batch) -> Tensor:
    """The last layer's class token, joined to its mean patch."""
    return images.pooled()[:, -1].flatten(1)


class LinearMaps(Model):
    kind = "linear"

    def __init__(self, text: Shape, vision: Shape, width: int) -> None:
        super().__init__(text, vision, width=width)
        self.text_head, self.image_head = nn.Linear(text.width, width), nn.Linear(2 * vision.width, width)

    def embed_text(self, text: Batch) -> Embedding:
        return {"vector": F.normalize(self.text_head(pooled_text(text)), dim=-1)}

    def embed_images(self, images: Batch) -> Embedding:
        return {"vector": F.normalize(self.image_head(pooled_images(images)), dim=-1)}
