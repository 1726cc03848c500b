"""What an adapter plugin is."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from terrain.model.node import Node
from terrain.model.sites import Site
from terrain.registry import OWN_PACKAGE, plugins
from terrain.sources.source import Preset

Describe = Callable[[Node], Iterable[Site]]


@dataclass(frozen=True)
class Adapter:
    """See `terrain.adapter`, which makes one."""

    function: Describe
    model_types: Collection[str]
    presets: Mapping[str, Preset]
    components: Mapping[str, str | None]
    general: bool = False


def adapter(
    *model_types: str,
    presets: Mapping[str, Preset] | None = None,
    components: Mapping[str, str | None] | None = None,
    general: bool = False,
) -> Callable[[Describe], Adapter]:
    """Make an adapter of a function that yields the sites of a model.

    Args:
        model_types: Each `model_type` or `_class_name` of a config that it was written for.
        presets: Short names for published models.
        components: For files that hold several models: the name that a key prefix stands for, or None for a
            copy that is not measured.
        general: It tests the config's types itself, tower by tower. It gives way to an adapter that declares
            the model's type, and goes before those that only know its names.

    Returns:
        A decorator, whose result is what an entry point of `terrain.adapters` names.

    Example:
        @terrain.adapter("my_model")
        def mine(model):
            for layer in model.layers("decoder", "blocks"):
                yield layer.attention("q", "k", "v", "out")
    """
    return lambda function: Adapter(function, model_types, presets or {}, components or {}, general)


def presets() -> dict[str, Preset]:
    """List the short names of published models. terrain's own keep their names: no package can redirect them.

    Returns:
        Each preset's place on the Hub, by name.

    Example:
        terrain.presets()["t5-small"].repo
    """
    adapters = sorted(plugins(Adapter).working.values(), key=lambda plugin: plugin.package == OWN_PACKAGE)
    return {name: preset for plugin in adapters for name, preset in plugin.value.presets.items()}
