"""A run on the screen: the answer, a line for each step, and the findings in order of time."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
from rich.text import Text

from terrain.aliases import Json
from terrain.cli.findings_view import finding_lines
from terrain.cli.screen import console, model_line, number, text
from terrain.cli.summary_view import named_statistics
from terrain.results.history import history
from terrain.results.readings import Conclusions, Finding, conclude
from terrain.results.result import Result

WIDTH = 80
_NAMED = 2  # findings of one kind at one step
_MOST_GROUPS = 12
_LEGEND = (
    "Medians over the matrices / what a random walk gives. speed: relative change per step; "
    "distance: relative change since the first checkpoint; cosine: between the last two changes."
)


class Timeline:
    """While a run is watched, each step is printed once. `show` names statistics to take the place of motion."""

    def __init__(self, show: str | None) -> None:
        self.show, self.screen = show, console()
        self.screen.width = min(self.screen.width, WIDTH)
        self.printed: set[tuple[int, str]] = set()

    def print_new_steps(self, result: Result) -> None:
        header, *lines = self._table(result, conclude(result))
        steps = [(step["step"], step["weights"]) for step in result.metadata["steps"]]
        fresh = [line for step, line in zip(steps, lines, strict=False) if step not in self.printed]
        if not self.printed:
            self.screen.print(text("Medians / chance." if self.show else _LEGEND, "dim"))
        for line in fresh if self.printed else [header, *fresh]:
            self.screen.print(line, soft_wrap=True)
        self.printed.update(steps)

    def print_result(self, result: Result) -> None:
        conclusions, watched = conclude(result), bool(self.printed)
        if watched:
            self.print_new_steps(result)
        self.screen.print(model_line(result.metadata["models"][0], advise=False))
        for index, remark in enumerate(conclusions.remarks):
            self.screen.print(text(remark, "" if index else "bold"))
        if not watched:
            self.screen.print()
            self.print_new_steps(result)
        self.screen.print()
        for line in _ending(result, conclusions):
            self.screen.print(line)

    def _table(self, result: Result, conclusions: Conclusions) -> list[Text]:
        lines: Sequence[Json] = conclusions.data.get("timeline", ())
        columns = {"step": [f"{line['step']:,}" for line in lines]}
        if any(line["loss"] is not None for line in lines):
            columns["loss"] = [number(line["loss"]) for line in lines]
        if self.show:
            for key in named_statistics(result, self.show):
                columns[key[1]] = _medians(result, key, [line["step"] for line in lines])
        else:
            for name in ("speed", "distance"):
                columns[name] = [_beside(line[name], line[f"{name}_chance"]) for line in lines]
            columns["cosine"] = [number(line["cosine"]) for line in lines]
        widths = [max(7, len(title), *map(len, cells)) for title, cells in columns.items()]
        room = max(12, WIDTH - sum(widths) - 2 * len(widths))

        def aligned(cells: Sequence[str]) -> str:
            return "  ".join(cell.rjust(width) for cell, width in zip(cells, widths, strict=True))

        drawn = [text(aligned(list(columns)), "bold")]
        for line, *cells in zip(lines, *columns.values(), strict=True):
            found = text(_kinds(list(line["findings"]), room), "yellow")
            found.truncate(room, overflow="ellipsis")
            drawn.append(text(aligned(cells)) + (text("  ") + found if found else ""))
        return drawn


def _kinds(kinds: Sequence[str], room: int) -> str:
    """As many as fit whole, and a count of the rest."""
    shorter = (f"{', '.join(kinds[:n])} +{len(kinds) - n}" for n in range(len(kinds) - 1, 0, -1))
    forms = [", ".join(kinds), *shorter]
    return next((form for form in forms if len(form) <= room), forms[-1])


def _beside(value: float | None, chance: float | None) -> str:
    return number(value) if value is None or chance is None else f"{number(value)} / {number(chance)}"


def _medians(result: Result, key: tuple[str, str], steps: Sequence[int]) -> list[str]:
    series = history(result, *key)
    cells = {}
    for step, *arrays in zip(series.steps.tolist(), series.values, series.chances, strict=True):
        known = [array[np.isfinite(array)] for array in arrays]
        cells[step] = _beside(*(float(np.median(array)) if len(array) else None for array in known))
    return [cells.get(step, number(None)) for step in steps]


def _ending(result: Result, conclusions: Conclusions) -> Iterator[Text]:
    if findings := conclusions.findings:
        yield text(f"{len(findings):,} finding{'s' if len(findings) > 1 else ''}:", "bold yellow")
        yield from _by_step(findings)
    # Notices are shown as for one model, less the line that says that there are no findings.
    rest = finding_lines(result, replace(conclusions, findings=[]), everything=False)
    yield from islice(rest, 1 if findings else 0, None)
    if result.displaced:
        yield text(f"The rows that were replaced are kept in {result.displaced}")
    if result.path:
        yield text(f"{'Reused' if result.reused else 'Wrote'} {result.path}", "dim")


def _by_step(findings: Sequence[Finding]) -> Iterator[Text]:
    groups: dict[tuple[int | None, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[finding.step, finding.kind].append(finding)
    for (step, kind), group in list(groups.items())[:_MOST_GROUPS]:
        when = "" if step is None else f"step {step:,}, "
        yield text(f"! {when}{kind}:", "bold yellow")
        for finding in group[:_NAMED]:
            yield text(f"  {finding.tensor}: ", "yellow") + text(finding.text, "default")
        if len(group) > _NAMED:
            yield text(f"  And {len(group) - _NAMED:,} more, listed by --json.", "dim")
    if later := Counter(f.kind for group in list(groups.values())[_MOST_GROUPS:] for f in group):
        yield text(f"! Later: {', '.join(f'{n:,} {kind}' for kind, n in later.items())}", "yellow")
