"""Multi-head attention and a transformer layer that can be asked for a few positions only."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))

    def forward(self, queries: Tensor, context: Tensor, mask: Tensor) -> Tensor:
        """`queries` is (batch or 1, count, width), `context` (batch, length, width), `mask` (batch, length)."""
        few = self.heads * queries.shape[1] < queries.shape[2]
        attend = self._attend_unprojected if few else self._attend
        output: Tensor = self.o(
            attend(self._split(self.q(queries)), context, mask).transpose(1, 2).flatten(2)
        )
        return output

    def _split(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def _attend(self, q: Tensor, context: Tensor, mask: Tensor) -> Tensor:
        k, v = self._split(self.k(context)), self._split(self.v(context))
        return F.scaled_dot_product_attention(q.expand(len(k), -1, -1, -1), k, v, mask[:, None, None])

    def _attend_unprojected(self, q: Tensor, context: Tensor, mask: Tensor) -> Tensor:
        """The same result, cheaper for few queries: K is applied to them, and V after the weighted sum.

        K's bias adds the same to all of a query's scores, so the softmax drops it.
        """
        k, v = (linear.weight.unflatten(0, (self.heads, -1)) for linear in (self.k, self.v))
        probes = torch.einsum("bhqe,hed->bhqd", q / math.sqrt(q.shape[-1]), k).flatten(1, 2)
        scores = (context @ probes.mT.squeeze(0)).mT.masked_fill(~mask[:, None], -math.inf)
        mixed = (scores.softmax(-1) @ context).unflatten(1, (self.heads, -1))
        return torch.einsum("bhqd,hed->bhqe", mixed, v) + self.v.bias.view(self.heads, 1, -1)


class Layer(nn.Module):
    """Bidirectional self-attention and a feed-forward block, each normalised first."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, tokens: Tensor, mask: Tensor, wanted: list[int] | slice = slice(None)) -> Tensor:
        context = self.attention_norm(tokens)
        tokens = tokens[:, wanted] + self.attention(context[:, wanted], context, mask)
        output: Tensor = tokens + self.down(F.gelu(self.up(self.mlp_norm(tokens))))
        return output
