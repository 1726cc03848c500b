"""The `terrain` command. Nothing heavy is imported until a subcommand runs."""

import atexit
import gc
import os
import sys

import click

from terrain import registry
from terrain.cli import commands
from terrain.cli.errors import explained
from terrain.cli.explain_command import explain
from terrain.cli.lineage_command import lineage
from terrain.cli.tracking import track
from terrain.version import __version__


class _Commands(click.Group):
    """terrain's own commands, and those that plugins add through `terrain.commands`."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        added = registry.plugins(click.Command).working
        return [*self.commands, *(name for name in added if name not in self.commands)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands and cmd_name in registry.claims("command"):
            return registry.plugins(click.Command)[cmd_name].value
        return self.commands.get(cmd_name)

    def invoke(self, ctx: click.Context) -> None:
        with explained() as failed:
            super().invoke(ctx)
        if failed:
            ctx.exit(1)


@click.group(
    "terrain",
    cls=_Commands,
    commands=[
        commands.check,
        commands.profile,
        commands.compare,
        lineage,
        track,
        commands.inspect,
        explain,
        commands.list_plugins,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 80},
)
@click.version_option(__version__)
def cli() -> None:
    """Profile and compare the weight geometry of neural networks, with every number beside chance."""


def _spare_the_last_collection() -> None:
    """It takes a tenth of a second to free what the exit frees anyway. But Triton would print pages of leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # its own pool holds on to what is freed
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")  # or its idle threads spin for a tenth of a second
    atexit.register(_spare_the_last_collection)
    gc.set_threshold(300_000)  # more than the imports make; a collection would also walk a large model's rows
    sys.setswitchinterval(2e-4)  # a worker back from LAPACK would wait 5 ms for one that is running Python
    try:
        status = cli.main(standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = error.exit_code
    except click.ClickException as error:
        click.echo(f"error: {error.format_message()}", err=True)
        status = error.exit_code
    except click.Abort as error:  # a command that cannot resume says what it has kept
        click.echo(f"interrupted; {str(error) or 'the same command goes on from here'}", err=True)
        sys.stdout.flush()
        os._exit(130)  # without waiting for the threads that are inside LAPACK
    sys.exit(status)
