"""Frozen BERT- and ViT-like encoders that turn captions and pictures into feature records.

A record holds `tokens.N`, every token after layer N, and `pooled`, the class token and the mean of the other
tokens at each tapped layer. Inner layers are normalised token by token, so that outliers do not rule a mean.
Checkpoints depend on these fields: add to them, and never change what one means.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

import terrain
from terrain_plugins.data.files import digest
from terrain_plugins.data.pictures import UNREADABLE, load_picture, why_unreadable

from .models.base import Shape
from .precision import fast_dtype, mixed_precision
from .store import Record

FEATURE_VERSION = 1
MAX_CAPTION_TOKENS = 128


class Encoder:
    role: ClassVar[str]
    input_name: ClassVar[str]

    def __init__(self, source: terrain.Source, device: str) -> None:
        self.source, self.device = source, device
        self.key = digest(FEATURE_VERSION, source.fingerprint)
        # A CPU is fastest when a batch's activations stay in its cache.
        self.batch_tokens = 800 if device == "cpu" else 16384
        self.files = terrain.Pretrained(source)
        self.config = self.files.config
        if self.config.is_encoder_decoder or not hasattr(self.config, "num_attention_heads"):
            raise self._unsuitable(f"'{self.config.model_type}' is not a single transformer encoder")
        if type(self.config) not in transformers.MODEL_MAPPING:
            raise self._unsuitable(f"transformers has no base model for '{self.config.model_type}'")
        architecture: Any = transformers.MODEL_MAPPING[type(self.config)]  # a class, though not annotated so
        if architecture.main_input_name != self.input_name:
            raise self._unsuitable(f"it takes {architecture.main_input_name}")
        self.shape = Shape(self.config.hidden_size, self.config.num_hidden_layers)

    @property
    def token_layers(self) -> set[int]:
        return {self.shape.depth}

    @cached_property
    def model(self) -> transformers.PreTrainedModel:
        model = self.files.module().base_model
        assert isinstance(model, transformers.PreTrainedModel)
        self._speed_up(model, fast_dtype(self.device))
        return model.to(self.device).eval()

    def _speed_up(self, model: transformers.PreTrainedModel, dtype: torch.dtype) -> None:
        raise NotImplementedError

    def _unsuitable(self, reason: str) -> terrain.TerrainError:
        return terrain.TerrainError(f"{self.source.name} cannot be the {self.role} encoder: {reason}")

    @torch.inference_mode()
    def _run(self, inputs: Tensor) -> list[Record]:
        model = self.model
        with mixed_precision(self.device):
            output = model(inputs.to(self.device), output_hidden_states=True)
        width, depth = self.shape.width, self.shape.depth
        states = {n: F.layer_norm(output.hidden_states[n].float(), (width,)) for n in self.shape.taps[:-1]}
        states[depth] = output.last_hidden_state.float()
        pooled = [torch.stack([state[:, 0], state[:, 1:].mean(1)], 1) for state in states.values()]
        fields = {"pooled": torch.stack(pooled, 1)} | {f"tokens.{n}": states[n] for n in self.token_layers}
        fields = {name: tensor.to("cpu", torch.bfloat16) for name, tensor in fields.items()}
        return [{name: tensor[row] for name, tensor in fields.items()} for row in range(len(inputs))]


class TextEncoder(Encoder):
    role, input_name = "text", "input_ids"

    @property
    def token_layers(self) -> set[int]:
        return {self.shape.middle, self.shape.depth}

    def _speed_up(self, model: transformers.PreTrainedModel, dtype: torch.dtype) -> None:
        """Only the products lose precision: on some captions BERT's last layers magnify rounding errors."""
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.to(dtype)

    def encode(self, captions: Mapping[str, str]) -> Iterator[tuple[str, Record]]:
        """Records by key. A batch holds captions of one length, so there is no padding to compute on."""
        limit = min(MAX_CAPTION_TOKENS, self.config.max_position_embeddings)
        by_length = defaultdict(list)
        for key, caption in captions.items():
            ids = self.files.tokenizer(caption, truncation=True, max_length=limit)["input_ids"]
            by_length[len(ids)].append((key, ids))
        for length, group in by_length.items():
            step = self.batch_tokens // length
            for start in range(0, len(group), step):
                keys, rows = zip(*group[start : start + step], strict=True)
                yield from zip(keys, self._run(torch.tensor(rows)), strict=True)


class ImageEncoder(Encoder):
    role, input_name = "vision", "pixel_values"

    def _speed_up(self, model: transformers.PreTrainedModel, dtype: torch.dtype) -> None:
        if dtype == torch.bfloat16:  # float16 lacks the range for a ViT's outliers, and is left to autocast
            model.to(dtype)
            if self.device == "cpu":  # where the fused kernel is slower than plain products
                model.set_attn_implementation("eager")

    def encode(self, paths: Mapping[str, Path], failures: dict[str, str]) -> Iterator[tuple[str, Record]]:
        """Records by key. For a picture that cannot be read, the reason goes into `failures`."""
        pixels = self._pixels(paths, failures)
        step = max(1, self.batch_tokens // (self.files.side // self.config.patch_size) ** 2)
        while batch := dict(islice(pixels, step)):
            yield from zip(batch, self._run(torch.stack(list(batch.values()))), strict=True)

    def _pixels(self, paths: Mapping[str, Path], failures: dict[str, str]) -> Iterator[tuple[str, Tensor]]:
        for key, path in paths.items():
            try:
                picture = load_picture(path, self.files.side)
            except UNREADABLE as error:
                failures[key] = why_unreadable(error)
            else:
                yield key, self.files.pixels(picture)
