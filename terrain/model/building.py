"""Have transformers or diffusers build the architecture that a config describes. No remote code is run."""

import copy
import sys
from importlib.metadata import version
from typing import TYPE_CHECKING, cast

from terrain.aliases import Config, Json
from terrain.errors import TerrainError, first_line
from terrain.files import digest

if TYPE_CHECKING:
    from diffusers.models.modeling_utils import ModelMixin
    from transformers import PreTrainedConfig, PreTrainedModel

type LibraryModel = PreTrainedModel | ModelMixin
type ModelClass = type[PreTrainedModel]


def build(config: Config, *, device: str = "cpu", seed: int = 0) -> LibraryModel:
    """A freshly initialised `torch.nn.Module` in float32. On the `meta` device it takes no memory."""
    import torch

    try:
        with torch.random.fork_rng(devices=[]), torch.device(device):
            torch.default_generator.manual_seed(seed)
            builder = _from_diffusers if "_class_name" in config else _from_transformers
            return builder(copy.deepcopy(dict(config))).eval()
    except TerrainError:
        raise
    except Exception as error:  # the libraries check a config only by using it
        raise TerrainError(f"its library cannot build this config ({first_line(error)})") from error


def initialise(config: Config, seed: int) -> tuple[LibraryModel, str]:
    """The untrained model, and a hash of all that its weights depend on. Says first what memory it needs."""
    import psutil

    needed = 4 * sum(parameter.numel() for parameter in build(config, device="meta").parameters())
    free = psutil.virtual_memory().available
    amount = f"the untrained model needs {needed / 1e9:.2f} GB of memory, and {free / 1e9:.1f} GB are free"
    if needed > free:
        raise TerrainError(amount)
    print(amount.replace("the", "The", 1), file=sys.stderr)
    libraries = [version(library) for library in ("torch", "transformers", "diffusers")]
    return build(config, seed=seed), digest(config, seed, libraries)


def _from_diffusers(config: Json) -> LibraryModel:
    import diffusers

    kind = getattr(diffusers, str(config["_class_name"]), None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)):
        raise TerrainError(f"diffusers has no model class {config['_class_name']}")
    return kind.from_config(config)


def _from_transformers(config: Json) -> LibraryModel:
    import torch

    kind, settings = transformers_model(config)
    return kind._from_config(settings, dtype=torch.float32, attn_implementation="eager")


def transformers_model(config: Json) -> tuple[ModelClass, PreTrainedConfig]:
    """The class that a config names, or else its type's base model; and the config as transformers holds it."""
    import transformers

    if config.get("model_type") == "timm_wrapper" or (
        "pretrained_cfg" in config and "model_type" not in config
    ):
        config = _timm_config(config)
    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise TerrainError("there is no config.json with a model type that transformers or diffusers knows")
    # An attention implementation can name a kernel on the Hub, which is code.
    ignored = ("attn_implementation", "experts_implementation", "auto_map", "quantization_config")
    settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(
        _without(copy.deepcopy(config), ignored)
    )
    architectures = config.get("architectures") or [""]
    named = getattr(transformers, str(architectures[0]), None)
    if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
        return named, settings
    if type(settings) not in transformers.MODEL_MAPPING:
        raise TerrainError(f"transformers has no base model for '{settings.model_type}'")
    base = cast("ModelClass | tuple[ModelClass, ...]", transformers.MODEL_MAPPING[type(settings)])
    return (base[0] if isinstance(base, tuple) else base), settings


def _timm_config(config: Json) -> Json:
    """transformers runs timm's models through timm."""
    try:
        import timm
    except (ImportError, RuntimeError) as error:  # the second from a torchvision that is for another torch
        raise TerrainError(f"it needs timm ({first_line(error)}); run: pip install timm") from error
    # timm would also take a repository or a file from a config, and load those.
    if not timm.is_model(name := str(config.get("architecture"))):
        raise TerrainError(f"this version of timm has no architecture {name!r}")
    return _without(config, ("checkpoint_path",)) | {"model_type": "timm_wrapper"}


def _without(config: Json, endings: tuple[str, ...]) -> Json:
    return {
        key: _without(value, endings) if isinstance(value, dict) else value
        for key, value in config.items()
        if not str(key).removesuffix("_internal").endswith(endings)
    }
