"""Take the fingerprints of several models, as many at a time as cores and memory allow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from terrain.algebra.backend import Backend
from terrain.kinship.fingerprint import BUDGET, Fingerprint, fingerprint
from terrain.kinship.units import blocks
from terrain.model.loading import Model
from terrain.model.sites import Weight
from terrain.run.rows import Rows
from terrain.run.scheduling import local_pool, run_tasks
from terrain.run.tasks import Task


@dataclass(frozen=True)
class FingerprintTask(Task):
    """It makes no rows, and hands the fingerprint to `keep`. So it runs in this process, and not on a cluster."""

    model: Model
    keep: Callable[[Fingerprint], None]
    budget: int | None = BUDGET

    def measure(self, on: Backend) -> Rows:
        try:
            taken = fingerprint(self.model, self.budget)
        finally:
            if self.model.source:
                self.model.source.require_unchanged()
        self.keep(taken)
        return Rows()

    @property
    def weights(self) -> list[Weight]:
        return [weight for _, weight in self.model.layout.items()]

    @property
    def reads(self) -> list[Weight]:
        """None whole: a fingerprint says itself which ranges to fetch ahead."""
        return []

    @property
    def memory(self) -> int:
        return 4 * max((block.size for block in blocks(self.model.layout)), default=0)

    @property
    def cost(self) -> float:
        return min(self.model.layout.parameters, BUDGET)


def take_fingerprints(tasks: Sequence[FingerprintTask], workers: int | None, memory: float | None) -> None:
    if tasks:
        with local_pool("cpu", workers, memory) as pool:
            list(run_tasks(tasks, pool, None, "fingerprints"))
