"""`terrain report`. Every `terrain --help` loads this module, so the work is imported only when it is run."""

import click


@click.command()
@click.argument("results", metavar="[RESULT]...", nargs=-1)
@click.option("--out", metavar="FILE", help="Where to write. The default is a file under reports/.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["html", "md", "csv"]),
    help="The default follows the suffix of --out, and is otherwise html.",
)
def report(results: tuple[str, ...], out: str | None, form: str | None) -> None:
    """Draw stored results on one page that opens offline.

    A RESULT is a Parquet file, a folder of them, or the name of one in profiles/. The default is all of
    profiles/.
    """
    import terrain

    from .writing import write_report

    def tell(message: str) -> None:
        click.echo(terrain.plain(message), err=True)

    path = write_report(*results, out=out, format=form, on_skip=tell)
    click.echo(f"Wrote {terrain.plain(path)} ({path.stat().st_size / 1e6:.2f} MB)")
