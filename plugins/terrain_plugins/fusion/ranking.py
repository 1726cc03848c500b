"""Ranks of the right answers, and the figures that summarise them."""

import torch
from torch import Tensor

from terrain import Json

CUTOFFS = (1, 5, 10)


def best_ranks(scores: Tensor, right: Tensor) -> Tensor:
    """For each row, the rank from 1 of its best right answer. Ties and NaNs count against the model."""
    best = scores.masked_fill(~right, -torch.inf).amax(1, keepdim=True)
    return 1 + (~(scores < best) & ~right).sum(1)


def chance_of_recall(answers: Tensor, pool: int, cutoff: int) -> float:
    """The recall of a random order, where each query has `answers` right ones among `pool` candidates."""
    drawn = torch.arange(min(cutoff, pool), dtype=torch.float64)
    all_wrong = ((pool - answers[:, None] - drawn).clamp(min=0) / (pool - drawn)).prod(1)
    return float(1 - all_wrong.mean())


def summarise(ranks: Tensor, answers: Tensor, pool: int) -> Json:
    return {
        **{f"r{cutoff}": float((ranks <= cutoff).double().mean()) for cutoff in CUTOFFS},
        "median_rank": float(ranks.double().quantile(0.5)),
        "queries": len(ranks),
        "pool": pool,
        "chance": {f"r{cutoff}": chance_of_recall(answers, pool, cutoff) for cutoff in CUTOFFS},
    }
