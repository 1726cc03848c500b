"""What `terrain plugin` prints."""

import json
import shlex
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from itertools import groupby

import click

from terrain.cli.screen import console, table, text
from terrain.kit.outcomes import Outcome, Report
from terrain.kit.scaffold import Package
from terrain.terminal import plain

_STYLES = {"passed": "green", "failed": "bold red", "not checked": "yellow"}


def print_outcomes(outcomes: Iterable[Outcome]) -> Report:
    """Each plugin's table appears when its checks are done. Checks with the same message share a line."""
    screen, report = console(), Report()
    for subject, group in groupby(outcomes, lambda outcome: outcome.subject):
        rows = []
        for (status, message), alike in groupby(group, lambda outcome: (outcome.status, outcome.message)):
            same = list(alike)
            report += same
            names = ", ".join(outcome.check for outcome in same)
            rows.append([text(f"  {status}", _STYLES[status]), names, message])
        screen.print(text(subject, "bold"), table(["", "", ""], rows), text(""))
    counts = Counter(outcome.status for outcome in report)
    screen.print(text(", ".join(f"{n} {status}" for status, n in counts.most_common())))
    return report


def print_json(outcomes: Iterable[Outcome]) -> Report:
    report = Report(outcomes)
    click.echo(json.dumps([asdict(outcome) for outcome in report], indent=1))
    return report


def print_package(package: Package) -> None:
    source = package.folder / package.source
    marks = f"; {package.marks} lines marked CONFIRM need your eye" if package.marks else ""
    check = ["terrain", "plugin", "check", str(source)]
    check += ["--model", package.model] if package.model else []
    install = ["pip", "install", "-e", ("" if package.folder.is_absolute() else "./") + str(package.folder)]
    click.echo(plain(f"Wrote {package.folder}. Edit {source}{marks}. Then:"))
    for command in (check, install, ["pytest", str(package.folder)]):
        click.echo(f"  {plain(shlex.join(command))}")
