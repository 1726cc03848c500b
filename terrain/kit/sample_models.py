"""The models that an adapter is tried on."""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from terrain.aliases import Config, Json
from terrain.checkpoint.opening import open_memory, open_source
from terrain.checkpoint.tensors import Checkpoint, Floats, Tensor
from terrain.errors import TerrainError, first_line
from terrain.files import read_json
from terrain.model.adapter import presets
from terrain.model.matching import model_type
from terrain.sources.names import resolve, split_component

if TYPE_CHECKING:
    from torch.nn import Module

    from terrain.kit.forward_trace import Trace


@dataclass(frozen=True, eq=False)
class _Header(Tensor):
    def read(self, rows: slice = slice(None)) -> Floats:
        raise TerrainError("only the shapes of this model are known")

    @property
    def at_hand(self) -> bool:
        return False


def headers(shapes: Mapping[str, Sequence[int]], config: Config | None = None) -> Checkpoint:
    """Make a model that is only names and shapes, so that a test needs no weights and no network.

    Args:
        shapes: Each tensor's shape, by its stored name.
        config: The model's config, if it has one.

    Returns:
        What `check` takes as a model.

    Example:
        kit.check(my_adapter, kit.headers({"blocks.0.up.weight": [32, 8], "blocks.0.down.weight": [8, 32]}))
    """
    return Checkpoint({key: _Header(tuple(s), "float32") for key, s in shapes.items()}, dict(config or {}))


@dataclass
class SampleModel:
    """A config, with the tensors of a real checkpoint and the caller's module if there are any."""

    name: str
    config: Json
    checkpoint: Checkpoint | None = None
    module: Module | None = None


def sample_model(model: object) -> SampleModel:
    """Of a name or path, a config or its file, a module, a state dict, or `headers`."""
    name = None
    if isinstance(model, str | os.PathLike):
        if os.fspath(model).endswith(".json") and not os.fspath(model).endswith(".index.json"):
            return _from_json(Path(model))
        model, component = split_component(model)
        source = resolve(model, presets(), component=component, download="headers")
        name, model = source.name, open_source(source)
    if isinstance(model, Mapping) and (kind := model_type(model)):
        return SampleModel(kind, dict(model))
    checkpoint = model if isinstance(model, Checkpoint) else open_memory(model)
    name = name or model_type(checkpoint.config) or "the given tensors"
    if isinstance(model, Checkpoint | Mapping):
        return SampleModel(name, checkpoint.config, checkpoint)
    from torch.nn import Module

    return SampleModel(name, checkpoint.config, checkpoint, model if isinstance(model, Module) else None)


def _from_json(path: Path) -> SampleModel:
    """A config, or the arguments of `headers`."""
    content = read_json(path)
    if "shapes" not in content:
        return SampleModel(path.name, content)
    try:
        checkpoint = headers(**content)
        if any(type(n) is not int or n < 0 for tensor in checkpoint.tensors.values() for n in tensor.shape):
            raise ValueError
    except (AttributeError, TypeError, ValueError) as error:
        raise TerrainError(
            f"{path} should hold only `config` and `shapes`, a list of sizes by name"
        ) from error
    return SampleModel(path.name, checkpoint.config, checkpoint)


def by_default(name: str) -> SampleModel:
    """The library's default config for a type. diffusers names its types by class, so they have capitals."""
    return SampleModel(name, {"model_type" if name == name.lower() else "_class_name": name})


@dataclass
class Replica:
    """A shrunken model as its library saves it, or a copy of the caller's module, and the record of one run."""

    checkpoint: Checkpoint
    trace: Trace


@contextmanager
def replica(model: SampleModel) -> Iterator[Replica | str]:
    """The replica, whose files last as long as the block; or the reason why there is none."""
    has_example = getattr(model.module, "example_input_array", None) is not None
    with TemporaryDirectory() as folder:
        made: Replica | str
        try:
            if model.module is not None and has_example:
                made = _copy(model.module)
            else:
                made = _replicate(model.config, Path(folder))
        except TerrainError as error:
            made = str(error)
            if model.checkpoint and not has_example:
                made += ". `kit.check` can run a module of your own that has an `example_input_array`"
        yield made


def _copy(module: Module) -> Replica:
    from terrain.kit.forward_trace import copy_plain, run

    model = copy_plain(module)
    return Replica(open_memory(model), run(model))


def _replicate(config: Config, folder: Path) -> Replica:
    if not model_type(config):
        raise TerrainError("there is no config with a model type, so no library can build the model")
    from terrain.kit.forward_trace import build_plain, run
    from terrain.kit.shrinking import shrink

    with quietly():
        model = build_plain(shrink(config))
        try:
            model.save_pretrained(folder)  # stored names and layouts differ from those in memory
        except (ValueError, RuntimeError, TypeError) as error:
            raise TerrainError(f"its library cannot save the shrunken model ({first_line(error)})") from error
        return Replica(open_source(resolve(folder, {})), run(model))


@contextmanager
def quietly() -> Iterator[None]:
    """The libraries' remarks on a made-up model say nothing about the plugin."""
    from transformers.utils import logging as bars

    shown, level = bars.is_progress_bar_enabled(), logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            bars.disable_progress_bar()
            yield
    finally:
        logging.disable(level)
        if shown:
            bars.enable_progress_bar()
