"""Look for damage in one pass over the weights, and for changes from a base."""

from collections.abc import Collection
from dataclasses import replace
from typing import Unpack

from terrain.api.bases import load_together
from terrain.api.jobs import Job, Kinds, run_jobs
from terrain.api.keywords import Keywords, ModelLike
from terrain.api.options import Names, Options
from terrain.api.profiling import profile_loaded
from terrain.errors import TerrainError
from terrain.measure import Metric
from terrain.model.loading import Model
from terrain.model.sites import Address
from terrain.registry import plugins
from terrain.results.result import Result
from terrain.results.table import joined
from terrain.run.choice import Choice, Choices
from terrain.run.pairing import mismatches, pair_in_place, tied_weights, without_idle_aliases
from terrain.run.planning import compare_tasks
from terrain.run.tasks import CompareTask, Operand, Pair


def check(
    model: ModelLike,
    *,
    against: ModelLike | None = None,
    only_changed: Names = None,
    ignore: Names = None,
    strict: bool = False,
    name: str | None = None,
    **options: Unpack[Keywords],
) -> Result:
    """Is a model broken? Each weight is read once, none is decomposed, and nothing is stored.

    Args:
        model: A preset, Hub id, path, `torch.nn.Module` or state dict.
        against: The model that it was made from. Missing, extra, reshaped and runaway tensors are findings.
        only_changed: Globs for the tensors that may differ from `against`. Any other change is a finding.
        ignore: Findings to accept, each as `KIND` or `KIND:GLOB`.
        strict: Count notices, such as dead filters, as findings.
        name: What to call the model.
        options: Those of `profile` that name a model or say where to compute.

    Returns:
        A result whose `findings` is empty only if every weight was read and found sound.

    Example:
        >>> assert not terrain.check("runs/final", against="t5-small", only_changed="decoder.*").findings
    """
    if only_changed is not None and against is None:
        raise TerrainError("--only-changed needs --against, to say what the model has changed from")
    if refused := options.keys() & {"metrics", "settings", "out", "layers", "view"}:
        raise TerrainError(f"check takes no {min(refused)}; use profile")
    # Reading is the limit, so a GPU only adds its start.
    run = Options.of(check, {"device": "cpu", **options, "out": None})
    kinds = run.kinds()
    loaded, base = (run.load(model, name), None) if against is None else load_together(run, [model], against)
    loaded = replace(loaded, name=name or loaded.name)
    if not loaded.layout.faults and not any(at.kind in kinds for at, _ in loaded.layout.items()):
        raise TerrainError(f"{loaded.name} has no {' or '.join(sorted(kinds))} weights to check")
    result = check_loaded(loaded, run, kinds)
    tables = [result.table]
    metadata = result.metadata | {"command": "check", "strict": strict, "ignore": ignored_kinds(ignore)}
    if base:
        changes = _changes(base, loaded, run)
        tables.append(changes.table.replace_schema_metadata(result.table.schema.metadata))
        metadata |= {
            "against": base.record(),
            "only_changed": None if only_changed is None else _listed(only_changed),
            **{key: changes.metadata[key] for key in ("unpaired", "reshaped")},
            **{key: metadata[key] | changes.metadata[key] for key in ("metrics", "failures")},
        }
    return Result(joined(tables, metadata))


def check_metrics(scope: str) -> list[Choice]:
    """Every installed metric on single tensors, or on pairs of them. None is let decompose."""
    chosen = {
        name: p.value.settings
        for name, p in plugins(Metric).working.items()
        if p.value.on == scope and p.value.by_default
    }
    return [
        Choice(name, settings | {"decompose": False} if "decompose" in settings else settings)
        for name, settings in sorted(chosen.items())
    ]


def check_loaded(model: Model, run: Options, kinds: Kinds) -> Result:
    model.require_values()
    return profile_loaded(model, check_metrics("tensor"), replace(run, only=list(kinds), out=None))


def _changes(base: Model, model: Model, run: Options) -> Result:
    base.require_values()
    before, after = (dict(each.layout.items()) | each.layout.aliases for each in (base, model))
    places = without_idle_aliases(pair_in_place(before, after), base.layout, model.layout)
    for tables in [*_under_head(base, model), *(pair[::-1] for pair in _under_head(model, base))]:
        places = [(a, b) for a, b in places if a != tables[0] and b != tables[1]] + [tables]

    def plan(ids: Collection[str], chosen: Choices, kinds: Kinds) -> list[CompareTask]:
        pairs = [
            Pair("changes", Operand("base", a, before[a]), Operand(model.name, b, after[b]))
            for a, b in places
            if a.kind in kinds
        ]
        return compare_tasks(pairs, chosen, run.seed, 0)

    job = Job(
        "changes", [base, model], {}, lambda kinds: mismatches(places, base.layout, model.layout, kinds)
    )
    return run_jobs([job], check_metrics("tensor_pair"), plan, run, f"{model.name} against {base.name}")[0]


def _under_head(tied: Model, other: Model) -> list[tuple[Address, Address]]:
    """One model's tied table, and the other's head, if the other stores the two under that name alone."""
    heads = {weight.key for at, weight in tied_weights(tied.layout).items() if at.role == "head"}
    shared = {tied.layout.tied.get(key, key) for key in heads}
    tables = [at for at, weight in tied.layout.items() if at.role == "token" and weight.key in shared]
    stored = [at for at, _ in other.layout.items() if at.role in ("token", "head")]
    has_one_head = [at.role for at in stored] == ["head"]
    if len(tables) == 1 and has_one_head and other.config.get("tie_word_embeddings") is not False:
        return [(tables[0], stored[0])]
    return []


def _listed(names: Names) -> list[str]:
    entries = [names] if isinstance(names, str) else names
    return [part.strip() for entry in entries or () for part in entry.split(",") if part.strip()]


def ignored_kinds(names: Names) -> list[tuple[str, str]]:
    """Kinds and globs. `dead-neurons` and `dead_neurons` are `dead neurons`."""
    parts = (entry.partition(":") for entry in _listed(names))
    return [(kind.lower().replace("-", " ").replace("_", " "), glob or "*") for kind, _, glob in parts]
