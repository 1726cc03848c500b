"""Every two of several models, as matrices or, where those would not fit, as a list."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from rich.console import RenderableType

from terrain.cli.screen import beside, console, model_line, table, text
from terrain.formatting import first_few
from terrain.results.readings import conclude
from terrain.results.result import Result
from terrain.results.summary import beside_chance, headlines, measured

_STATISTICS = 3
_CELL = 14
_LISTED = 3


def print_matrix(results: Sequence[Result]) -> None:
    screen = console()
    models = {model["name"]: model for result in results for model in result.metadata["models"][:2]}
    pairs = {tuple(model["name"] for model in result.metadata["models"][:2]): result for result in results}
    names = list(models)

    def matrix(title: str, cell: Callable[[Result], str]) -> None:
        rows = [[a, *(cell(pairs[a, b]) if (a, b) in pairs else "" for b in names[1:])] for a in names[:-1]]
        screen.print(text(""), table([title, *names[1:]], rows))

    briefs, broken = {}, Counter[str]()
    for result in results:
        conclusions = conclude(result)
        briefs[result] = conclusions.brief
        broken.update(finding.model for finding in conclusions.findings if finding.model)
    widest = max(map(len, names))
    if len(names) * (max(widest, _CELL) + 2) > screen.width:
        for line in _many(names, {pair: briefs[result] for pair, result in pairs.items()}):
            screen.print(line)
    else:
        for model in models.values():
            screen.print(model_line(model))
        if any(briefs.values()):
            matrix("verdict", briefs.__getitem__)
        keys = list(dict.fromkeys(key for result in results for key in headlines(result)))
        for key in keys[:_STATISTICS]:
            matrix(f"{key[1]} / chance", partial(_mean_beside_chance, key))
    if broken:
        screen.print(text(f"! There are findings in {', '.join(broken)}; --json lists them", "yellow"))
    unpaired = sum(any(result.metadata["unpaired"]) for result in results)
    if unpaired:
        screen.print(text(f"{unpaired} of the comparisons leave weights unpaired; --json lists them", "dim"))
    if path := results[0].path:
        screen.print(
            text(f"{len(results)} results are in {path.parent}; compare two models for details", "dim")
        )


def _mean_beside_chance(key: tuple[str, str], result: Result) -> str:
    mean = beside_chance(measured(result, *key))
    return beside(mean["value"], mean["chance"])


def _many(names: Sequence[str], verdicts: Mapping[tuple[str, ...], str]) -> Iterator[RenderableType]:
    """Too many for matrices: the counts, and then a line for each model, with those that are not strangers."""
    counts = Counter(verdict or "none" for verdict in verdicts.values())
    told = ", ".join(
        f"{count:,} {'without a verdict' if v == 'none' else v}" for v, count in counts.most_common()
    )
    yield text(f"{len(names)} models, {len(verdicts):,} pairs: {told}", "bold")
    others: dict[str, dict[str, list[str]]] = {name: defaultdict(list) for name in names}
    for (a, b), verdict in verdicts.items():
        if verdict != "unrelated":
            others[a][verdict].append(b)
            others[b][verdict].append(a)
    rows = []
    for name, groups in others.items():
        for index, (verdict, group) in enumerate(sorted(groups.items())):
            rows.append(["" if index else name, verdict, first_few(group, _LISTED)])
    if rows:
        yield table(["model", "verdict", "with"], rows)
    if alone := [name for name in names if not others[name]]:
        yield text(f"Unrelated to all the others: {', '.join(alone)}")
    yield text("`terrain lineage` draws their family trees", "dim")
