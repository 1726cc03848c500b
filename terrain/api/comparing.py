"""Measure models against each other."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Unpack

from terrain.algebra.backend import Vector
from terrain.aliases import Json
from terrain.api.bases import load_together
from terrain.api.checking import check_loaded
from terrain.api.jobs import Job, Kinds, run_jobs, stored_unless_in_memory
from terrain.api.keywords import Keywords, ModelLike
from terrain.api.options import Names, Options
from terrain.errors import TerrainError
from terrain.measure import PAIR_SCOPES
from terrain.model.loading import Model
from terrain.model.sites import Address
from terrain.results.readings import conclude
from terrain.results.result import Result, read
from terrain.results.store import DEFAULT_FOLDER, Slot, names_a_file
from terrain.results.table import peek
from terrain.run.aligning import Known, Meeting, read_side_by_side
from terrain.run.choice import Choices
from terrain.run.pairing import mismatches
from terrain.run.planning import compare_tasks
from terrain.run.scheduling import memory_budget
from terrain.run.tasks import CompareTask, Operand, Pair


def compare(
    a: ModelLike,
    b: ModelLike,
    *,
    base: ModelLike | None = None,
    stacks: Names = None,
    **options: Unpack[Keywords],
) -> Result:
    """Compare two models, weight by weight, and store the result.

    Args:
        a: A preset, Hub id, path, `torch.nn.Module` or state dict.
        b: The same, for the second model.
        base: A model that both were made from. Their changes from it are then compared too.
        stacks: Pairs stacks whose names differ, as in `"encoder:text"`.
        options: Those of `profile`.

    Returns:
        A row for each statistic of each pair of weights. `summary` gives the verdict.

    Example:
        terrain.summary(terrain.compare("t5-small", "runs/final"))["verdict"]
    """
    return compare_all([a, b], base=base, stacks=stacks, **options)[0]


def compare_all(
    models: Sequence[ModelLike],
    *,
    base: ModelLike | None = None,
    stacks: Names = None,
    **options: Unpack[Keywords],
) -> list[Result]:
    """Compare every two of the models, reading and decomposing each weight once where memory allows.

    Args:
        models: Two or more.
        base: As for `compare`.
        stacks: As for `compare`.
        options: Those of `profile`.

    Returns:
        A result for each pair, in the order of `itertools.combinations`.

    Example:
        ab, ac, bc = terrain.compare_all(["runs/a", "runs/b", "runs/c"])
    """
    run = Options.of(compare_all, options)
    metrics = run.choose_metrics(PAIR_SCOPES if base is None else (*PAIR_SCOPES, "merge"), "comparison")
    if len(models) < 2:
        raise TerrainError("a comparison needs at least two models")
    if len(models) > 2 and names_a_file(run.out):
        raise TerrainError("several comparisons do not fit in one file; give --out a folder")
    given = _stack_pairs(stacks)
    loaded = named_apart(load_together(run, models, base))
    run = stored_unless_in_memory(run, options, loaded)
    sides = [_Side(model, run) for model in loaded]
    base_side = None if base is None else sides.pop()
    record = {"command": "compare", "stacks": given, "seed": run.seed}
    comparisons = [
        _Comparison(str(i), a, b, base_side, given) for i, (a, b) in enumerate(combinations(sides, 2))
    ]

    def plan(ids: Collection[str], chosen: Choices, kinds: Kinds) -> list[CompareTask]:
        wanted = [comparisons[int(number)] for number in ids]
        involved = {id(side): side for each in wanted for side in (each.a, each.b, each.base) if side}
        read_side_by_side(involved.values(), run.workers, run.memory)
        pairs = [pair for each in wanted for pair in each.pairs(kinds)]
        return compare_tasks(pairs, chosen, run.seed, memory_budget(run.memory) // 2)

    jobs = [
        Job(c.id, [side.model for side in (c.a, c.b, c.base) if side], record, c.details) for c in comparisons
    ]
    return run_jobs(jobs, metrics, plan, run, " vs ".join(side.model.name for side in sides))


@dataclass
class _Side(Known):
    run: Options
    _checks: dict[frozenset[str], Json] = field(default_factory=dict)

    @cached_property
    def spectra(self) -> dict[Address, Vector]:
        """From a stored profile of the same weights."""
        if self.run.force or self.run.out is None:
            return {}
        out = Path(self.run.out)
        for folder in (out.parent if names_a_file(out) else out, Path(DEFAULT_FOLDER)):
            path = Slot(folder, [self.model.name], [self.model.origin], "").path
            stored = peek(path) or {}
            same_weights = [model["fingerprint"] for model in stored.get("models", ())] == [
                self.model.fingerprint
            ]
            if same_weights and stored["metrics"].get("spectrum", {}).get("precision") in (
                "float64",
                self.run.precision,
            ):
                result = read(path)
                rows = result.rows("spectrum", "singular_values")  # no plugin can take this metric's name
                return {row.address: values.copy() for row in rows if len(values := result.array(row))}
        return {}

    def operand(self, address: Address) -> Operand:
        return Operand(self.model.name, address, self.weights[address], self.spectra.get(address))

    def checks(self, kinds: Kinds) -> Json:
        """What `check` says of this model alone."""
        if (key := frozenset(kinds)) not in self._checks:
            result = check_loaded(self.model, self.run, kinds)
            found = conclude(result)
            self._checks[key] = {
                "findings": [asdict(finding) for finding in found.findings],
                "notices": [asdict(notice) for notice in found.notices],
                "checked": bool(found.checked) and not (result.failures or found.failures),
            }
        return self._checks[key]


@dataclass
class _Comparison:
    id: str
    a: _Side
    b: _Side
    base: _Side | None
    stacks: list[tuple[str, str]]

    @cached_property
    def meeting(self) -> Meeting:
        meeting = Meeting(self.a, self.b, self.stacks)
        try:
            meeting.pair()
        except TerrainError as error:
            if not (self.a.model.layout.faults or self.b.model.layout.faults):  # or those are the answer
                raise TerrainError(f"{self.a.model.name} and {self.b.model.name}: {error}") from error
        return meeting

    def pairs(self, kinds: Kinds) -> list[Pair]:
        bases, aligned = {}, self.meeting.alignment.weights
        if self.base:
            bases = {a: self.base.operand(b) for a, b in Meeting(self.a, self.base).pair().pairs}
        return [
            Pair(self.id, self.a.operand(a), self.b.operand(b), bases.get(a), aligned.get(a))
            for a, b in self.meeting.pairing.pairs
            if a.kind in kinds and self.a.model.measures(a)
        ]

    def details(self, kinds: Kinds) -> Json:
        pairing, layouts = self.meeting.pairing, (self.a.model.layout, self.b.model.layout)
        return {
            "layer_map": pairing.layer_map,
            "layers_by": pairing.layers_by,
            **mismatches(pairing.pairs, *layouts, kinds, self.meeting.alignment.resized),
            "alignment": self.meeting.record(),
            "checks": [side.checks(kinds) for side in (self.a, self.b)],
        }


def _stack_pairs(stacks: Names) -> list[tuple[str, str]]:
    texts = [stacks] if isinstance(stacks, str) else stacks
    pairs = [entry.strip().partition(":")[::2] for text in texts or () for entry in text.split(",")]
    if not all(a and b for a, b in pairs):
        raise TerrainError("--stacks takes pairs of names, as in --stacks encoder:text")
    return pairs


def named_apart(models: list[Model]) -> list[Model]:
    """Two models of one name, such as `run1/final` and `run2/final`, are numbered."""
    counts = Counter(model.name for model in models)
    return [replace(m, name=f"{m.name}-{i}") if counts[m.name] > 1 else m for i, m in enumerate(models, 1)]
