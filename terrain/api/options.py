"""The options that `profile`, `compare` and `check` have in common."""

import os
import uuid
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields, replace
from typing import Literal

from terrain.algebra.devices import pick_devices
from terrain.aliases import Config
from terrain.api.keywords import ModelLike, check_keywords
from terrain.api.keywords import Names as Names
from terrain.errors import TerrainError, unknown
from terrain.measure import Metric
from terrain.model.layer_choice import LayerRanges, Layers
from terrain.model.loading import Heads, Model, load
from terrain.model.lora_loading import Sum
from terrain.model.sites import KINDS
from terrain.registry import Plugin, plugins
from terrain.results.store import DEFAULT_FOLDER, Out
from terrain.run.choice import Choice
from terrain.run.scheduling import Pool, cores, local_pool
from terrain.run.tasks import Task

_CLUSTER_SIZE = 32


@dataclass(frozen=True)
class Options:
    """The `Keywords` of one run, with their defaults."""

    metrics: str | Metric | Sequence[str | Metric] | None = None
    only: Names = None
    layers: Layers = None
    view: Literal["stored", "folded"] = "stored"
    settings: Config = field(default_factory=dict)
    seed: int = 0
    revision: str | None = None
    subfolder: str | None = None
    component: str | None = None
    heads: Heads = None
    adapter: str | os.PathLike[str] | None = None
    precision: Literal["auto", "float64"] = "auto"
    stream: bool = False
    device: str = "auto"
    workers: int | None = None
    memory: float | None = None
    scheduler: str | None = None
    out: Out = DEFAULT_FOLDER
    force: bool = False

    @classmethod
    def of(cls, verb: Callable[..., object], given: Config) -> Options:
        """From a verb's keyword arguments. A mistyped one gets a suggestion."""
        given = check_keywords(verb, given, {option.name: option.type for option in fields(cls)})
        layers = given.get("layers")
        return cls(**{**given, "layers": None if layers is None else str(LayerRanges.of(layers))})

    def load(self, model: ModelLike | Sum, name: str | None = None, untrained: bool = False) -> Model:
        loaded = load(
            model,
            name=name,
            revision=self.revision,
            subfolder=self.subfolder,
            component=self.component,
            heads=self.heads,
            adapter=self.adapter,
            download="stream" if self.stream else "all",
            untrained_seed=self.seed if untrained else None,
        )
        return loaded.narrowed(self.layers, self.view, rename=name is None)

    def kinds(self) -> list[str]:
        """`attention` covers cross-attention too."""
        chosen = _names(self.only) or list(KINDS)
        if strange := set(chosen) - set(KINDS):
            raise unknown("kind", min(strange), KINDS)
        return [kind for kind in KINDS if kind in chosen or kind.removeprefix("cross_") in chosen]

    def choose_metrics(self, scopes: Collection[str], command: str) -> list[Choice]:
        """The metrics to run, with their settings. It also checks the options, before anything is fetched."""
        self.kinds()
        if self.device != "auto" and not self.scheduler:
            pick_devices(self.device)
        fitting = [name for name, plugin in plugins(Metric).working.items() if plugin.value.on in scopes]
        usual = [name for name in fitting if plugins(Metric)[name].value.by_default]
        chosen: dict[str, Choice] = {}
        for choice in map(_choice, _metric_list(self.metrics) or usual):
            if chosen.setdefault(choice.name, choice).metric is not choice.metric:
                raise TerrainError(f"two of the metrics are called {choice.name}; rename one's function")
        for name, choice in chosen.items():
            if choice.metric.on not in scopes:
                raise TerrainError(
                    f"the metric {name} does not apply to this {command}. Choose from: {', '.join(fitting)}"
                )
        settings = {name: choice.metric.settings for name, choice in chosen.items()}
        for key, value in self.settings.items():
            name, _, setting = key.partition(".")
            if setting not in settings.get(name, ()):
                known = [f"{metric}.{s}" for metric in settings for s in settings[metric]]
                raise unknown("setting", key, known, "" if known else "These metrics have none.")
            settings[name][setting] = _converted(key, value, settings[name][setting])
        return [
            replace(chosen[name], settings=settings[name], precision=self.precision)
            for name in sorted(chosen)
        ]

    def parallel(self) -> int:
        """How many tasks may run at a time. A cluster's size can change, and a resumed run's tasks must not."""
        return self.workers or (_CLUSTER_SIZE if self.scheduler else cores())

    def pool(self, portable: Sequence[Task] = ()) -> AbstractContextManager[Pool]:
        """`portable` are the tasks, if another process could read their weights."""
        if self.scheduler:
            from terrain.run.cluster import cluster_pool

            return cluster_pool(self.scheduler, self.device, self.workers)
        return local_pool(self.device, self.workers, self.memory, portable)


def _metric_list(metrics: object) -> list[str | Metric]:
    if isinstance(metrics, str):
        return [*_names(metrics)]
    if isinstance(metrics, Metric):
        return [metrics]
    if metrics is not None and not isinstance(metrics, Iterable):
        raise TerrainError(
            f"metrics takes names, or functions under @terrain.metric, and not {metrics!r:.60}"
        )
    return [metric for entry in metrics or () for metric in _metric_list(entry)]


def _choice(metric: str | Metric) -> Choice:
    if isinstance(metric, str):
        return Choice(metric, {})
    for plugin in plugins(Metric).working.values():
        if plugin.value is metric:
            return Choice(plugin.name, {})
    name = getattr(metric.function, "__name__", "metric")
    if name in plugins(Metric).working:
        raise TerrainError(f"an installed metric is called {name} too; rename the function")
    # Nothing shows whether a notebook's function still computes the same, so its rows are never reused.
    return Choice(name, {}, Plugin(name, metric, "given", uuid.uuid4().hex[:8]))


def _names(names: Names) -> list[str]:
    parts = names.split(",") if isinstance(names, str) else names
    return [part.strip().lower() for part in parts or () if part.strip()]


def _converted(key: str, value: object, default: object) -> object:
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
