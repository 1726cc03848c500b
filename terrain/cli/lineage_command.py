"""The `lineage` command."""

import json
from typing import TYPE_CHECKING, Unpack

import click

import terrain
from terrain.cli import options
from terrain.cli.errors import complain

if TYPE_CHECKING:
    from terrain.api.tracing import LineageKeywords


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """`--from A B` stands for `--from A --from B`, up to the next option."""
        spread, listing = list[str](), False
        for word in args:
            if word.startswith("-"):
                listing = word.partition("=")[0] == "--from"
            elif listing and spread[-1] != "--from":
                spread.append("--from")
            spread.append(word)
        return super().parse_args(ctx, spread)


@click.command(cls=_Command, short_help="Which model came from which? What is a merge made of?")
@click.argument("models", metavar="MODEL|FOLDER...", nargs=-1)
@click.option("--from", "parents", metavar="A B...", multiple=True, help="Explain MODEL as a merge of these.")
@click.option("--base", metavar="MODEL", help="With --from: the base of the task vectors or LoRAs.")
@click.option(
    "--out", default="profiles", show_default=True, metavar="PATH", help="A folder, or FILE.parquet."
)
@click.option("--force", is_flag=True, help="Read the models again, reusing nothing.")
@options.as_json
@options.source
@click.option(
    "--workers", type=click.IntRange(1, 4096), metavar="N", help="Models at a time.  [default: cores]"
)
def lineage(
    models: tuple[str, ...],
    parents: tuple[str, ...],
    base: str | None,
    out: str,
    as_json: bool,
    heads: object,
    **rest: Unpack[LineageKeywords],
) -> None:
    """Which model came from which? Draws the family trees, from a sample of each model.

    One MODEL alone is placed among those that were read before, whose weights may be gone.
    """
    # Imported from deeper down, NumPy makes Python map and unmap a block of its stack 1,700 times.
    import numpy  # noqa: F401

    result = terrain.lineage(*models, parents=parents, base=base, out=out, **rest)
    if as_json:
        click.echo(json.dumps(terrain.summary(result), indent=1))
    else:
        from terrain.cli.lineage_view import print_lineage

        print_lineage(result)
    if unread := result.metadata["unread"]:
        complain(f"{len(unread)} of the models could not be read, {min(unread)} among them")
        click.get_current_context().exit(1)
