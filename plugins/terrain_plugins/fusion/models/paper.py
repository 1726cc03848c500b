"""The fusion transformer of section 5 of "Geometric Fusion" (AbstractPhil, 2026)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import head_count
from ..batch import Batch
from .attention import Attention, Layer
from .base import Embedding, Model, Shape

TEXT_TOKENS = 32
IMAGE_TOKENS = 16

Segment = tuple[Tensor, Tensor]
"""One modality's marker and tokens, and their mask."""


class FusionTransformer(Model):
    """Reads [TEXT] + 32 text tokens + [IMAGE] + 16 pooled patches, and embeds what reaches the two markers.

    With `joint` off, no attention passes between the modalities. The width is the text encoder's.
    """

    kind = "transformer"

    def __init__(self, text: Shape, vision: Shape, layers: int = 1, joint: bool = True) -> None:
        super().__init__(text, vision, layers=layers, joint=joint)
        self.joint = joint
        width = text.width
        heads = head_count(width)
        self.patch_input = nn.Identity() if vision.width == width else nn.Linear(vision.width, width)
        self.queries = nn.Parameter(0.02 * torch.randn(IMAGE_TOKENS, width))
        self.pool = Attention(width, heads)
        # Row 0 of each table is the modality's marker; the other rows are added to its tokens as positions.
        self.text_positions = nn.Parameter(0.02 * torch.randn(1 + TEXT_TOKENS, width))
        self.image_positions = nn.Parameter(0.02 * torch.randn(1 + IMAGE_TOKENS, width))
        self.layers = nn.ModuleList(Layer(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.text_head, self.image_head = nn.Linear(width, width), nn.Linear(width, width)

    def embed_text(self, text: Batch) -> Embedding:
        return _embed(self.text_head, self._read_markers(self._text(text))[:, 0])

    def embed_images(self, images: Batch) -> Embedding:
        return _embed(self.image_head, self._read_markers(self._images(images))[:, 0])

    def embed_pairs(self, text: Batch, images: Batch) -> tuple[Embedding, Embedding]:
        if not self.joint:
            return super().embed_pairs(text, images)
        markers = self._read_markers(self._text(text), self._images(images))
        return _embed(self.text_head, markers[:, 0]), _embed(self.image_head, markers[:, 1])

    def _text(self, text: Batch) -> Segment:
        return _marked(*text.tokens(self.text_shape.depth, TEXT_TOKENS), self.text_positions)

    def _images(self, images: Batch) -> Segment:
        patches, mask = images.tokens(self.vision_shape.depth)
        pooled = self.pool(self.queries[None], self.patch_input(patches), mask)
        return _marked(pooled, mask.new_ones(pooled.shape[:2]), self.image_positions)

    def _read_markers(self, *segments: Segment) -> Tensor:
        tokens, mask = (torch.cat(parts, dim=1) for parts in zip(*segments, strict=True))
        markers = [0, segments[0][1].shape[1]][: len(segments)]
        *inner, last = self.layers
        for layer in inner:
            tokens = layer(tokens, mask)
        output: Tensor = self.norm(last(tokens, mask, markers))
        return output


def _marked(tokens: Tensor, mask: Tensor, positions: Tensor) -> Segment:
    return F.pad(tokens, (0, 0, 1, 0)) + positions[: 1 + tokens.shape[1]], F.pad(mask, (1, 0), value=True)


def _embed(head: nn.Linear, state: Tensor) -> Embedding:
    return {"vector": F.normalize(head(state).float(), dim=-1)}
