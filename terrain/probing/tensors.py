"""From what a module takes and returns to rows of tokens without padding."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from terrain.measure import Undefined
from terrain.probing.activations import Activations
from terrain.signatures import parameters_of

_SOUND = ("input_features", "input_values")
_FRAME_COUNT = "_get_feat_extract_output_lengths"  # in transformers, the length that the convolutions leave


def tensors_in(content: object) -> Iterator[Tensor]:
    """Those in arguments or a result, at any depth and in order."""
    if isinstance(content, Tensor):
        yield content
    elif isinstance(content, Mapping | tuple | list):
        for part in content.values() if isinstance(content, Mapping) else content:
            yield from tensors_in(part)


def first_floats(content: object, like: Tensor | None = None) -> Tensor:
    """The first tensor of real numbers; of several, one with the shape of `like`."""
    found = [tensor for tensor in tensors_in(content) if tensor.is_floating_point() and tensor.ndim > 1]
    if not found:
        raise Undefined("its module passes on no tensor of activations")
    return next((tensor for tensor in found if like is not None and tensor.shape == like.shape), found[0])


def features_last(values: Tensor, widths: Collection[int], is_convolution: bool = False) -> Tensor:
    """Pictures have their channels second, and sequences have theirs last."""
    fits_second = values.shape[1] in widths and (values.ndim > 3 or values.shape[-1] not in widths)
    return values.movedim(1, -1) if is_convolution or fits_second else values


@dataclass(frozen=True)
class Tokens:
    """Which tokens of a batch are real. `mask` is `[samples, length]`, or None if all are."""

    mask: Tensor | None

    def rows(self, values: Tensor) -> Tensor:
        """`[..., width]` as `[real tokens, width]` in float32."""
        rows = values.reshape(-1, values.shape[-1])
        if self.mask is not None:
            if tuple(values.shape[:-1]) not in (tuple(self.mask.shape), (self.mask.numel(),)):
                raise Undefined("its tokens do not line up with the mask, so padding cannot be left out")
            rows = rows[self.mask.flatten().to(rows.device)]
        return rows.float()

    def activations(
        self, values: Tensor, before: Tensor | None, next_tokens: Tensor | None = None
    ) -> Activations:
        rows = self.rows(values)
        if self.mask is None:
            positions = torch.from_numpy(np.arange(len(rows)) % values.shape[1:-1].numel())
        else:
            positions = (self.mask.cumsum(1) - 1)[self.mask]
            next_tokens = None if next_tokens is None else next_tokens[self.mask]
        earlier = self.rows(before) if before is not None and before.shape == values.shape else None
        following = None if next_tokens is None else next_tokens.flatten().to(rows.device)
        return Activations(rows, earlier, positions.to(rows.device), following)

    def pooled(self, rows: Tensor, samples: int, pool: str) -> Tensor:
        """`[samples, width]` from what `rows` returned: the mean, the first or the last of each one's tokens."""
        if self.mask is None:
            tokens = rows.reshape(samples, -1, rows.shape[1])
            return tokens.mean(1) if pool == "mean" else tokens[:, 0 if pool == "first" else -1]
        counts = self.mask.sum(1).tolist()
        if not all(counts):
            raise Undefined("a sample is all padding")
        return torch.cat([Tokens(None).pooled(own, 1, pool) for own in rows.split(counts)])


def _frames(model: nn.Module, mask: Tensor) -> Tensor:
    """A mask of sound at the lower rate of the model's layers. One that is not padded at its end is kept."""
    if mask.ndim != 2 or bool((mask[:, 1:] > mask[:, :-1]).any() or (mask < 0).any()):
        return mask
    count = getattr(model, _FRAME_COUNT)
    frames = torch.arange(int(count(torch.tensor(mask.shape[1]))), device=mask.device)
    return frames < count(mask.long().sum(1))[:, None]


class Masks:
    """Follows the `attention_mask` that each tower is given, so that a decoder's tokens get the decoder's."""

    def __init__(self, model: nn.Module, hooks: ExitStack) -> None:
        self._given: dict[str, object] = {}
        self._sound_mask: Tensor | None = None
        for name, module in model.named_modules():
            if module is model or hasattr(module, "main_input_name"):
                names = list(parameters_of(module.forward))
                hook = partial(self._note, f"{name}." if name else "", names)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))

    def _note(
        self,
        tower: str,
        names: list[str],
        module: nn.Module,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> None:
        mask = (dict(zip(names, args, strict=False)) | kwargs).get("attention_mask")
        if getattr(module, "main_input_name", None) in _SOUND and hasattr(module, _FRAME_COUNT):
            # Whisper does not hand its mask on to its encoder.
            self._sound_mask = mask if isinstance(mask, Tensor) else self._sound_mask
            mask = None if self._sound_mask is None else _frames(module, self._sound_mask)
        self._given[tower] = mask

    def clear(self) -> None:
        self._given.clear()
        self._sound_mask = None

    def at(self, module: str) -> Tokens:
        """By the innermost tower around a module. One that is given a ready-made bias has its parent's mask."""
        towers = sorted((tower for tower in self._given if f"{module}.".startswith(tower)), reverse=True)
        for mask in (self._given[tower] for tower in towers):
            if mask is None:
                break
            if isinstance(mask, Tensor) and mask.ndim == 2:
                if mask.is_floating_point() and bool((mask < 0).any()):
                    raise Undefined(
                        "its attention_mask is not of ones and zeros, so padding cannot be left out"
                    )
                return Tokens(None if mask.all() else mask.bool())
        else:
            if towers:
                raise Undefined("its attention_mask is not [samples, length], so padding cannot be left out")
        return Tokens(None)
