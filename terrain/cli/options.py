"""Command-line options that several commands share."""

from collections.abc import Callable

import click


def _all[F: Callable[..., object]](*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def _assignments(ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in text for text in texts):
        raise click.BadParameter("write it as metric.setting=value")
    return dict(text.split("=", 1) for text in texts)


def _heads(ctx: click.Context, parameter: click.Parameter, text: str | None) -> int | dict[str, int] | None:
    try:
        if text is None or "=" not in text:
            return None if text is None else int(text)
        return {stack.strip(): int(count) for stack, count in (part.split("=") for part in text.split(","))}
    except ValueError:
        raise click.BadParameter("write it as 16, or as vision=16,text=20") from None


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON on standard output.")

locating = _all(
    click.option("--revision", metavar="REF", help="Branch, tag or commit on the Hub; also MODEL@REF."),
    click.option("--subfolder", metavar="PATH", help="Folder inside the repository; also OWNER/NAME/PATH."),
    click.option("--component", metavar="NAME", help="One model of a pipeline or file; also MODEL#NAME."),
    click.option("--adapter", metavar="NAME|FILE.py", help="Use this adapter alone."),
)
source = _all(
    locating,
    click.option("--heads", metavar="N", callback=_heads, help="Head counts: 16, or vision=16,text=20."),
)

only = click.option(
    "--only", metavar="KINDS", help="Any of attention, cross_attention, mlp, conv, embedding, other."
)
fail_on_findings = click.option(
    "--fail-on-findings", is_flag=True, help="Exit with status 4 if there are findings."
)


def on_device[F: Callable[..., object]](default: str = "auto") -> Callable[[F], F]:
    return click.option(
        "--device", default=default, show_default=True, metavar="auto|cpu|cuda[:N]", help="Where to compute."
    )


def computing[F: Callable[..., object]](device: str = "auto") -> Callable[[F], F]:
    return _all(
        on_device(device),
        click.option(
            "--workers", type=click.IntRange(1, 4096), metavar="N", help="Tasks at a time.  [default: cores]"
        ),
        click.option(
            "--memory",
            type=click.FloatRange(0, 1e6),
            metavar="GB",
            help="For tasks in flight.  [default: half]",
        ),
        click.option("--stream", is_flag=True, help="Read a Hub model by ranges, without storing it."),
        click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster."),
    )


metrics = click.option("--metrics", metavar="A,B", help="Metrics to run.  [default: the usual ones]")
storing = _all(
    click.option(
        "--out", default="profiles", show_default=True, metavar="PATH", help="A folder, or FILE.parquet."
    ),
    click.option("--force", is_flag=True, help="Compute again, reusing nothing."),
)
settings = _all(
    click.option(
        "--set", "settings", metavar="M.S=V", multiple=True, callback=_assignments, help="A metric's setting."
    ),
    click.option("--seed", default=0, show_default=True, help="Seed for sampling."),
)

measuring = _all(
    metrics,
    only,
    click.option("--layers", metavar="0-3,7,-1", help="Only these layers of each stack; -1 is the last."),
    click.option(
        "--view",
        type=click.Choice(["stored", "folded"]),
        default="stored",
        show_default=True,
        help="The matrices as stored, or with their norms folded in.",
    ),
    storing,
    as_json,
    click.option(
        "--show", metavar="A,B", help="Statistics for the summary's columns, with every role listed."
    ),
    settings,
    click.option(
        "--precision",
        type=click.Choice(["auto", "float64"]),
        default="auto",
        show_default=True,
        help="auto takes float32 where that is shown to be enough.",
    ),
    source,
    computing(),
)
