"""The work behind `terrain audit`."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import click

import terrain
from terrain import TerrainError

from . import auditing
from .auditing import Audit, Job, run_audit
from .views import as_data, as_markdown, show


def run(profiles: str | None, battery: str | None, compute: bool, as_json: bool, out: str | None) -> None:
    folder = Path(profiles or auditing.PROFILES).expanduser()
    battery_file = Path(battery or auditing.BATTERY_FILE).expanduser()
    target = None if out is None else Path(out).expanduser()
    if target and (target.suffix.lower() not in (".md", ".json") or target.is_dir()):
        raise TerrainError(f"--out takes a file that ends in .md or .json, and {target} is not one")
    if profiles and not compute and not folder.exists():
        raise TerrainError(f"no such folder: {folder}")
    if battery and not battery_file.exists():
        raise TerrainError(f"no such result: {battery_file}")

    audit = run_audit(folder, battery_file)
    for why in audit.left_out:
        _tell(f"Left out: {why}")
    asks = bool(audit.jobs) and not compute and not as_json and at_a_terminal()
    jobs = audit.jobs if compute else []
    if asks:
        show(audit)
        jobs = _ask(audit.jobs)
    failures = auditing.compute(jobs, _tell)
    audit = run_audit(folder, battery_file) if jobs else audit

    data = json.dumps(as_data(audit) | {"failures": failures}, indent=2)
    if as_json:
        click.echo(data)
    elif jobs or not asks:
        show(audit)
        _offer(audit)
    if target:
        _write(target, data + "\n" if target.suffix.lower() == ".json" else as_markdown(audit))


def at_a_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def _ask(jobs: Sequence[Job]) -> Sequence[Job]:
    def chosen(answer: str) -> Sequence[Job]:
        by_number = {str(number): job for number, job in enumerate(jobs, 1)}
        words = answer.lower().replace(",", " ").split()
        if words in (["all"], ["none"]):
            return jobs if words == ["all"] else []
        if not all(word in by_number for word in words):
            raise click.BadParameter(f"answer with numbers from 1 to {len(jobs)}, all or none")
        return [job for number, job in by_number.items() if number in words]

    click.echo("\nThese would measure the rest. Each downloads its models, unless they are cached:")
    for number, job in enumerate(jobs, 1):
        click.echo(f"{number:4}  {terrain.plain(job.command)}  ({job.millions:,.0f}M parameters)")
    return click.prompt("Compute which? Numbers, all or none", default="none", value_proc=chosen)


def _offer(audit: Audit) -> None:
    if audit.commands:
        hint = " (--compute runs the profiles and comparisons)" if audit.jobs else ""
        click.echo(f"\nTo measure the rest{hint}:")
        click.echo("\n".join(f"  {terrain.plain(command)}" for command in audit.commands))


def _write(target: Path, content: str) -> None:
    try:
        with terrain.atomic_path(target) as temporary:
            temporary.write_text(content, encoding="utf-8")
    except OSError as error:
        raise TerrainError(f"cannot write {target}: {error.strerror}") from error
    _tell(f"Wrote {target}")


def _tell(message: str) -> None:
    click.echo(terrain.plain(message), err=True)
