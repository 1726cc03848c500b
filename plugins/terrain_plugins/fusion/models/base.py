"""What training, evaluation and search need from a model."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from ..batch import Batch

Embedding = dict[str, Tensor]
"""Tensors with a row for each item. `vector` is always there, and has unit length."""


@dataclass(frozen=True)
class Shape:
    """The size of a frozen encoder, which fixes the fields of its feature records."""

    width: int
    depth: int

    @property
    def taps(self) -> list[int]:
        """The layers whose pooled features are kept, where 0 is the embedding and `depth` the output."""
        return sorted({self.depth * eighth // 8 for eighth in range(9)})

    @property
    def middle(self) -> int:
        return self.depth // 2


class Model(nn.Module):
    kind: ClassVar[str]
    image_fields: ClassVar[tuple[str, ...]] = ("vector",)
    joint = False
    """Whether the model was built to see a caption and an image in one pass."""

    def __init__(self, text: Shape, vision: Shape, **options: object) -> None:
        super().__init__()
        self.text_shape, self.vision_shape, self.options = text, vision, options

    def embed_text(self, text: Batch) -> Embedding:
        raise NotImplementedError

    def embed_images(self, images: Batch) -> Embedding:
        raise NotImplementedError

    def embed_pairs(self, text: Batch, images: Batch) -> tuple[Embedding, Embedding]:
        """Caption i together with image i. A joint model thereby learns which belong together."""
        return self.embed_text(text), self.embed_images(images)

    def score(self, text: Embedding, images: Embedding) -> Tensor:
        """(captions, images): the higher, the better the match."""
        return text["vector"] @ images["vector"].T
