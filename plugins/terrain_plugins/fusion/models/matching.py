"""How the default retriever scores captions against images, and how it holds back those that match anything."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from .base import Embedding

MOST_PRODUCTS = 1 << 22  # of words with regions, at a time
PARTS_WEIGHT = 0.8
HUB_TEMPERATURE, HUB_WEIGHT = 0.03, 0.5


def packed(text: Embedding) -> Embedding:
    """Without padding: all weighted words in a row, each with the row of its caption."""
    real = text["weights"] > 0
    words = (text["words"] * text["weights"][..., None])[real]
    return {"vector": text["vector"], "words": words, "owners": real.nonzero()[:, 0]}


def similarities(text: Embedding, images: Embedding) -> tuple[Tensor, Tensor]:
    """(packed captions, images): the cosine of the two vectors, and that of each word with its best region."""
    words, regions = text["words"].float(), images["regions"]
    step = max(1, MOST_PRODUCTS // (len(words) * regions.shape[1]))
    best = torch.cat([(block.float() @ words.T).max(1).values for block in regions.split(step)]).T.float()
    by_parts = best.new_zeros(len(text["vector"]), len(regions)).index_add(0, text["owners"], best)
    return (text["vector"].float() @ images["vector"].float().T).float(), by_parts


def similarity(text: Embedding, images: Embedding) -> Tensor:
    return torch.lerp(*similarities(text, images), PARTS_WEIGHT)


def hubness(similarities: Tensor, axis: int) -> Tensor:
    """A soft maximum over a bank of training items: high for what is close to many of them."""
    soft = (similarities / HUB_TEMPERATURE).logsumexp(axis) - math.log(similarities.shape[axis])
    return HUB_WEIGHT * HUB_TEMPERATURE * soft


class Bank(nn.Module):
    """Embeddings of some training captions or images, kept with the model in half precision."""

    def __init__(self, shapes: Mapping[str, Sequence[int]]) -> None:
        super().__init__()
        for name, shape in shapes.items():
            self.register_buffer(
                name, torch.zeros(*shape, dtype=torch.long if name == "owners" else torch.half)
            )
