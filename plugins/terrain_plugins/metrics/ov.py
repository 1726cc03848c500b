"""What each head writes, given what it reads: W_O·W_V."""

from collections.abc import Iterator

from terrain import Attention, Statistic, Undefined, Value, metric
from terrain_plugins.metrics._heads import NO_HEADS, head_values, require_weights


@metric(
    "attention",
    positivity=Statistic("Σλ/Σ|λ| of a head's W_O·W_V: near +1 it copies, near −1 it erases", headline=4),
    effective_rank=Statistic("How many directions a head's W_O·W_V uses", relative=True),
)
def ov(block: Attention) -> Iterator[Value]:
    """Whether each head copies or erases what it reads."""
    require_weights(block.v, block.o, "v")
    if not block.heads:
        raise Undefined(NO_HEADS, "v")
    yield from head_values(block, block.by_head("o"), block.by_head("v"), "v")
