"""A metric as a run has chosen it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from terrain.algebra.backend import Precision
from terrain.aliases import Config, Json
from terrain.measure import Metric
from terrain.registry import Plugin, plugins


@dataclass(frozen=True)
class Choice:
    """An installed metric travels to workers by name. One that the caller made is `given`."""

    name: str
    settings: Config
    given: Plugin[Metric] | None = None
    precision: Precision = "auto"

    @property
    def plugin(self) -> Plugin[Metric]:
        return self.given or plugins(Metric)[self.name]

    @property
    def metric(self) -> Metric:
        return self.plugin.value

    def record(self) -> Json:
        """What a result file says about it."""
        return {
            "version": self.plugin.version,
            "on": self.metric.on,
            "settings": self.settings,
            "precision": self.precision,
            "statistics": {name: asdict(statistic) for name, statistic in self.metric.statistics.items()},
        }


Choices = Sequence[Choice]
