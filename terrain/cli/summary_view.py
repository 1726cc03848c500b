"""A result on one screen."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from terrain.cli.findings_view import finding_lines
from terrain.cli.screen import console, model_line, number, sparkline, table, text, told_apart
from terrain.cli.standing_view import standing_out, title
from terrain.errors import unknown
from terrain.measure import Statistic
from terrain.model.sites import KINDS
from terrain.results.readings import conclude
from terrain.results.result import Result, Row
from terrain.results.summary import beside_chance, by_layer, grouped, headlines, measured

Key = tuple[str, str]
Label = tuple[str, str]  # a stack, and what in it

_MOST_ROWS = 18
_CELL, _LABELS = 23, 20  # columns for a statistic, and for the names of a row
_SHORT = {"cross_attention": "cross", "attention": "attn"}


def print_summary(result: Result, show: str | None = None) -> None:
    screen = console()
    for part in _parts(result, show, screen.width):
        screen.print(part)


def _parts(result: Result, show: str | None, width: int) -> Iterator[RenderableType]:
    yield from map(model_line, result.metadata["models"])
    conclusions = conclude(result)
    findings = list(finding_lines(result, conclusions, everything=bool(show)))
    remarks = [text(remark) for remark in conclusions.remarks]
    if result.is_comparison and remarks:  # the verdict is the answer; of one model, it is whether it is sound
        remarks[0].stylize("bold")
        yield from [*remarks, *findings]
    else:
        yield from [*findings, *remarks]
    yield from _pairing(result)
    keys = named_statistics(result, show) if show else headlines(result)
    if not show and conclusions.data.get("related") and conclusions.data.get("changes"):
        # Between relatives every likeness reads 1.000, so what changed comes first.
        keys.sort(key=lambda key: (key[0] != "merge", key[0] != "delta"))
    yield from _without_values(result)
    yield from _tables(result, keys, bool(show), width)
    yield from standing_out(result, keys, conclusions.data)
    for cause, tasks in result.metadata.get("fell_back", {}).items():
        yield text(f"{tasks} of the tasks ran on the CPU, since the GPU failed: {cause}", "yellow")
    yield from where_stored(result)


def _without_values(result: Result) -> Iterator[Text]:
    """Why a metric gave only nulls, or the run no rows."""
    if not result.table.num_rows and not result.failures:
        yield text("Nothing was measured: these metrics apply to none of the chosen weights.", "yellow")
    reasons = defaultdict(list)
    for metric in result.metadata["metrics"]:
        rows = [row for key in result.statistics if key[0] == metric for row in result.rows(*key)]
        if rows and all(row.value is None and row.note for row in rows):
            [(commonest, _)] = Counter(row.note for row in rows).most_common(1)
            reasons[commonest].append(metric)
    for reason, metrics in reasons.items():
        yield text(f"No values of {', '.join(metrics)}: {reason}.", "yellow")


def _tables(result: Result, keys: Sequence[Key], everything: bool, width: int) -> Iterator[RenderableType]:
    """As many columns as fit, each with its meaning. Statistics that were asked for get further tables."""
    fitting = max(1, (width - _LABELS) // _CELL)
    scope = {key: result.metadata["metrics"][key[0]]["on"] for key in keys}
    if everything:
        tables = [(keys[start : start + fitting], _role_label) for start in range(0, len(keys), fitting)]
    else:
        by_role = [key for key in keys if scope[key] not in ("attention", "model", "tensor")]
        tables = [(by_role[:fitting], _role_label)]
        for whole in ("attention", "model"):
            tables.append(([key for key in keys if scope[key] == whole][:fitting], _kind_label))
    tables = [(columns, label) for columns, label in tables if columns]
    if tables:
        yield text("")
        yield text("Mean / chance, ↑↓ where most are beyond chance, and the trend with depth", "dim")
    for columns, label in tables:
        yield _table(result, columns, label, everything)
    for key in (key for columns, _ in tables for key in columns):
        statistic = result.statistics[key]
        centre = " (median)" if statistic.is_skewed else ""
        yield text(f"{title(key)}{centre}: {statistic.meaning}", "dim")
        notes = {row.note for row in measured(result, *key)}
        if len(notes) == 1 and None not in notes:  # it qualifies the whole column
            yield text(f"  Note: {notes.pop()}", "dim")
    if tables:
        yield text("--show STATISTIC shows others, and `terrain explain STATISTIC` says more.", "dim")


def where_stored(result: Result) -> Iterator[Text]:
    if result.displaced:
        yield text(f"The result that was there is kept as {result.displaced}")
    if result.path:
        yield text(f"{'Reused' if result.reused else 'Wrote'} {result.path}", "dim")


def named_statistics(result: Result, show: str) -> list[Key]:
    names = {name: key for key in result.statistics for name in (".".join(key), key[1])}
    if strangers := set(show.split(",")) - names.keys():
        raise unknown("statistic", min(strangers), names)
    return [names[name] for name in show.split(",")]


def _pairing(result: Result) -> Iterator[Text]:
    for stack, method in result.metadata.get("layers_by", {}).items():
        if method != "position":
            layers = " ".join("–" if n is None else str(n) for n in result.metadata["layer_map"][stack])
            yield text(
                f"Layers of {stack or 'the model'}, paired by {method}, meet the second model's {layers}"
            )
    for model, unpaired in zip(result.metadata["models"], result.metadata.get("unpaired", ()), strict=False):
        if unpaired:
            roles = Counter(" ".join(w for w in address.split() if not w.isdigit()) for address in unpaired)
            listed = ", ".join(role + (f" ×{n}" if n > 1 else "") for role, n in roles.most_common(3))
            more = f" and {len(roles) - 3} more (see --json)" if len(roles) > 3 else ""
            yield text(f"Not paired, {len(unpaired)} of {model['name']}: {listed}{more}", "dim")


def _stack(row: Row) -> str:
    return " ".join(filter(None, [row.component, row.stack]))


def _kind_label(row: Row) -> Label:
    return _stack(row), _SHORT.get(row.kind, row.kind)


def _role_label(row: Row) -> Label:
    stack, kind = _kind_label(row)
    return stack, row.role if row.kind == "other" else f"{kind} {row.role}"


def _table(
    result: Result, keys: Sequence[Key], label: Callable[[Row], Label], everything: bool
) -> RenderableType:
    """By stack and role; where that would overflow the screen, the stacks or the roles are merged."""
    rows = {
        key: [r for r in measured(result, *key) if everything or len(result.shape(r)) > 1] for key in keys
    }
    every = sorted((row for key in keys for row in rows[key]), key=lambda row: KINDS.index(row.kind))
    if not everything:
        layered = [row for row in every if row.layer is not None and row.kind != "embedding"]
        every = [row for row in layered if row.kind != "other"] or layered or every
        if len(set(map(label, every))) > _MOST_ROWS:
            label = _kind_label
    shown = {row.position for row in every}
    stacks = list(dict.fromkeys(_stack(row) for row in sorted(every, key=lambda row: row.position)))
    labels = sorted(dict.fromkeys(map(label, every)), key=lambda item: stacks.index(item[0]))
    groups = {key: grouped((row for row in rows[key] if row.position in shown), label) for key in keys}
    empty = {key: grouped((row for row in result.rows(*key) if row.value is None), label) for key in keys}
    if result.is_comparison:  # the totals answer the question, so they come first
        kinds = {
            key: grouped((r for r in rows[key] if r.position in shown), lambda r: ("all", r.kind))
            for key in keys
        }
        groups = {key: {**groups[key], **kinds[key]} for key in keys}
        labels = [*dict.fromkeys(("all", row.kind) for row in every), *labels]
    hidden = [] if everything else labels[_MOST_ROWS + 4 :]
    lines = []
    for index, (stack, what) in enumerate(labels[: len(labels) - len(hidden)]):
        cells = [
            mean_cell(
                groups[key].get((stack, what), []), result.statistics[key], empty[key].get((stack, what), [])
            )
            for key in keys
        ]
        lines.append(["" if index and labels[index - 1][0] == stack else stack, what, *cells])
    if hidden:
        lines.append(["", f"{len(hidden)} more: --show", *[""] * len(keys)])
    return table(["", "", *(title(key) for key in keys)], lines)


def mean_cell(rows: Sequence[Row], statistic: Statistic, empty: Sequence[Row] = ()) -> Text:
    """`empty` are the rows of the same group that have no value."""
    if not rows:
        return text("")
    group = beside_chance(rows)
    arrows = {"↑": group["above"], "↓": group["below"]}
    lean = next((arrow for arrow, beyond in arrows.items() if beyond > len(rows) / 2), " ")
    least = 4 * statistic.least_effect * (abs(group["value"]) if statistic.relative else 1)
    value, chance = number(group["value"]), number(group["chance"])
    if lean != " ":
        value, chance = told_apart(group["value"], group["chance"])
        lean = lean if value != chance else " "
        least = min(least, abs(group["value"]))  # a small change is no noise, though chance is far off
    layers = {row.layer: None for row in empty if row.layer is not None} | by_layer(rows)
    return Text.assemble(
        (f"{value:>6}", "" if lean == " " else "bold"),
        (f" / {chance:<5}", "dim"),
        lean,
        (f" {sparkline([layers[layer] for layer in sorted(layers)], least)}", "cyan"),
    )
