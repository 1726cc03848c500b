"""Find the plugins that a name, a package or a file stands for, and check each."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from terrain import registry
from terrain.checkpoint.plugins import Decoder
from terrain.errors import TerrainError, unknown
from terrain.kit.adapter_checks import NAMES, check_adapter
from terrain.kit.format_checks import check_decoder, check_format
from terrain.kit.outcomes import Outcome, Report
from terrain.kit.sample_models import by_default, sample_model
from terrain.measure import Metric
from terrain.model.adapter import Adapter
from terrain.registry import Plugin
from terrain.sources.formats import Format

Target = str | os.PathLike[str] | Format | Decoder | Adapter | Metric
Found = Plugin[Any] | Outcome  # a plugin, or the reason why it does not load
_KINDS = (Format, Decoder, Adapter, Metric)


def check(plugin: Target, *models: object) -> Report:
    """Test a plugin against its contract, as `terrain plugin check` does.

    Args:
        plugin: The object, its installed name, its package's name, or a `.py` file.
        models: What to try it on. For an adapter: presets, Hub ids, paths, configs, modules, state dicts or
            `headers`; by default, the library's config for each model type that it declares. For a format,
            paths of its files; for a decoder, checkpoints in its layout.

    Returns:
        The outcome of each check. A failure raises nothing until `require` is called.

    Example:
        kit.check("codegen", {"model_type": "codegen"}).require("attention")
    """
    return Report(outcomes(find(plugin), models))


def find(target: Target) -> list[Found]:
    if isinstance(target, _KINDS):
        return [Plugin(getattr(target.function, "__name__", "draft"), target, "draft", "")]
    if (name := os.fspath(target)).endswith(".py"):
        if found := registry.drafts(name, *_KINDS):
            return list(found)
        raise TerrainError(
            f"{name} defines no plugin: decorate a function with @adapter(), @metric() or the like"
        )
    everything = installed()
    if chosen := [found for found, *names in everything if _normal(name) in map(_normal, names)]:
        return chosen
    known = {name for _, *names in everything for name in names}
    raise unknown("plugin", name, known, "Install its package, or give its .py file. See `terrain list`.")


def installed() -> list[tuple[Found, str, str]]:
    """Every plugin that a package declares and that can be checked, with its name and that of the package."""
    everything: list[tuple[Found, str, str]] = []
    for kind in _KINDS:
        group: registry.Group[Any] = registry.plugins(kind)
        everything += [(plugin, name, plugin.package) for name, plugin in group.working.items()]
        for fault in group.faults:
            outcome = Outcome(group.noun, fault.name, None, "loads", "failed", fault.cause)
            everything.append((outcome, fault.name, fault.package))
    return everything


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def outcomes(plugins: Sequence[Found], models: Sequence[object]) -> Iterator[Outcome]:
    # A file in a format that is not installed yet cannot be opened, so it is opened only for adapters.
    adapters = any(isinstance(plugin, Plugin) and isinstance(plugin.value, Adapter) for plugin in plugins)
    samples = [sample_model(model) for model in models] if adapters else []
    for plugin in plugins:
        if isinstance(plugin, Outcome):
            yield plugin
        elif isinstance(plugin.value, Format | Decoder):
            is_format = isinstance(plugin.value, Format)
            kind, run = ("format", check_format) if is_format else ("decoder", check_decoder)
            for given in models or [None]:
                label = os.path.basename(given) if isinstance(given, str | os.PathLike) else None
                for name, answer in run(plugin, given):
                    yield Outcome(kind, plugin.name, label, name, *answer)
        elif isinstance(plugin.value, Metric):
            from terrain.kit.metric_checks import check_metric

            for name, answer in check_metric(plugin.value):
                yield Outcome("metric", plugin.name, None, name, *answer)
        elif chosen := samples or [by_default(name) for name in plugin.value.model_types]:
            for model in chosen:
                for name, answer in check_adapter(plugin, model):
                    yield Outcome("adapter", plugin.name, model.name, name, *answer)
        else:
            why = "it declares no model type. Give a checkpoint with --model"
            yield from (Outcome("adapter", plugin.name, None, name, "not checked", why) for name in NAMES)
