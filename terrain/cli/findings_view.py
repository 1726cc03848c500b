"""What is broken, or that nothing is, on the screen."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from terrain.cli.screen import console, hanging, model_line, text
from terrain.results.readings import Conclusions, Finding, conclude
from terrain.results.result import Result

_MOST_FINDINGS = 6
_MOST_NOTICES = 3


def print_check(result: Result) -> None:
    """Every finding is named: this is the log of a gate."""
    screen, conclusions = console(), conclude(result)
    screen.print(model_line(result.metadata["models"][0], advise=False))
    for line in finding_lines(result, conclusions, everything=True):
        screen.print(line)
    for remark in conclusions.remarks:
        screen.print(text(remark))


def finding_lines(result: Result, conclusions: Conclusions, everything: bool) -> Iterator[RenderableType]:
    findings, checked = conclusions.findings, " ".join(conclusions.checked)
    failed = result.failures or conclusions.failures
    if findings:
        yield text(f"{len(findings):,} finding{'s' if len(findings) > 1 else ''}:", "bold yellow")
        yield from _listed(findings, "!", "findings", None if everything else _MOST_FINDINGS)
    if failed:
        yield text("Not checked in full, since a plugin failed.", "bold yellow")
    elif not checked:
        extent = "in full" if findings else "for damage"
        yield text(f"Not checked {extent}: that takes `terrain check`, or the health metric.", "dim")
    elif not findings:
        yield text("No findings. ", "bold green") + text(checked, "not bold default")
    if conclusions.notices:
        yield text("Worth knowing, though healthy models have these too:")
        yield from _listed(conclusions.notices, "·", "notices", _MOST_NOTICES)
    if ignored := Counter(finding.kind for finding in conclusions.ignored):
        yield text(f"Ignored: {', '.join(f'{n} {kind}' for kind, n in ignored.items())}", "dim")


def _listed(findings: Sequence[Finding], mark: str, noun: str, most: int | None) -> Iterator[RenderableType]:
    """The first few of each kind."""
    seen: Counter[str] = Counter()
    share = max(1, most // len({finding.kind for finding in findings})) if most else len(findings)
    for finding in findings:
        seen[finding.kind] += 1
        if seen[finding.kind] <= share:
            where = f"{finding.tensor} of {finding.model}" if finding.model else finding.tensor
            body = text(f"{where} ({finding.kind}): ", "yellow") + text(finding.text, "default")
            yield hanging(text(mark, "yellow"), body)
    if rest := [f"{n - share} {kind}" for kind, n in seen.items() if n > share]:
        yield hanging(
            text(mark, "yellow"), text(f"More {noun}, listed by --json: {', '.join(rest)}", "yellow")
        )
