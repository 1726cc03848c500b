"""The library's own model with a checkpoint's weights, and its tokenizer and pixels. No remote code is run."""

from __future__ import annotations  # or `inspect.signature` fails on the names under TYPE_CHECKING

import os
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from terrain.aliases import Json
from terrain.errors import TerrainError, first_line
from terrain.model.building import build, transformers_model
from terrain.model.lora_loading import weights_of
from terrain.sources.source import Source

if TYPE_CHECKING:
    from diffusers.models.modeling_utils import ModelMixin
    from PIL.Image import Image
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

# On a CPU, torch keeps a kernel and its buffers for each of the last 1,024 shapes. Batches of text rarely
# repeat a shape, so that would grow to gigabytes.
_KERNEL_CACHES = ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY")


@dataclass
class Pretrained:
    """A model of transformers or diffusers, ready to run. Its weights are read as `profile` reads them.

    Args:
        source: What `terrain.locate` returns.

    Example:
        bert = Pretrained(terrain.locate("bert-large"))
        states = bert.module().base_model(**bert.tokenizer("A dog", return_tensors="pt")).last_hidden_state
    """

    source: Source

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The config as transformers holds it."""
        with self._loading("transformers cannot read its config"):
            return transformers_model(self.source.config)[1]

    def module(self, dtype: torch.dtype = torch.float32) -> torch.nn.Module:
        """On the CPU, in evaluation mode. It is an error if the files lack a weight that the model uses."""
        for setting in _KERNEL_CACHES:
            os.environ.setdefault(setting, "64")
        checkpoint = weights_of(self.source)
        weights = {}
        for key, tensor in checkpoint.tensors.items():
            writable = np.require(tensor.read(), requirements="W")
            weights[checkpoint.names.get(key, key)] = torch.from_numpy(writable).to(dtype)
        with self._loading("its library cannot load it"):
            load = _load_diffusers if "_class_name" in checkpoint.config else _load_transformers
            module, absent = load(checkpoint.config, weights, dtype)
        state = module.state_dict()
        # Checkpoints with another head leave out the pooler, which stands after all the layers.
        missing = sorted(key for key in absent if state[key].is_floating_point() and "pooler" not in key)
        if missing:
            raise TerrainError(
                f"{self.source.name}: its files lack {len(missing)} of the weights of a "
                f"{type(module).__name__}, such as {missing[0]}"
            )
        return module.eval()

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The tokenizer that lies beside the weights."""
        import transformers

        with self._loading("its tokenizer does not load"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(**self._files, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # what transformers makes up without files
            raise TerrainError(f"{self.source.name}: it has no tokenizer files")
        return tokenizer

    @property
    def side(self) -> int:
        """The side of the square pictures that the model takes."""
        settings = self._picture_settings
        size = (settings.get("do_center_crop") and settings.get("crop_size")) or settings["size"]
        return min(filter(None, size.values())) if isinstance(size, dict) else size

    def pixels(self, picture: Image) -> torch.Tensor:
        """An RGB picture as `[3, height, width]`, with its colours scaled as the model expects."""
        settings, colours = self._picture_settings, torch.from_numpy(np.array(picture)) / 255
        if settings.get("do_normalize", True):
            colours = (colours - torch.tensor(settings["image_mean"])) / torch.tensor(settings["image_std"])
        return colours.permute(2, 0, 1)

    @cached_property
    def _picture_settings(self) -> Json:
        import transformers

        if timm := self.source.config.get("pretrained_cfg"):
            with self._loading("its pretrained_cfg does not describe its pictures"):
                return {"size": timm["input_size"][-1], "image_mean": timm["mean"], "image_std": timm["std"]}
        with self._loading("its preprocessor_config.json does not load"):
            settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(**self._files)
            if lacking := {"size", "image_mean", "image_std"} - settings.keys():
                raise ValueError(f"it lacks {', '.join(sorted(lacking))}")
        return settings

    @property
    def _files(self) -> Json:
        """Where transformers finds the tokenizer or the picture settings."""
        source = self.source
        if source.repo is None:
            return {"pretrained_model_name_or_path": source.folder}
        return {
            "pretrained_model_name_or_path": source.repo,
            "revision": source.revision,
            "subfolder": source.subfolder or "",
        }

    @contextmanager
    def _loading(self, problem: str) -> Iterator[None]:
        """One line for any failure, and none of the library's reports of unused heads."""
        from transformers.utils import logging

        verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        except TerrainError as error:
            raise TerrainError(f"{self.source.name}: {error}") from error
        except MemoryError:
            raise
        except Exception as error:  # the libraries check their files only by using them
            raise TerrainError(f"{self.source.name}: {problem} ({first_line(error)})") from error
        finally:
            logging.set_verbosity(verbosity)
            if bars:
                logging.enable_progress_bar()


Loaded = tuple[torch.nn.Module, list[str]]  # a model, and the weights that the files lack


def _load_transformers(config: Json, weights: dict[str, torch.Tensor], dtype: torch.dtype) -> Loaded:
    kind, settings = transformers_model(config)
    loaded = kind.from_pretrained(
        None, config=settings, state_dict=weights, dtype=dtype, output_loading_info=True
    )
    module, report = cast("tuple[PreTrainedModel, Json]", loaded)  # its annotation leaves out the report
    missing, body = list(report["missing_keys"]), f"{module.base_model_prefix}."
    if module.base_model is not module and not all(key.startswith(body) for key in missing):
        # The files have no such head as the config names, and the layers do not need one.
        return module.base_model, [key.removeprefix(body) for key in missing if key.startswith(body)]
    return module, missing


def _load_diffusers(config: Json, weights: dict[str, torch.Tensor], dtype: torch.dtype) -> Loaded:
    module = cast("ModelMixin", build(config))
    renamed = OrderedDict(weights)
    module._fix_state_dict_keys_on_load(renamed)  # older VAEs have other names for their attention
    missing = module.load_state_dict(renamed, strict=False, assign=True).missing_keys
    return module, missing
