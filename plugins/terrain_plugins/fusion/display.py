"""What the commands print. A user's text never passes through terminal markup."""

from collections.abc import Mapping
from pathlib import Path

import click
from rich import box
from rich.console import Console
from rich.table import Table

import terrain
from terrain_plugins.data.files import blaming, digest

from .evaluation import DIRECTIONS, Report, protocols

NAMES_SHOWN = 10
PROTOCOL_NAMES = {"headline": "headline", "true_pairs": "paper's", "mismatched_control": "its control"}
PAPER_PROTOCOL_NOTE = (
    "The paper's protocol embeds each caption together with its own image, and the control with a wrong "
    "one. Whatever the control scores above chance comes from that pairing, and is not retrieval."
)


def note(message: str) -> None:
    click.echo(terrain.plain(message), err=True)


def show_skipped(skipped: Mapping[str, str], folder: Path) -> None:
    """Names the first few, and writes a long list into `folder` in full."""
    if not skipped:
        return
    lines = [terrain.plain(f"  {name}: {reason}") for name, reason in skipped.items()]
    note(f"Skipped {len(lines):,} {'image' if len(lines) == 1 else 'images'}:")
    for line in lines[:NAMES_SHOWN]:
        note(line)
    if len(lines) > NAMES_SHOWN:
        path = folder / f"skipped-{digest(lines)[:8]}.txt"
        with blaming(path):
            path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        note(f"  and {len(lines) - NAMES_SHOWN:,} more; all are named in {path}")


def show_report(report: Report) -> None:
    console = Console(highlight=False)
    console.print(_retrieval(report))
    console.print("Headline: every caption and every image is embedded alone.")
    if "paper_protocol" in report:
        console.print(PAPER_PROTOCOL_NOTE)
    console.print(_geometry(report))


def _table(labels: tuple[str, ...], figures: tuple[str, ...]) -> Table:
    table = Table(*labels, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in figures:
        table.add_column(heading, justify="right")
    return table


def _retrieval(report: Report) -> Table:
    table = _table(("protocol", "direction"), ("R@1", "R@5", "R@10", "median rank", "pool", "chance R@1"))
    for protocol, measured in protocols(report).items():
        for direction in DIRECTIONS:
            figures = measured[direction]
            table.add_row(
                PROTOCOL_NAMES[protocol],
                direction.replace("_to_", "→"),
                *(terrain.format_number(figures[recall]) for recall in figures["chance"]),
                f"{figures['median_rank']:g}",
                f"{figures['pool']:,}",
                terrain.format_number(figures["chance"]["r1"]),
                style="bold" if protocol == "headline" else None,
            )
    return table


def _geometry(report: Report) -> Table:
    table = _table(("protocol", "embeddings"), ("pentachoron CV", "chance", "equivalent dimension"))
    for protocol, measured in protocols(report).items():
        for side, found in measured["pentachoron"].items():
            cells = ["undefined"]
            if found:
                dimension = f"{found['equivalent_dimension']:.0f} of {found['dimension']}"
                cells = [
                    terrain.format_number(found["cv"]),
                    terrain.format_number(found["chance"]),
                    dimension,
                ]
            table.add_row(PROTOCOL_NAMES[protocol], side, *cells)
    return table
