"""`terrain audit`. Every `terrain --help` loads this module, so the work is imported only when it is run."""

import click


@click.command(short_help="Which of the paper's claims hold, beside chance?")
@click.option("--profiles", metavar="DIR", help="The folder of results. The default is profiles/.")
@click.option(
    "--battery", metavar="FILE", help="For section 5. The default is reports/fusion-battery.parquet."
)
@click.option("--compute", is_flag=True, help="Download and measure the missing models, without asking.")
@click.option("--json", "as_json", is_flag=True, help="Print the audit as JSON.")
@click.option("--out", metavar="FILE", help="Also write it, with the evidence, to a .md or .json file.")
def audit(profiles: str | None, battery: str | None, compute: bool, as_json: bool, out: str | None) -> None:
    """Check the paper's claims against stored results, and against chance."""
    from .command import run

    run(profiles, battery, compute, as_json, out)
