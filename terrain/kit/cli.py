"""`terrain plugin`. `terrain --help` loads this module, so everything else is imported when a command runs."""

import click


@click.group()
def plugin() -> None:
    """Start a plugin package, and check it."""


@plugin.command()
@click.argument("name")
@click.option("--metric", is_flag=True, help="Write a metric, and not an adapter.")
@click.option("--from", "model", metavar="MODEL", help="Draft the adapter from this checkpoint's headers.")
@click.option("--out", metavar="FOLDER", help="A folder that does not exist yet.  [default: terrain-NAME]")
def new(name: str, metric: bool, model: str | None, out: str | None) -> None:
    """Write an installable package with an adapter or a metric, its entry point and a test."""
    from terrain.kit.scaffold import create
    from terrain.kit.view import print_package

    if metric and model:
        raise click.UsageError("--from drafts an adapter, so it does not go with --metric")
    print_package(create(name, "metric" if metric else "adapter", model, out))


@plugin.command()
@click.argument("targets", metavar="[NAME|PACKAGE|FILE.py]...", nargs=-1)
@click.option(
    "--model",
    "models",
    metavar="MODEL",
    multiple=True,
    help="A checkpoint or config.json to try them on.  [default: each declared model type]",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON on standard output.")
def check(targets: tuple[str, ...], models: tuple[str, ...], as_json: bool) -> None:
    """Test plugins against their contracts; by default, all that are installed.

    The exit status is 1 if a check fails. A check that cannot run says "not checked", and why.
    """
    from terrain.kit import checking, view

    if models and not targets:
        raise click.UsageError("name the plugin to try on --model")
    found = [plugin for target in targets for plugin in checking.find(target)]
    plugins = found or [plugin for plugin, *_ in checking.installed()]
    outcomes = checking.outcomes(plugins, models)
    report = view.print_json(outcomes) if as_json else view.print_outcomes(outcomes)
    if report.failures:
        click.get_current_context().exit(1)
