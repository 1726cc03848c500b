"""A probe as the one task of a job: run each model in turn, and then compare their layers."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from terrain.algebra.backend import Backend, backend
from terrain.algebra.fallback import or_on_cpu
from terrain.aliases import Json
from terrain.errors import TerrainError, first_line
from terrain.files import without_home
from terrain.measure import Undefined, Value
from terrain.model.sites import Weight
from terrain.probing.activations import LayerPairs, PairValue
from terrain.probing.samples import MOST_PAIRED
from terrain.probing.subjects import Method, Seen, Subject
from terrain.probing.tallies import Tallies, null_values, pair_values
from terrain.run.choice import Choice
from terrain.run.rows import Rows, as_row
from terrain.run.tasks import Task

Columns = Json  # some of a row's cells
Layer = tuple[Columns, Tensor]  # where its rows are filed, and a row for each sample
_OTHER = ("model", "tensor", "stack", "layer")


@dataclass(frozen=True)
class ProbeTask(Task):
    result: str
    subjects: Sequence[Subject]
    method: Method

    @property
    def weights(self) -> list[Weight]:
        return [weight for subject in self.subjects for _, weight in subject.model.layout.items()]

    @property
    def memory(self) -> int:
        return 4 * max(subject.model.layout.parameters for subject in self.subjects)

    def run(self, device: str) -> Rows:
        if all(subject.live is not None for subject in self.subjects):
            return self.measure(backend("cpu"))  # a caller's module runs where it is, and is never moved
        causes: list[str] = []
        rows = or_on_cpu(lambda where: self.measure(backend(where)), device, causes.append)
        return replace(rows, fell_back=causes[0] if causes else None)

    def measure(self, on: Backend) -> Rows:
        rows, sides, counts = Rows(), [], set()
        for subject in self.subjects:
            seen = subject.run(self.metrics, self.method, self.seed, on.device)
            rows.device = seen.device
            counts.add(seen.samples)
            sides.append(self._file_taps(rows, subject, seen))
        if len(counts) > 1 and "layer_pairs" in self.scopes:
            raise TerrainError(
                f"the two models' data must pair up, and has {min(counts)} and {max(counts)} samples"
            )
        if "layer_pairs" in self.scopes and all(sides):
            self._compare(rows, sides[0], sides[-1])
        return rows

    def _file_taps(self, rows: Rows, subject: Subject, seen: Seen) -> list[Layer]:
        """File each tap's values, and return the layers that can be compared."""
        stored = dict(subject.model.layout.items())

        def place(tallies: Tallies) -> Columns:
            address = tallies.tap.address
            module = tallies.name or str(address)
            return {
                "model": subject.model.name,
                "tensor": stored[address].key if address in stored else module,
                **address._asdict(),
                "shape": [tallies.tokens, tallies.width],
                "dtype": self.method.dtype,
            }

        for tallies in seen.tallies:
            values = tallies.values()
            for choice in tallies.metrics:
                if choice.name in values:
                    self._file(rows, choice, ((value, place(tallies)) for value in values[choice.name]))
                else:
                    self._fail(rows, choice, tallies.failures[choice.name])
        layers = []
        for kept in seen.rows:
            try:
                matrix = kept.matrix(min(seen.samples, MOST_PAIRED))
                layers.append((place(kept.tallies) | {"shape": list(matrix.shape)}, matrix))
            except Undefined as reason:
                for choice in self._on_pairs:
                    nulls = null_values(choice.metric, reason)[:1]
                    self._file(rows, choice, ((value, place(kept.tallies)) for value in nulls))
        return layers

    @property
    def _on_pairs(self) -> list[Choice]:
        return [choice for choice in self.metrics if choice.metric.on == "layer_pairs"]

    def _compare(self, rows: Rows, first: list[Layer], second: list[Layer]) -> None:
        a = [matrix for _, matrix in first]
        b = a if first is second else [matrix for _, matrix in second]
        pairs = LayerPairs(a, b, _rivals(first, second), self.seed)

        def placed(choice: Choice) -> Iterable[tuple[Value, Columns]]:
            for value in pair_values(choice.metric, pairs, choice.settings):
                i, j = value.layers if isinstance(value, PairValue) else (0, 0)
                yield value, first[i][0] | {f"other_{column}": second[j][0][column] for column in _OTHER}

        for choice in self._on_pairs:
            self._file(rows, choice, placed(choice))

    def _file(self, rows: Rows, choice: Choice, values: Iterable[tuple[Value, Columns]]) -> None:
        try:
            cells = [
                as_row(value, choice.metric.statistics) | at | {"metric": choice.name} for value, at in values
            ]
            lines = [json.dumps(row, allow_nan=False) for row in cells]
        except TerrainError, MemoryError:
            raise
        except Exception as error:
            self._fail(rows, choice, f"{type(error).__name__}: {first_line(error)}")
        else:
            rows.lines.setdefault(self.result, {}).setdefault(choice.name, []).extend(lines)

    def _fail(self, rows: Rows, choice: Choice, cause: str) -> None:
        rows.failures[self.result].setdefault(f"metric {choice.name}", without_home(cause))


def _rivals(first: list[Layer], second: list[Layer]) -> np.typing.NDArray[np.bool_]:
    """Within one model, the best pair is sought across its stacks; or, if it has one, among distinct layers."""
    if first is not second:
        return np.ones((len(first), len(second)), bool)
    stacks = np.array([f"{at['component']} {at['stack']}" for at, _ in first])
    across = stacks[:, None] != stacks[None, :]
    return np.triu(across if across.any() else np.ones_like(across), 1)
