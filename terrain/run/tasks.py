"""The unit of work. Threads, GPUs, a cluster and resuming all schedule these same picklable tasks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from terrain.algebra.attention import Attention
from terrain.algebra.backend import Backend, Vector, backend
from terrain.algebra.derived import open_matrix
from terrain.algebra.devices import card_failed
from terrain.algebra.matrix import STREAMED, Matrix, is_streamed
from terrain.algebra.network import Network
from terrain.aliases import Config
from terrain.checkpoint.lora import LowRankTensor
from terrain.errors import first_line
from terrain.files import without_home
from terrain.measure import Value
from terrain.model.sites import Address, Site, Weight
from terrain.run.choice import Choices
from terrain.run.rows import Cells, Rows, place_of
from terrain.sources.ahead import reading_ahead


@dataclass(frozen=True)
class Task(ABC):
    metrics: Choices
    seed: int

    def run(self, device: str) -> Rows:
        """Work that the GPU cannot do is done again on the CPU."""
        try:
            on = backend(device, self.metrics[0].precision if self.metrics else "auto")
            spans = (span for weight in self.reads for span in weight.spans())
            with on.working(), reading_ahead(spans):
                return replace(self.measure(on), device=device)
        except Exception as error:
            if device == "cpu" or not card_failed(error):
                raise
            cause = without_home(first_line(error))
        return replace(self.run("cpu"), fell_back=cause)

    @property
    def reads(self) -> list[Weight]:
        """The weights that it reads whole, in order, so that those of a streamed model are fetched ahead."""
        return self.weights

    @property
    def scopes(self) -> set[str]:
        return {choice.metric.on for choice in self.metrics}

    @abstractmethod
    def measure(self, on: Backend) -> Rows: ...

    @property
    @abstractmethod
    def weights(self) -> list[Weight]:
        """All that the task measures."""

    @property
    @abstractmethod
    def memory(self) -> int:
        """An estimate of its peak, in bytes."""

    @property
    def cost(self) -> float:
        """In proportion to its time: passes over the values, Gram products and eigenvalues."""
        return sum(2e7 + w.size * (400 + _short_side(w)) + 4 * _short_side(w) ** 3 for w in self.weights)


@dataclass(frozen=True)
class ProfileTask(Task):
    """Sites of one kind in consecutive layers. `before` is the site in the layer ahead of the first."""

    model: str
    sites: tuple[Site, ...]
    before: Site | None

    def measure(self, on: Backend) -> Rows:
        rows = Rows()

        def measure(scope: str, arguments: Iterable[object], *matrices: Matrix) -> None:
            rows.measure(self.model, self.metrics, scope, [*arguments], matrices, {"model": self.model})

        def opened(site: Site | None) -> dict[str, Matrix]:
            items = site.items() if site else ()
            return {at.role: open_matrix(w, at, on, self.seed, scopes == {"tensor"}) for at, w in items}

        scopes = self.scopes
        previous = opened(self.before)
        for site in self.sites:
            current = opened(site)
            whole_block = site.is_block and "attention" in scopes
            for role in (role for role, weight in site.weights.items() if not weight.is_product):
                matrix = current[role] if whole_block or "layers" in scopes else current.pop(role)
                if not matrix.is_vector:
                    measure("matrix", [matrix], matrix)
                    if site.layer is not None:
                        measure("layers", [matrix, previous.pop(role, None)], matrix)
                measure("tensor", [matrix], matrix)
            if whole_block:
                measure("attention", [Attention(site, current)], *current.values())
            previous = current if "layers" in scopes else {}
        return rows

    @property
    def weights(self) -> list[Weight]:
        return [weight for site in self.sites for weight in site.weights.values()]

    @property
    def reads(self) -> list[Weight]:
        return [*(self.before.weights.values() if self.before else ()), *self.weights]

    @property
    def memory(self) -> int:
        sizes = [_memory(weight) for weight in self.sites[-1].weights.values()]
        if self.sites[-1].is_block and "attention" in self.scopes:
            return sum(sizes) + 3 * max(sizes)
        return sum(sizes) + 2 * max(sizes) if "layers" in self.scopes else 2 * max(sizes)


@dataclass(frozen=True)
class ModelTask(Task):
    """Metrics of the whole model. They may read any of `sites`, and their rows are about the `chosen` ones."""

    model: str
    sites: tuple[Site, ...]
    chosen: tuple[Site, ...]
    config: Config

    def measure(self, on: Backend) -> Rows:
        rows, network = Rows(), Network(self.sites, self.chosen, on, self.seed, self.config)
        weights = {address: weight for site in self.sites for address, weight in site.items()}
        chosen = {address: weight for site in self.chosen for address, weight in site.items()}
        first = next(iter(chosen))

        def filing(value: Value) -> Cells | None:
            at, other = value.at or first, value.other
            place = place_of(weights[at], at)
            if other:
                place |= {
                    "other_tensor": weights[other].key,
                    "other_stack": other.stack,
                    "other_layer": other.layer,
                }
            return place if at in chosen else None

        rows.measure(
            self.model, self.metrics, "model", [network], [network[first]], {"model": self.model}, filing
        )
        return rows

    @property
    def weights(self) -> list[Weight]:
        return [weight for site in self.sites for weight in site.weights.values()]

    @property
    def memory(self) -> int:
        sizes = [[_memory(weight) for weight in site.weights.values()] for site in self.sites]
        return Network.spare + max(sum(own) + 3 * max(own) for own in sizes)


@dataclass(frozen=True)
class Operand:
    """One model's weight in a comparison, with its spectrum if a profile has stored it."""

    model: str
    address: Address
    weight: Weight = field(compare=False)
    spectrum: Vector | None = field(default=None, compare=False)

    @property
    def memory(self) -> int:
        return _memory(self.weight)


@dataclass(frozen=True)
class Pair:
    """`aligned` has the two weights in the same coordinates, where they are not stored so."""

    result: str
    a: Operand
    b: Operand
    base: Operand | None = None
    aligned: tuple[Weight, Weight] | None = field(default=None, compare=False)

    @property
    def operands(self) -> list[Operand]:
        return [self.a, self.b, *filter(None, [self.base])]


@dataclass(frozen=True)
class CompareTask(Task):
    """Pairs that share weights. Each weight is read and decomposed once, and freed after its last pair."""

    pairs: tuple[Pair, ...]

    def measure(self, on: Backend) -> Rows:
        rows = Rows()
        last_use = {operand: pair for pair in self.pairs for operand in pair.operands}
        held: dict[Operand, Matrix] = {}
        for pair in self.pairs:
            for operand in set(pair.operands) - held.keys():
                held[operand] = open_matrix(operand.weight, operand.address, on, self.seed)
                if operand.spectrum is not None:
                    held[operand].singular_values = operand.spectrum
            self._measure_pair(rows, pair, [held[operand] for operand in pair.operands])
            held = {operand: matrix for operand, matrix in held.items() if last_use[operand] is not pair}
        return rows

    def _measure_pair(self, rows: Rows, pair: Pair, matrices: list[Matrix]) -> None:
        a, b = matrices[:2]
        columns: Cells = {
            "model": pair.a.model,
            "other_model": pair.b.model,
            "other_tensor": b.weight.key,
            "other_stack": b.address.stack,
            "other_layer": b.address.layer,
        }
        if not (a.is_vector or b.is_vector):
            rows.measure(pair.result, self.metrics, "pair", [a, b], [a, b], columns)
        if pair.base:
            rows.measure(pair.result, self.metrics, "merge", matrices, [a], columns)
        if pair.aligned:
            a, b = (
                held if weight is held.weight else open_matrix(weight, held.address, held.backend, self.seed)
                for weight, held in zip(pair.aligned, (a, b), strict=True)
            )
        rows.measure(pair.result, self.metrics, "tensor_pair", [a, b], [a], columns)

    @property
    def weights(self) -> list[Weight]:
        return [operand.weight for pair in self.pairs for operand in pair.operands]

    @property
    def memory(self) -> int:
        sizes = [operand.memory for operand in {o for pair in self.pairs for o in pair.operands}]
        # A weight whose rows are moved is read whole, beside its copy.
        moved = (
            8 * weight.size for pair in self.pairs for weight in pair.aligned or () if not weight.streams
        )
        return sum(sizes) + 2 * max(sizes) + 2 * max(moved, default=0)


def _short_side(weight: Weight) -> int:
    if isinstance(weight.stored, LowRankTensor):
        return weight.stored.down.shape[0]
    return min(weight.shape[0], weight.size // weight.shape[0]) if weight.is_matrix else 1


def _memory(weight: Weight) -> int:
    """The float32 values, unless they are streamed, and a float64 Gram matrix."""
    return 4 * (STREAMED if is_streamed(weight) else weight.size) + 8 * _short_side(weight) ** 2
