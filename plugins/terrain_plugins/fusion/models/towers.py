"""The default retriever. Text and images are embedded apart, each as one vector and as a set of parts."""

import math
from collections.abc import Mapping, Sequence
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..batch import MEAN, Batch
from .base import Embedding, Model, Shape
from .matching import Bank, hubness, packed, similarity

MOST_WORDS = 48
DROPOUT = 0.3


class Head(nn.Module):
    """Standardised features to a unit vector, by a linear map and an MLP side by side."""

    centre: Tensor
    spread: Tensor

    def __init__(self, inputs: int, hidden: int, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(inputs))
        self.register_buffer("spread", torch.ones(inputs))

        self.direct, self.up = nn.Linear(inputs, width), nn.Linear(inputs, hidden)
        self.down = nn.Linear(hidden, width)

    def standardise_on(self, sample: Tensor) -> None:
        sample = sample.float().flatten(0, -2)
        self.centre, spread = sample.mean(0), sample.std(0)
        self.spread = spread.clamp(min=1e-2 * float(spread.mean()) + 1e-6)

    def forward(self, features: Tensor) -> Tensor:
        x = self._thinned((features - self.centre.to(features.dtype)) / self.spread.to(features.dtype))
        output: Tensor = self.direct(x) + self.down(self._thinned(F.gelu(self.up(x))))
        return output

    def _thinned(self, x: Tensor) -> Tensor:
        """Dropout. On a CPU, drawing a mask for every row costs more than the products, so rows share a few."""
        if not self.training:
            return x
        masks = F.dropout(x.new_ones(257, x.shape[-1]), DROPOUT)
        return x * masks[torch.randint(len(masks), x.shape[:-1], device=x.device)]


class Towers(Model):
    """`banks` has the shapes of the two banks, which a model gets when its training ends."""

    kind = "towers"
    image_fields = ("vector", "regions", "hubness")

    def __init__(
        self,
        text: Shape,
        vision: Shape,
        width: int = 512,
        part_width: int = 256,
        grid: int = 8,
        banks: Mapping[str, Mapping[str, Sequence[int]]] | None = None,
    ) -> None:
        super().__init__(text, vision, width=width, part_width=part_width, grid=grid, banks=banks)
        self.banks = nn.ModuleDict({side: Bank(shapes) for side, shapes in (banks or {}).items()})
        self.grid = grid
        self.text_head = Head(len(text.taps[::2]) * text.width, 2 * width, width)
        self.image_head = Head(2 * len(vision.taps[-3:]) * vision.width, 2 * width, width)
        self.word_head = Head(2 * text.width, 2 * part_width, part_width + 1)
        self.region_head = Head(vision.width, 2 * part_width, part_width)

    def standardise_on(self, text: Batch, images: Batch) -> None:
        self.text_head.standardise_on(self._caption(text))
        self.word_head.standardise_on(self._words(text)[0])
        self.image_head.standardise_on(self._picture(images))
        self.region_head.standardise_on(self._regions(images))

    @torch.no_grad()
    def remember(self, text: Batch, images: Batch) -> None:
        """Fills the banks, against which any caption's or image's hubness is then measured."""
        parts = [self.encode_images(chunk) for chunk in images.chunks()]
        sides = {
            "text": packed(self.encode_text(text)),
            "images": {name: torch.cat([part[name] for part in parts]) for name in parts[0]},
        }
        banks = {side: {name: list(t.shape) for name, t in bank.items()} for side, bank in sides.items()}
        self.options["banks"] = banks
        for side, shapes in banks.items():
            self.banks[side] = Bank(shapes).to(text.device)
            self.banks[side].load_state_dict(sides[side])

    def embed_text(self, text: Batch) -> Embedding:
        own = self.encode_text(text)
        return own | {"hubness": hubness(similarity(packed(own), self._bank("images")), 1)}

    def embed_images(self, images: Batch) -> Embedding:
        own = self.encode_images(images)
        return own | {"hubness": hubness(similarity(self._bank("text"), own), 0)}

    def score(self, text: Embedding, images: Embedding) -> Tensor:
        return similarity(packed(text), images) - text["hubness"][:, None] - images["hubness"]

    def _bank(self, side: str) -> Embedding:
        return dict(self.banks[side].named_buffers())

    def encode_text(self, text: Batch) -> Embedding:
        tokens, mask = self._words(text)
        words = self.word_head(tokens).float()
        words = words.new_zeros(*mask.shape, words.shape[1]).index_put((mask,), words)
        return {
            "vector": _unit(self.text_head(self._caption(text))),
            "words": _unit(words[..., 1:]),
            "weights": words[..., 0].masked_fill(~mask, -math.inf).softmax(1),
        }

    def encode_images(self, images: Batch) -> Embedding:
        return {
            "vector": _unit(self.image_head(self._picture(images))),
            "regions": _unit(self.region_head(self._regions(images))),
        }

    def _caption(self, text: Batch) -> Tensor:
        return text.placed(torch.stack([pooled[::2, MEAN] for pooled in text.each("pooled")]).flatten(1))

    def _picture(self, images: Batch) -> Tensor:
        return images.placed(torch.stack([pooled[-3:] for pooled in images.each("pooled")]).flatten(1))

    def _words(self, text: Batch) -> tuple[Tensor, Tensor]:
        """The real tokens of all captions in a row, and where they belong."""
        layers = (text.each(f"tokens.{n}") for n in (self.text_shape.middle, self.text_shape.depth))
        rows = [torch.cat(pair, dim=1)[:MOST_WORDS] for pair in zip(*layers, strict=True)]
        return text.placed(torch.cat(rows)), text.mask(rows)

    def _regions(self, images: Batch) -> Tensor:
        """Pooled an image at a time: a batch of whole images' tokens would not stay in a CPU's cache."""
        tokens = map(images.placed, images.each(f"tokens.{self.vision_shape.depth}"))
        return torch.stack([_pooling(len(each), self.grid).to(each) @ each for each in tokens])


@cache
def _pooling(tokens: int, grid: int) -> Tensor:
    """Takes the class token, and the mean patch in each cell of a grid. The patches are the last tokens."""
    side, identity = math.isqrt(tokens - 1), torch.eye(tokens)
    cells = F.adaptive_avg_pool2d(identity[:, -side * side :].unflatten(1, (side, side)), min(side, grid))
    return torch.cat([identity[:1], cells.flatten(1).T])


def _unit(vectors: Tensor) -> Tensor:
    return F.normalize(vectors.float(), dim=-1)
