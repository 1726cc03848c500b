"""How large a head's attention logits can get. Their growth is a common way for training to diverge."""

import math
from collections.abc import Iterator

import numpy as np

import terrain
from terrain import Attention, Statistic, Undefined, Value, metric
from terrain_plugins.metrics._heads import (
    FUNCTIONAL,
    INFERRED,
    NO_HEADS,
    folds,
    is_latent,
    require_weights,
    turned_chance,
)

NORMED = "queries and keys are normalised, so this is the bound that their gains set"


@metric(
    "attention",
    by_default=False,
    largest=Statistic(
        "A head's largest q·k/√(head size), for inputs of rms 1", 0.1, relative=True, unchanged_by=FUNCTIONAL
    ),
)
def logit_scale(block: Attention) -> Iterator[Value]:
    """The largest singular value of each head's query-key form, in units of logits."""
    require_weights(block.q, block.k, "q")
    if not block.heads:
        raise Undefined(NO_HEADS)
    folded, note = folds(True, block.q, block.k, "q")
    size, widths = block.q.shape[0] // block.heads, (block.q.shape[1], block.k.shape[1])
    norms = [matrix.weight.wiring.after for matrix in (block.q, block.k)]
    if all(norm.divides for norm in norms):
        gains = [float(np.abs(np.asarray(norm.factor)).max()) if norm.factor else 1.0 for norm in norms]
        bound = math.prod(gains) * math.sqrt(size)
        yield from (Value("largest", bound, note=NORMED, head=head) for head in range(block.heads))
        return
    note = "; ".join(filter(None, [note, INFERRED if block.heads_inferred else None])) or None
    sides = block.by_head("q", folded), block.by_head("k", folded)
    queries, keys = (terrain.gram_root(block.head_products(x, x)) for x in sides)
    largest = terrain.singular_values(queries.mT @ keys)[:, 0]
    if is_latent(block):
        chance, spread = turned_chance(queries, keys, lambda sigma: sigma[:, 0])
    else:  # Gaussian queries and keys of the same rms
        norms_product = np.linalg.matrix_norm(queries) * np.linalg.matrix_norm(keys)
        chance, spread = np.outer(_chance(*widths, size), norms_product / math.sqrt(math.prod(widths)) / size)
    in_logits = math.sqrt(math.prod(widths) / size) * np.column_stack([largest, chance, spread])
    for head, (value, mean, sd) in enumerate(in_logits):
        yield Value("largest", value, mean, sd, note, head=head)


@terrain.once
def _chance(width: int, other_width: int, size: int) -> tuple[float, float]:
    largest = terrain.gaussian_spectra((width, other_width), size)[:, 0]
    return float(largest.mean()), float(largest.std(ddof=1))
