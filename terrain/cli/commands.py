"""check, profile, compare, inspect and list."""

import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Unpack

import click

import terrain
from terrain.cli import options
from terrain.cli.errors import complain, explained
from terrain.errors import TerrainError

if TYPE_CHECKING:
    from terrain.api.keywords import Keywords, ReadingKeywords
    from terrain.results.result import Result

    class _Checking(Keywords, total=False):
        against: str | None
        only_changed: str | None
        ignore: tuple[str, ...]
        strict: bool

    class _Comparing(Keywords, total=False):
        stacks: tuple[str, ...]
        base: str | None


BAD_INPUT, PLUGIN_FAILED, FINDINGS = 1, 3, 4


@click.command(short_help="Is a model broken?")
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--against", metavar="BASE", help="Also find missing, extra, reshaped and runaway tensors.")
@click.option("--only-changed", metavar="GLOB,…", help="With --against: any other change is a finding.")
@click.option("--ignore", metavar="KIND[:GLOB]", multiple=True, help="Accept a known finding.")
@click.option("--strict", is_flag=True, help="Fail on notices too, such as dead filters.")
@options.only
@options.as_json
@options.source
@options.computing(device="cpu")
def check(models: tuple[str, ...], as_json: bool, **rest: Unpack[_Checking]) -> None:
    """Is a model broken? Reads each weight once, and exits with status 4 on a finding."""
    from terrain.cli.findings_view import print_check

    _each(models, lambda model: terrain.check(model, **rest), print_check, as_json, fail_on_findings=True)


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--untrained", is_flag=True, help="Measure a fresh initialisation of the model's config.")
@options.fail_on_findings
@options.measuring
def profile(
    models: tuple[str, ...],
    untrained: bool,
    fail_on_findings: bool,
    as_json: bool,
    show: str | None,
    **rest: Unpack[Keywords],
) -> None:
    """Measure models, and write profiles/<name>.parquet.

    A MODEL is a preset (see `terrain list`), a Hub id, a folder or a file.
    """
    from terrain.api.options import Options
    from terrain.cli.summary_view import print_summary
    from terrain.measure import PROFILE_SCOPES
    from terrain.results.store import names_a_file

    if len(models) > 1 and names_a_file(rest["out"]):
        raise TerrainError("several profiles do not fit in one file; give --out a folder")
    # A bad option is reported once, and not for each model.
    Options.of(terrain.profile, rest).choose_metrics(PROFILE_SCOPES, "profile")
    if fail_on_findings and isinstance(chosen := rest["metrics"], str) and chosen:  # a gate has to look
        from terrain.api.checking import check_metrics

        rest["metrics"] = [chosen, *(choice.name for choice in check_metrics("tensor"))]
    _each(
        models,
        lambda model: terrain.profile(model, untrained=untrained, **rest),
        lambda result: print_summary(result, show),
        as_json,
        fail_on_findings,
        side_by_side=True,
    )


@click.command()
@click.argument("models", metavar="A B [C...]", nargs=-1, required=True)
@click.option("--stacks", metavar="A:B", multiple=True, help="Pair stacks whose names differ.")
@click.option("--base", metavar="MODEL", help="Also compare A−BASE with B−BASE, as before a merge.")
@options.fail_on_findings
@options.measuring
def compare(
    models: tuple[str, ...],
    fail_on_findings: bool,
    as_json: bool,
    show: str | None,
    **rest: Unpack[_Comparing],
) -> None:
    """Compare every two models, and write profiles/<a>--<b>.parquet.

    Weights are paired by kind, role and depth, whatever their names.
    """
    from terrain.cli.matrix_view import print_matrix
    from terrain.cli.summary_view import print_summary

    results = terrain.compare_all(models, **rest)
    if as_json:
        summaries = [terrain.summary(result) for result in results]
        print_json(summaries[0] if len(results) == 1 else summaries)
    elif len(results) == 1 or show:
        for result in results:
            print_summary(result, show)
    else:
        print_matrix(results)
    finish(results, True, fail_on_findings)


@click.command()
@click.argument("model")
@click.option("--all", "everything", is_flag=True, help="List every weight, and not one line for each role.")
@options.as_json
@options.source
def inspect(model: str, everything: bool, as_json: bool, **rest: Unpack[ReadingKeywords]) -> None:
    """Show a model's roles, shapes and heads, from its headers."""
    from terrain.cli.layout_view import layout_data, print_layout

    found = terrain.inspect(model, **rest)
    if as_json:
        print_json(layout_data(found))
    else:
        print_layout(found, everything)
    for name, cause in found.layout.failures.items():
        complain(f"the adapter {name} failed: {cause}")
    if found.layout.failures:
        click.get_current_context().exit(PLUGIN_FAILED)


@click.command("list")
@options.as_json
def list_plugins(as_json: bool) -> None:
    """List presets and plugins, and where each came from."""
    from terrain.cli.plugins_view import plugins_data, print_plugins

    if as_json:
        print_json(plugins_data())
    else:
        print_plugins(plugins_data())


def _each(
    models: Sequence[str],
    measure: Callable[[str], Result],
    show: Callable[[Result], None],
    as_json: bool,
    fail_on_findings: bool,
    side_by_side: bool = False,
) -> None:
    """One model that cannot be read does not stop the others."""
    from terrain.cli.standing_view import print_odd_ones
    from terrain.results.odd_ones import FEWEST, odd_ones

    results = []
    for model in models:
        with explained():
            result = measure(model)
            if not as_json:
                show(result)
            results.append(result)
    departures = odd_ones(results) if side_by_side and len(results) >= FEWEST else []
    if as_json and results:
        summaries = [terrain.summary(result) for result in results]
        for summary, own in zip(summaries, departures, strict=False):
            summary["unlike_others"] = own
        print_json(summaries[0] if len(models) == 1 else summaries)
    elif departures:
        print_odd_ones(results, departures)
    finish(results, len(results) == len(models), fail_on_findings)


def print_json(data: object) -> None:
    click.echo(json.dumps(data, indent=1))


def finish(results: Sequence[Result], complete: bool, fail_on_findings: bool) -> None:
    from terrain.results.readings import conclude

    failed = False
    for result in results:
        for plugin, cause in (result.failures | conclude(result).failures).items():
            complain(f"{result.name}: the {plugin} failed, and the other results are kept: {cause}")
            failed = True
    context = click.get_current_context()
    if not complete:
        context.exit(BAD_INPUT)
    if failed:
        context.exit(PLUGIN_FAILED)
    context.exit(FINDINGS if fail_on_findings and any(result.findings for result in results) else 0)
