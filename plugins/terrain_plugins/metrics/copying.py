"""What each head does to the logit of the token that it attends to.

With a row of E and of U for each token, the matrix U·O·V·Eᵀ from tokens to logits has the eigenvalues of the
head-size V·(Eᵀ·U)·O. So one product over the vocabulary serves every head of a stack.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from terrain import Array, Matrix, Network, Site, Statistic, Undefined, Value, metric
from terrain_plugins.metrics._circuits import folded_block
from terrain_plugins.metrics._first_mlp import FirstMLP
from terrain_plugins.metrics._heads import FUNCTIONAL, positivity

DRAWS = 64
MLP_TOKENS = 8192  # at most, spread evenly over the vocabulary
BLOCK = 2**20  # values of a table that are held at a time


@metric(
    "model",
    by_default=False,
    direct=Statistic(
        "Σλ/Σ|λ| from the token table through a head to the logits: near +1 it copies, near −1 it suppresses",
        headline=7,
        unchanged_by=FUNCTIONAL,
    ),
    after_mlp=Statistic(
        "Σλ/Σ|λ| from the first MLP through a head to the logits: near +1 it copies, near −1 it suppresses",
        headline=8,
        unchanged_by=FUNCTIONAL,
    ),
)
def copying(model: Network) -> Iterator[Value]:
    """Whether each head raises or lowers the logit of the token that it attends to."""
    blocks = [site for site in model.chosen if site.is_block]
    if not blocks:
        raise Undefined("the model has no attention block")
    for place in dict.fromkeys((site.component, site.stack) for site in blocks):
        stack = [site for site in model.sites if (site.component, site.stack) == place]
        paths = {"direct": Path(model, partial(direct, model, stack))}
        paths["after_mlp"] = Path(model, partial(after_mlp, model, stack))
        for site in (site for site in blocks if (site.component, site.stack) == place):
            for name, path in paths.items():
                try:
                    if name == "after_mlp" and not site.layer:
                        raise Undefined("it comes before the first MLP")
                    values, spread = path.positivity(site)
                except Undefined as reason:
                    for head in range(site.heads) if site.heads else [None]:
                        yield Value(name, note=str(reason), head=head, at=site.address("v"))
                    continue
                for head, value in enumerate(values):
                    yield Value(name, value, 0, spread, head=head, at=site.address("v"))


class Path:
    """Eᵀ·U for one kind of E. It is worked out when a head first needs it."""

    def __init__(self, model: Network, product: Callable[[], Array]) -> None:
        self.model, self._product = model, product
        self._through: Array = None
        self._spreads: dict[int, float] = {}

    def positivity(self, site: Site) -> tuple[Array, float]:
        """Of each of a block's heads, and the spread that Gaussian heads would have."""
        block = folded_block(self.model, site)
        if block.v.weight.wiring.reads != block.o.weight.wiring.writes:
            raise Undefined("its values come from another sequence")
        if self._through is None:
            self._through = self._product()
        if self._through.shape != (block.v.shape[1], block.o.shape[0]):
            raise Undefined("the token table or the head is not as wide as the stream")
        if not bool(block.xp.all(block.xp.isfinite(self._through))):
            raise Undefined("a weight on its path has NaN or infinite values")
        v, o = block.by_head("v", folded=True), block.by_head("o", folded=True)
        cores = block.head_products(v @ self._through, o)
        return positivity(np.linalg.eigvals(cores)), self._spread(v.shape[1])

    def _spread(self, size: int) -> float:
        """Only the path's singular values matter to a Gaussian head."""
        if size not in self._spreads:
            sigma = np.linalg.svd(self.model.backend.get(self._through), compute_uv=False)
            rng = self.model.random("copying")
            heads = (rng.standard_normal((2, size, len(sigma))) for _ in range(DRAWS))
            cores = np.stack([(v * sigma) @ o.T for v, o in heads])
            self._spreads[size] = float(np.sqrt(np.mean(positivity(np.linalg.eigvals(cores)) ** 2)))
        return self._spreads[size]


def direct(model: Network, stack: Sequence[Site]) -> Array:
    table, head = ends(model, stack)
    return centred_product(shared_rows(table, head, 1))


def after_mlp(model: Network, stack: Sequence[Site]) -> Array:
    table, head = ends(model, stack)
    mlp = FirstMLP(model, stack, table.shape[1])
    stride = -(-table.shape[0] // MLP_TOKENS)
    return centred_product((mlp(tokens), logits) for tokens, logits in shared_rows(table, head, stride))


def ends(model: Network, stack: Sequence[Site]) -> tuple[Matrix, Matrix]:
    """The folded token table and head."""
    if any(site.norm and site.norm.on_stream for site in stack):
        raise Undefined("norms stand on the stream, so no direct path leads from a token to the logits")
    for site in stack:
        if site.table and site.unembedding and site.table.foldable and site.unembedding.foldable:
            table = model.open(site.table.folded, site.address("token"))
            return table, model.open(site.unembedding.folded, site.address("head"))
    raise Undefined("the adapter names no token table, last norm and head for this stack")


def shared_rows(table: Matrix, head: Matrix, stride: int) -> Iterator[tuple[Array, Array]]:
    """Blocks of the rows of every `stride`-th token that both have, in float64."""
    count, step = min(table.shape[0], head.shape[0]), stride * max(1, BLOCK // table.shape[1] // stride)
    for start in range(0, count, step):
        rows = slice(start, min(start + step, count))
        yield table.double(table.row_block(rows)[::stride]), head.double(head.row_block(rows)[::stride])


def centred_product(blocks: Iterable[tuple[Array, Array]]) -> Array:
    """Eᵀ·U with U's mean row taken off, since softmax ignores what all logits share."""
    totals: list[Array] = [0, 0, 0, 0]
    for tokens, logits in blocks:
        parts = tokens.mT @ logits, tokens.sum(axis=0), logits.sum(axis=0), len(tokens)
        totals = [total + part for total, part in zip(totals, parts, strict=True)]
    product, token_sum, logit_sum, count = totals
    return product - token_sum[:, None] * logit_sum / count
