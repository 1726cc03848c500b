"""`terrain track`. `terrain --help` loads this module, so everything else is imported when it runs."""

from typing import TYPE_CHECKING, Unpack

import click

import terrain
from terrain.cli import options
from terrain.cli.commands import finish, print_json

if TYPE_CHECKING:
    from terrain.api.keywords import Keywords
    from terrain.results.result import Result


@click.command(short_help="When and where did a training run break?")
@click.argument("run", metavar="RUN | CHECKPOINT...", nargs=-1, required=True)
@click.option("--watch", is_flag=True, help="Follow a live run, until the Trainer saves its last step.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e9, min_open=True),
    metavar="SECONDS",
    help="With --watch: end after this long without a new checkpoint.",
)
@click.option("--ignore", metavar="KIND[:GLOB]", multiple=True, help="Accept a known finding.")
@options.fail_on_findings
@options.measuring
def track(
    run: tuple[str, ...],
    fail_on_findings: bool,
    as_json: bool,
    show: str | None,
    watch: bool,
    timeout: float | None,
    ignore: tuple[str, ...],
    **rest: Unpack[Keywords],
) -> None:
    """When and where did a training run break? Writes profiles/<run>--track.parquet.

    RUN is a trainer's output folder, or revisions on the Hub as 'owner/name@step*'. Only new checkpoints are
    measured.
    """
    from terrain.cli.timeline_view import Timeline
    from terrain.results.readings import conclude

    timeline = Timeline(show)

    def on_update(result: Result) -> bool:
        if not as_json:
            timeline.print_new_steps(result)
        return fail_on_findings and bool(conclude(result).findings)

    named = run if len(run) > 1 else run[0]
    result = terrain.track(named, watch=watch, timeout=timeout, on_update=on_update, ignore=ignore, **rest)
    if as_json:
        print_json(terrain.summary(result))
    else:
        timeline.print_result(result)
    finish([result], True, fail_on_findings)
