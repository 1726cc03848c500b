"""`terrain explain`: what a statistic or a metric means, from its own declaration."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from terrain.errors import unknown

if TYPE_CHECKING:
    from terrain.measure import Metric, Statistic

_SYMMETRIES = {
    "order": "reordering neurons",
    "rotation": "rotating the residual stream",
    "rescaling": "moving scale between a norm and its matrices",
}


@click.command()
@click.argument("name", metavar="STATISTIC")
def explain(name: str) -> None:
    """Say what a column means, as in `terrain explain effective_rank`.

    STATISTIC may also be METRIC.STATISTIC, or a metric's name for all of its statistics.
    """
    from terrain.cli.screen import console, text
    from terrain.measure import Metric
    from terrain.registry import plugins
    from terrain.tracking.motion import MOTION, STATISTICS

    metrics = {name: plugin.value for name, plugin in plugins(Metric).working.items()}
    declared = {name: metric.statistics for name, metric in metrics.items()} | {MOTION: STATISTICS}
    keys = [(metric, statistic) for metric in declared for statistic in declared[metric]]
    wanted = name.strip().lower().replace(" ", ".")
    found = [key for key in keys if wanted in (*key, ".".join(key))]
    if not found:
        advice = "`terrain list` names the metrics, and `terrain explain METRIC` their statistics."
        raise unknown("statistic", name, {part for key in keys for part in key}, advice)
    found.sort(key=lambda key: -declared[key[0]][key[1]].headline)
    screen = console()
    for metric, statistic in found:
        usage = _usage(metric, metrics[metric]) if metric in metrics else ["`terrain track` measures it."]
        screen.print(text(f"{metric}.{statistic}", "bold"))
        screen.print(text(" ".join([*_meaning(declared[metric][statistic]), *usage])))
        screen.print()
    screen.print(
        text("Chance is what weights, or data, without the structure in question would give.", "dim")
    )


def _meaning(statistic: Statistic) -> Iterator[str]:
    from terrain.measure import SPREADS

    yield f"{statistic.meaning}."
    if statistic.least_effect:
        least = f"{statistic.least_effect:.0%}" if statistic.relative else f"{statistic.least_effect:g}"
        yield f"A gap to chance counts once it is over {SPREADS} standard deviations and over {least}."
    if statistic.is_skewed:
        yield "It is skewed, so its chance level and its summaries are medians."
    if statistic.unchanged_by:
        yield f"It is unchanged by {', or by '.join(_SYMMETRIES[change] for change in statistic.unchanged_by)}."


def _usage(name: str, metric: Metric) -> Iterator[str]:
    option = "" if metric.by_default else f" with --metrics {name}"
    yield f"`terrain {metric.scope.command}` measures it{option}."
    for setting, default in metric.settings.items():
        yield f"--set {name}.{setting}={str(default).lower()} is the default."
