"""Measure models against each other."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

from terrain.algebra.backend import Vector
from terrain.api.jobs import Job, run_jobs, stored_unless_in_memory
from terrain.api.options import Names, Options
from terrain.errors import TerrainError
from terrain.measure import PAIR_SCOPES
from terrain.model.loading import Model
from terrain.model.sites import Address, Weight
from terrain.results.result import Result, read
from terrain.results.store import DEFAULT_FOLDER, Slot, names_a_file
from terrain.results.table import peek
from terrain.run.pairing import Pairing, pair_up
from terrain.run.planning import compare_tasks
from terrain.run.scheduling import memory_budget
from terrain.run.tasks import CompareTask, Operand, Pair


def compare(a: Any, b: Any, *, base: Any = None, stacks: Names = None, **options: Any) -> Result:
    """Compare two models, weight by weight, and store the result. The options are those of `profile`.

    With `base`, the two models' changes from it are compared too. `stacks="encoder:text"` pairs stacks
    whose names differ.
    """
    return compare_all([a, b], base=base, stacks=stacks, **options)[0]


def compare_all(
    models: Sequence[Any], *, base: Any = None, stacks: Names = None, **options: Any
) -> list[Result]:
    """Compare every two of the models, reading and decomposing each weight once where memory allows."""
    run = Options(**options)
    metrics = run.choose_metrics(PAIR_SCOPES if base is None else (*PAIR_SCOPES, "merge"), "comparison")
    if len(models) < 2:
        raise TerrainError("a comparison needs at least two models")
    if len(models) > 2 and names_a_file(run.out):
        raise TerrainError("several comparisons do not fit in one file; give --out a folder")
    given = _stack_pairs(stacks)
    loaded = _named_apart([run.load(model) for model in [*models, *([] if base is None else [base])]])
    run = stored_unless_in_memory(run, options, loaded)
    sides = [_Side(model, run) for model in loaded]
    base_side = None if base is None else sides.pop()
    record = {"command": "compare", "stacks": given, **run.record(metrics)}
    comparisons = [
        _Comparison(str(i), a, b, base_side, given) for i, (a, b) in enumerate(combinations(sides, 2))
    ]

    def plan(ids: Collection[str]) -> list[CompareTask]:
        pairs = [pair for comparison in comparisons if comparison.id in ids for pair in comparison.pairs()]
        return compare_tasks(pairs, metrics, run.seed, memory_budget(run.memory) // 2)

    jobs = [
        Job(c.id, [side.model for side in (c.a, c.b, c.base) if side], record, c.details) for c in comparisons
    ]
    return run_jobs(jobs, plan, run, " vs ".join(side.model.name for side in sides))


@dataclass
class _Side:
    model: Model
    run: Options

    @cached_property
    def weights(self) -> dict[Address, Weight]:
        self.model.require_values()
        return dict(self.model.layout.items())

    @cached_property
    def chosen(self) -> list[Address]:
        kinds = self.run.kinds()
        return [address for address in self.weights if address.kind in kinds]

    @cached_property
    def spectra(self) -> dict[Address, Vector]:
        """From a stored profile of the same weights."""
        if self.run.force or self.run.out is None:
            return {}
        out = Path(self.run.out)
        for folder in (out.parent if names_a_file(out) else out, Path(DEFAULT_FOLDER)):
            path = Slot(folder, [self.model.name], [self.model.origin], "").path
            if [model["fingerprint"] for model in (peek(path) or {}).get("models", ())] == [
                self.model.fingerprint
            ]:
                result = read(path)
                rows = (
                    row
                    for key in result.statistics
                    if key[1] == "singular_values"
                    for row in result.rows(*key)
                )
                return {row.address: values.copy() for row in rows if len(values := result.array(row))}
        return {}

    def operand(self, address: Address) -> Operand:
        return Operand(self.model.name, address, self.weights[address], self.spectra.get(address))


@dataclass
class _Comparison:
    id: str
    a: _Side
    b: _Side
    base: _Side | None
    stacks: list[tuple[str, str]]

    @cached_property
    def pairing(self) -> Pairing:
        try:
            pairing = pair_up(self.a.weights, self.b.weights, self.stacks)
            chosen = set(self.a.chosen)
            pairing.pairs = [pair for pair in pairing.pairs if pair[0] in chosen]
            if not pairing.pairs:
                raise TerrainError(
                    "no weights have the same kind, role and layer in both; see `terrain inspect`"
                )
        except TerrainError as error:
            raise TerrainError(f"{self.a.model.name} and {self.b.model.name}: {error}") from error
        return pairing

    def pairs(self) -> list[Pair]:
        bases = {}
        if self.base:
            bases = {a: self.base.operand(b) for a, b in pair_up(self.a.weights, self.base.weights).pairs}
        return [
            Pair(self.id, self.a.operand(a), self.b.operand(b), bases.get(a)) for a, b in self.pairing.pairs
        ]

    def details(self) -> dict[str, Any]:
        unpaired = []
        for side, addresses in zip((self.a, self.b), zip(*self.pairing.pairs, strict=True), strict=True):
            paired = set(addresses)
            unpaired.append({str(at): side.weights[at].key for at in side.chosen if at not in paired})
        pairing = self.pairing
        return {"layer_map": pairing.layer_map, "layers_by": pairing.layers_by, "unpaired": unpaired}


def _stack_pairs(stacks: Names) -> list[tuple[str, str]]:
    entries = [
        entry for text in ([stacks] if isinstance(stacks, str) else stacks or ()) for entry in text.split(",")
    ]
    pairs = [entry.strip().partition(":")[::2] for entry in entries]
    if not all(a and b for a, b in pairs):
        raise TerrainError("--stacks takes pairs of names, as in --stacks encoder:text")
    return pairs


def _named_apart(models: list[Model]) -> list[Model]:
    """Two models of one name, such as `run1/final` and `run2/final`, are numbered."""
    counts = Counter(model.name for model in models)
    return [replace(m, name=f"{m.name}-{i}") if counts[m.name] > 1 else m for i, m in enumerate(models, 1)]
