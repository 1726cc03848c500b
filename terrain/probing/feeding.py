"""Turn samples, or the caller's own batches, into calls of a model."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

import torch
from torch import Tensor, nn

from terrain.aliases import JsonValue
from terrain.errors import TerrainError
from terrain.model.pretrained import Pretrained
from terrain.probing.activations import NO_TOKEN
from terrain.probing.samples import Samples
from terrain.probing.tensors import tensors_in
from terrain.signatures import parameters_of

_TEXTS_AT_A_TIME = 4096
_TOKENS_IN_A_PICTURE = 256  # about
Inputs = dict[str, object]  # a model's arguments, by name


@dataclass(frozen=True)
class Call:
    """One forward pass. `samples` has the place in the data of each of its rows."""

    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: Inputs
    samples: Sequence[int]

    def __call__(self) -> object:
        return self.function(*self.args, **self.kwargs)

    def next_tokens(self) -> Tensor | None:
        """For each token the one that follows it, where both are real."""
        ids = self.kwargs.get("input_ids", self.args[0] if self.args else None)
        if not isinstance(ids, Tensor):
            return None
        if isinstance(mask := self.kwargs.get("attention_mask"), Tensor):
            ids = ids.masked_fill(mask == 0, NO_TOKEN)
        return nn.functional.pad(ids[:, 1:], (0, 1), value=NO_TOKEN)


@dataclass
class Feeder:
    """`counts` gathers what was fed: `samples`, `tokens` of text, and the texts that were `cut`."""

    name: str
    model: nn.Module
    batch_tokens: int
    max_tokens: int
    wants_logits: bool
    counts: Counter[str] = field(default_factory=Counter)

    @cached_property
    def _device(self) -> torch.device:
        return next(self.model.parameters()).device

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return parameters_of(self.model.forward)

    def _setting(self, name: str) -> JsonValue:
        config = getattr(self.model, "config", None)
        return getattr(config, name, None) or getattr(getattr(config, "text_config", None), name, None)

    def _method(self, name: str) -> Callable[..., object]:
        """One that the library adds to torch's modules."""
        return getattr(self.model, name)

    @property
    def predicts_text(self) -> bool:
        """Whether it is a causal language model with its head."""
        if not hasattr(self.model, "main_input_name") or self._setting("is_encoder_decoder"):
            return False
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        return type(self.model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()

    def passes(self, data: Samples) -> list[str]:
        """Which of "texts" and "pictures" the model is given. One with a tower for each gets both."""
        texts = data.has_texts and "input_ids" in self._parameters
        towers = hasattr(self.model, "get_text_features")
        pictures = data.has_pictures and "pixel_values" in self._parameters and (towers or not texts)
        if texts or pictures:
            return [kind for kind, is_given in (("texts", texts), ("pictures", pictures)) if is_given]
        if "input_ids" in self._parameters:
            advice = "takes texts, and the data has none; give --data a text file or a table"
        elif "pixel_values" in self._parameters:
            advice = "takes pictures, and the data has none; add --images, or give --data a folder"
        else:
            advice = "takes neither texts nor pictures; call terrain.probe from Python with batches"
        raise TerrainError(f"{self.name} {advice}")

    def from_samples(self, data: Samples, files: Pretrained) -> Iterator[Call]:
        self.counts["samples"] = len(data.items)
        for kind in self.passes(data):
            yield from self._texts(data, files) if kind == "texts" else self._pictures(data, files)

    def _without_head(self) -> nn.Module:
        """A language model's head can be a third of its work."""
        body = getattr(self.model, "base_model", self.model)
        takes_the_same = hasattr(body, "main_input_name")  # timm's model inside its wrapper does not
        return body if takes_the_same and not (self.wants_logits and self.predicts_text) else self.model

    def _texts(self, data: Samples, files: Pretrained) -> Iterator[Call]:
        """A batch holds texts of one length, so there is no padding to compute on."""
        tokenizer, function = files.tokenizer, getattr(self.model, "get_text_features", self._without_head())
        limits = self.max_tokens, tokenizer.model_max_length, self._setting("max_position_embeddings")
        limit = min(each for each in limits if each and each > 0)  # XLNet says −1 for none
        for start in range(0, len(data.items), _TEXTS_AT_A_TIME):
            texts = [str(item.text) for item in data.items[start : start + _TEXTS_AT_A_TIME]]
            by_length = defaultdict(list)
            for index, ids in enumerate(tokenizer(texts, truncation=True, max_length=limit + 1)["input_ids"]):
                if len(ids) > limit:
                    ids = tokenizer(texts[index], truncation=True, max_length=limit)["input_ids"]
                    self.counts["cut"] += 1
                if not ids:
                    raise TerrainError(f"{self.name}'s tokenizer gives no tokens for {texts[index]!r:.40}")
                by_length[len(ids)].append((start + index, ids))
            for length, group in sorted(by_length.items()):
                self.counts["tokens"] += length * len(group)
                step = max(1, self.batch_tokens // length)
                for first in range(0, len(group), step):
                    samples, rows = zip(*group[first : first + step], strict=True)
                    inputs = self._completed({"input_ids": torch.tensor(rows, device=self._device)})
                    yield Call(function, (), inputs, samples)

    def _pictures(self, data: Samples, files: Pretrained) -> Iterator[Call]:
        if "input_ids" in self._parameters:
            function = self._method("get_image_features")
        elif self._setting("is_encoder_decoder"):
            function = cast(nn.Module, self._method("get_encoder")())
        else:
            function = self._without_head()
        step, dtype = max(1, self.batch_tokens // _TOKENS_IN_A_PICTURE), next(self.model.parameters()).dtype
        for start in range(0, len(data.items), step):
            items = data.items[start : start + step]
            pixels = torch.stack([files.pixels(item.picture(files.side)) for item in items if item.picture])
            inputs: Inputs = {"pixel_values": pixels.to(self._device, dtype)}
            yield Call(function, (), inputs, range(start, start + len(items)))

    def from_batches(self, batches: Iterable[object]) -> Iterator[Call]:
        for batch in batches:
            args, kwargs = self._arguments(self._moved(batch))
            first = next((tensor for tensor in tensors_in((args, kwargs)) if tensor.ndim), None)
            if first is None:
                takes = ", ".join(list(self._parameters)[:3])
                raise TerrainError(f"a batch holds no tensor that {self.name} takes; it takes {takes}")
            start = self.counts["samples"]
            self.counts["samples"] += len(first)
            yield Call(self.model, args, kwargs, range(start, start + len(first)))
        if not self.counts["samples"]:
            raise TerrainError("the data holds no batches")

    def _arguments(self, batch: object) -> tuple[tuple[object, ...], Inputs]:
        named = {
            name: p for name, p in self._parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        is_library = hasattr(self.model, "main_input_name")
        if isinstance(batch, Mapping):
            # A data set's other columns, and another model's inputs, are left out.
            takes_any = len(named) < len(self._parameters) and not (is_library and named)
            inputs = {key: part for key, part in batch.items() if key in named or takes_any}
            return (), self._completed(self._padded_at_the_end(inputs))
        args = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
        if len(args) == 1 and is_library:
            return (), self._completed(self._padded_at_the_end({str(self.model.main_input_name): args[0]}))
        if len(named) == len(self._parameters) and len(args) > len(named):
            args = args[: len(named)]  # the rest are labels
        needed = sum(parameter.default is parameter.empty for parameter in named.values())
        needed = max(needed, 1)
        if needed < len(args) <= len(named):
            raise TerrainError(
                f"item {needed + 1} of a batch may be labels, or {self.name}'s "
                f"{list(named)[needed]}; give each batch as a dict of arguments"
            )
        return args, {}

    def _padded_at_the_end(self, inputs: Inputs) -> Inputs:
        """With a mask. Padding in front would move a text to other positions, which changes what it gives."""
        ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
        if not isinstance(ids, Tensor) or ids.ndim != 2 or not hasattr(self.model, "main_input_name"):
            return inputs
        if mask is None and "attention_mask" in self._parameters:
            mask = inputs["attention_mask"] = self._mask_by_padding_token(ids)
        if not isinstance(mask, Tensor) or mask.shape != ids.shape or "position_ids" in inputs:
            return inputs
        leading = (mask > 0).long().argmax(1, keepdim=True)
        if not leading.any() or bool((mask < 0).any()):
            return inputs
        rows = torch.arange(len(ids), device=ids.device)[:, None]
        columns = (torch.arange(ids.shape[1], device=ids.device) + leading) % ids.shape[1]
        for name, part in inputs.items():
            is_decoders = self._setting("is_encoder_decoder") and name.startswith(("labels", "decoder_"))
            if isinstance(part, Tensor) and part.shape[:2] == ids.shape and not is_decoders:
                inputs[name] = part[rows, columns]
        return inputs

    def _mask_by_padding_token(self, ids: Tensor) -> Tensor | None:
        """Its runs at either end. None if there are none, or the same token also starts or ends a text."""
        config = getattr(self.model, "config", None)
        padding, *ends = (getattr(config, f"{name}_token_id", None) for name in ("pad", "bos", "eos"))
        if padding is None or any(padding in (end if isinstance(end, list) else [end]) for end in ends):
            return None
        is_text = ids != padding
        has_started, has_more = is_text.cumsum(1) > 0, is_text.flip(1).cumsum(1).flip(1) > 0
        mask = has_started & has_more
        return None if mask.all() else mask.long()

    def _completed(self, inputs: Inputs) -> Inputs:
        """A decoder without inputs is given the labels, or else the encoder's text, as in teacher forcing."""
        if "use_cache" in self._parameters:
            inputs.setdefault("use_cache", False)
        if not self._setting("is_encoder_decoder") or "decoder_inputs_embeds" in inputs:
            return inputs
        padding, start = (
            getattr(self.model.config, f"{name}_token_id", None) for name in ("pad", "decoder_start")
        )
        ids, labels, text = map(inputs.get, ("decoder_input_ids", "labels", "input_ids"))
        real: object
        if isinstance(ids, Tensor):
            real = torch.ones_like(ids) if padding is None else ids != padding
            real[:, 0] = True  # some models start with the padding token
        elif isinstance(target := text if labels is None else labels, Tensor):
            real = inputs.get("attention_mask") if labels is None else target != NO_TOKEN
            first = padding if start is None else start
            inputs["decoder_input_ids"] = nn.functional.pad(target[:, :-1].clamp(min=0), (1, 0), value=first)
        else:
            return inputs
        if isinstance(real, Tensor):
            inputs.setdefault("decoder_attention_mask", real.long())
        return inputs

    def _moved(self, batch: object) -> object:
        if isinstance(batch, Tensor):
            return batch.to(self._device)
        if isinstance(batch, Mapping):
            return {key: self._moved(part) for key, part in batch.items()}
        return [self._moved(part) for part in batch] if isinstance(batch, tuple | list) else batch
