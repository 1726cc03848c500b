"""The options that `profile` and `compare` have in common."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from typing import Any

from terrain.algebra.backend import pick_devices
from terrain.errors import TerrainError, unknown
from terrain.measure import Metric
from terrain.model.loading import Heads, Model, load
from terrain.model.sites import KINDS
from terrain.registry import plugins
from terrain.results.store import DEFAULT_FOLDER, Out
from terrain.run.scheduling import Pool, cores, local_pool

Names = str | Sequence[str] | None
_CLUSTER_SIZE = 32


@dataclass(frozen=True)
class Options:
    """Keyword arguments of `terrain.profile` and `terrain.compare`; docs/python.md describes each."""

    metrics: Names = None
    only: Names = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    revision: str | None = None
    subfolder: str | None = None
    component: str | None = None
    heads: Heads = None
    adapter: str | os.PathLike[str] | None = None
    device: str = "auto"
    workers: int | None = None
    memory: float | None = None
    scheduler: str | None = None
    out: Out = DEFAULT_FOLDER
    force: bool = False

    def load(self, model: Any, name: str | None = None, untrained: bool = False) -> Model:
        return load(
            model,
            name=name,
            revision=self.revision,
            subfolder=self.subfolder,
            component=self.component,
            heads=self.heads,
            adapter=self.adapter,
            untrained_seed=self.seed if untrained else None,
        )

    def kinds(self) -> list[str]:
        """`attention` covers cross-attention too."""
        chosen = _names(self.only) or list(KINDS)
        for kind in set(chosen) - set(KINDS):
            raise unknown("kind", kind, KINDS)
        return [kind for kind in KINDS if kind in chosen or kind.removeprefix("cross_") in chosen]

    def choose_metrics(self, scopes: Collection[str], command: str) -> dict[str, dict[str, Any]]:
        """The metrics to run, with their settings. It also checks the options, before anything is fetched."""
        self.kinds()
        if self.device != "auto" and not self.scheduler:
            pick_devices(self.device)
        installed = plugins(Metric)
        names = _names(self.metrics) or [
            name for name, p in installed.working.items() if p.value.on in scopes
        ]
        for name in names:
            if installed[name].value.on not in scopes:
                fitting = ", ".join(n for n, p in installed.working.items() if p.value.on in scopes)
                raise TerrainError(
                    f"the metric {name} does not apply to this {command}. Choose from: {fitting}"
                )
        chosen = {name: installed[name].value.settings for name in sorted(names)}
        for key, value in self.settings.items():
            name, _, setting = key.partition(".")
            if setting not in chosen.get(name, ()):
                known = [f"{metric}.{s}" for metric in chosen for s in chosen[metric]]
                raise unknown("setting", key, known, "" if known else "These metrics have none.")
            chosen[name][setting] = _converted(key, value, chosen[name][setting])
        return chosen

    def record(self, metrics: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """What a result file says about the run: all of it, besides the models, that the rows depend on."""
        chosen = {name: plugins(Metric)[name] for name in metrics}
        return {
            "only": None if self.kinds() == list(KINDS) else self.kinds(),
            "seed": self.seed,
            "metrics": {
                name: {
                    "version": plugin.version,
                    "on": plugin.value.on,
                    "settings": metrics[name],
                    "statistics": {key: asdict(s) for key, s in plugin.value.statistics.items()},
                }
                for name, plugin in chosen.items()
            },
        }

    def parallel(self) -> int:
        """How many tasks may run at a time. A cluster's size can change, and a resumed run's tasks must not."""
        return self.workers or (_CLUSTER_SIZE if self.scheduler else cores())

    def pool(self) -> AbstractContextManager[Pool]:
        if self.scheduler:
            from terrain.run.cluster import cluster_pool

            return cluster_pool(self.scheduler, self.device, self.workers)
        return local_pool(self.device, self.workers, self.memory)


def _names(names: Names) -> list[str]:
    parts = names.split(",") if isinstance(names, str) else names or ()
    return [part.strip().lower() for part in parts if part.strip()]


def _converted(key: str, value: Any, default: Any) -> Any:
    """Text from the command line takes the type of the setting's default."""
    if not isinstance(value, str) or not isinstance(default, int | float):
        return value
    try:
        return (
            {"true": True, "false": False}[value.lower()]
            if isinstance(default, bool)
            else type(default)(value)
        )
    except (KeyError, ValueError) as error:
        raise TerrainError(f"the setting {key} takes a value like {default}, not {value!r}") from error
