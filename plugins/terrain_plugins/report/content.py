"""A report's words and tables, which the page and the Markdown share."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import terrain
from terrain import Result

from .numbers import kind_name, mean_gap, name, number, ordered_keys, signed
from .zoo import Zoo, compared, shared_statistics

MOST_FINDINGS = 200
MOST_CHANGES = 10
CHANCE = (
    "Chance is what random matrices of the same shape or spectrum give. A value is beyond chance if it is more "
    "than four standard deviations away, and the gap is large enough to matter."
)


@dataclass(frozen=True)
class Table:
    """Columns from `words` on hold numbers."""

    title: str
    header: list[str]
    rows: list[list[str]]
    words: int = 1


@dataclass(frozen=True)
class Account:
    """What one result says. `lead` is its verdict, or its count of findings."""

    label: str
    lead: str
    verdict: str | None
    alarming: bool
    remarks: list[str]
    models: list[str]
    cautions: list[str]
    first: list[Table]
    details: list[Table]


def account(label: str, result: Result) -> Account:
    summary = terrain.summary(result)
    findings, remarks = summary["findings"], list(summary["remarks"])
    if result.is_comparison:
        lead = remarks.pop(0) if remarks else "No verdict"
    elif findings:
        kinds = ", ".join(f"{kind} ({n})" for kind, n in Counter(f["kind"] for f in findings).most_common())
        lead = f"{len(findings)} finding{'s' if findings[1:] else ''}: {kinds}"
    else:
        lead = "No findings"
    first = [_findings(findings), _changes(summary.get("changes", [])), _headlines(result)]
    return Account(
        label=label,
        lead=lead,
        verdict=summary.get("verdict"),
        alarming=bool(findings),
        remarks=[*remarks, *_pairing(summary)],
        models=[_model(model) for model in summary["models"]],
        cautions=[*_cautions(result, summary)],
        first=[table for table in first if table.rows],
        details=[table for table in (_statistics(result), _left_out(summary)) if table.rows],
    )


def gaps_table(zoo: Zoo, title: str) -> Table:
    statistics = shared_statistics(zoo)
    rows = [
        [label, *(signed(mean_gap(compared(result, key), s), s) for key, s in statistics.items())]
        for label, result in zoo.items()
    ]
    return Table(title, ["result", *map(name, statistics)], rows)


def split(results: Zoo) -> dict[str, Zoo]:
    """Profiles and comparisons have different statistics, so each stands beside its own kind."""
    return {
        noun: {label: result for label, result in results.items() if result.is_comparison == comparisons}
        for noun, comparisons in (("models", False), ("comparisons", True))
    }


def _model(model: Mapping[str, Any]) -> str:
    facts = [f"{model['parameters']:,} parameters" + (" in a low-rank update" if model["update"] else "")]
    if model["untrained"]:
        facts.append("freshly initialised, not trained")
    elif model["repo"]:
        facts.append(f"{model['repo']} at {model['revision'][:7]}")
    facts.append(f"adapter {', '.join(model['adapters'])}" if model["adapters"] else "no adapter matched")
    return f"{model['name']}: {' · '.join(facts)}"


def _pairing(summary: Mapping[str, Any]) -> Iterator[str]:
    for stack, method in summary.get("layers_by", {}).items():
        if method != "position":
            layers = ", ".join("–" if n is None else str(n) for n in summary["layer_map"][stack])
            yield f"The layers of {stack or 'the model'}, paired by {method}, meet the second model's {layers}."


def _cautions(result: Result, summary: Mapping[str, Any]) -> Iterator[str]:
    if summary["only"]:
        yield f"Only these weights were measured: {', '.join(map(kind_name, summary['only']))}."
    checks = {"dead_neurons", "health", "sketch", "spectrum"} - result.metadata["metrics"].keys()
    if checks and not result.is_comparison:
        yield f"Some findings need metrics that were not run: {', '.join(sorted(checks))}."
    for plugin, cause in summary["failures"].items():
        yield f"The {plugin} failed, so its part is missing: {cause}"


def _findings(findings: list[dict[str, str]]) -> Table:
    """Where there are too many, each kind keeps its share, so that a rare one is not crowded out."""
    kinds = Counter(finding["kind"] for finding in findings)
    share = len(findings) if len(findings) <= MOST_FINDINGS else max(1, MOST_FINDINGS // len(kinds))
    seen: Counter[str] = Counter()
    rows = []
    for finding in findings:
        seen[finding["kind"]] += 1
        if seen[finding["kind"]] <= share:
            rows.append([finding["kind"], finding["tensor"], finding["text"]])
    more = [
        [kind, f"{n - share} more", "Listed by terrain profile --json."]
        for kind, n in kinds.items()
        if n > share
    ]
    return Table("Findings", ["finding", "tensor", "what it means"], rows + more, words=3)


def _changes(changes: list[dict[str, Any]]) -> Table:
    rows = [
        [c["tensor"], f"{c['relative_change']:.2%}", f"{c['rank']} of {c['full_rank']}" if c["rank"] else "–"]
        for c in ([change for change in changes if change["matrix"]] or changes)[:MOST_CHANGES]
    ]
    return Table("The largest changes", ["tensor", "relative change", "rank of the change"], rows)


def _cells(rows: list[terrain.Row], statistic: terrain.Statistic) -> list[str]:
    found = terrain.beside_chance(rows)
    sides = [f"{found[side]} {side}" for side in ("above", "below") if found[side]]
    beyond = "–" if found["chance"] is None else f"{', '.join(sides) or 'none'} (of {found['count']})"
    return [
        number(found["value"]),
        number(found["chance"]),
        signed(mean_gap(rows, statistic), statistic),
        beyond,
    ]


_COLUMNS = ["mean", "chance", "mean gap", "beyond chance"]


def _headlines(result: Result) -> Table:
    rows = [
        [
            name(key),
            result.statistics[key].meaning,
            *_cells(terrain.measured(result, *key), result.statistics[key]),
        ]
        for key in terrain.headlines(result)
    ]
    return Table("Beside chance", ["statistic", "meaning", *_COLUMNS], rows, words=2)


def _statistics(result: Result) -> Table:
    rows = [
        [name(key), kind_name(kind), *_cells(own, result.statistics[key])]
        for key in ordered_keys(result)
        for kind, own in terrain.grouped(terrain.measured(result, *key), lambda row: row.kind).items()
    ]
    return Table("Every statistic, by kind of weight", ["statistic", "kind", *_COLUMNS], rows, words=2)


def _left_out(summary: Mapping[str, Any]) -> Table:
    rows = [
        [model["name"], tensor, why]
        for model in summary["models"]
        for tensor, why in [
            *model["skipped"].items(),
            *((k, f"tied to {v}") for k, v in model["tied"].items()),
        ]
    ]
    for model, unpaired in zip(summary["models"], summary.get("unpaired", ()), strict=False):
        rows += [[model["name"], tensor, "not paired"] for tensor in unpaired.values()]
    return Table(f"Tensors that were not measured ({len(rows)})", ["model", "tensor", "why"], rows, words=3)
