"""A whole model as a metric sees it."""

from collections.abc import Collection, Sequence

import numpy as np

from terrain.algebra.attention import Attention
from terrain.algebra.backend import Backend
from terrain.algebra.derived import open_matrix
from terrain.algebra.matrix import Matrix
from terrain.aliases import Config
from terrain.files import digest
from terrain.model.sites import Address, Site, Weight

SPARE = 2**28  # bytes that a metric may hold beside one site's matrices


class Network:
    """Every site of a model. A weight is read when its matrix is used, and freed when that is dropped.

    Attributes:
        sites: All of them, with their weights' spaces and norms.
        chosen: Those that `--only` and `--layers` ask for. Rows about any other are dropped.
        config: The model's own, or empty.
        spare: The bytes that the scheduler sets aside for the metric, beside the matrices of one site.

    Example:
        for site in model.chosen:
            for address in map(site.address, site.weights):
                yield Value("norm", model[address].norm, at=address)
    """

    spare = SPARE

    def __init__(
        self,
        sites: Sequence[Site],
        chosen: Collection[Site],
        backend: Backend,
        seed: int = 0,
        config: Config | None = None,
    ) -> None:
        self.sites, self.chosen, self.config = sites, chosen, config or {}
        self.backend, self.xp, self.seed = backend, backend.xp, seed
        self._weights = {address: weight for site in sites for address, weight in site.items()}

    def __getitem__(self, address: Address) -> Matrix:
        """The weight at an address."""
        return self.open(self._weights[address], address)

    def __contains__(self, address: Address) -> bool:
        return address in self._weights

    def open(self, weight: Weight, address: Address) -> Matrix:
        """Any view of a weight, such as `weight.folded` or a site's `unembedding`."""
        return open_matrix(weight, address, self.backend, self.seed)

    def attention(self, site: Site) -> Attention:
        """A site whose `is_block` is true."""
        return Attention(site, {address.role: self.open(weight, address) for address, weight in site.items()})

    def random(self, purpose: str = "") -> np.random.Generator:
        """Seeded by the run and the purpose."""
        return np.random.default_rng(int(digest(self.seed, purpose), 16))
