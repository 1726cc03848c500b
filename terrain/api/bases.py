"""A LoRA that is named beside a whole model stands for that model with the LoRA applied."""

from collections.abc import Sequence

import numpy as np

from terrain.api.keywords import ModelLike
from terrain.api.options import Options
from terrain.checkpoint.lora import Update
from terrain.checkpoint.tensors import Floats
from terrain.errors import TerrainError
from terrain.model.loading import Model, as_written_out_update
from terrain.model.lora_loading import Sum
from terrain.model.sites import Weight

_SAMPLE = 512  # rows and columns
_ROUNDING = 0.005  # a relative error that bfloat16 stays under


def load_together(run: Options, models: Sequence[ModelLike], base: ModelLike | None = None) -> list[Model]:
    """The models, and then `base` if it is given. LoRAs update that, or else the one whole model."""
    given = [*models, *([] if base is None else [base])]
    loaded = [run.load(model) for model in given]
    loras = [found for found in loaded if found.update]
    hosts = [
        model
        for model, found in zip(given, loaded, strict=True)
        if loras and not found.update and not any(_is_written_out(found, lora) for lora in loras)
    ]
    if not hosts:
        named = any(found.layout.adapters for found in loras)
        return [
            as_written_out_update(found, model) if named and not found.update else found
            for model, found in zip(given, loaded, strict=True)
        ]
    if len(hosts) > 1 and (base is None or loaded[-1].update):
        name = loras[0].name
        raise TerrainError(f"{name} is a LoRA; say which model it updates, as in BASE+{name}")
    pairs = zip(given, loaded, strict=True)
    return [run.load(Sum(hosts[-1], model)) if found.update else found for model, found in pairs]


def _is_written_out(model: Model, lora: Model) -> bool:
    """Whether a file holds products B·A. A base may have just the same tensors, so the values have to tell."""
    if _count_tensors(model) != _count_tensors(lora):
        return False
    updates = [w for _, w in lora.layout.items() if isinstance(w.stored, Update) and not w.stored.needs_base]
    shapes = {weight.shape for weight in updates if weight.is_matrix}
    matrices = [w for _, w in model.layout.items() if w.shape in shapes and w.stored.at_hand]
    if not matrices:
        return False
    largest = max(matrices, key=lambda weight: (min(weight.shape[:2]), weight.size))
    sample = _corner(largest)
    rounding = _ROUNDING * np.linalg.norm(sample, 2)
    if 2 * np.linalg.matrix_rank(sample, rounding) <= min(sample.shape):
        return True
    alike = (weight for weight in updates if weight.shape == largest.shape)  # a LoKr's have full rank
    return any(np.abs(_corner(weight) - sample).max() <= _ROUNDING * np.abs(sample).max() for weight in alike)


def _corner(weight: Weight) -> Floats:
    rows = weight.read(slice(0, _SAMPLE))
    return np.nan_to_num(rows.reshape(len(rows), -1)[:, :_SAMPLE], posinf=0, neginf=0)


def _count_tensors(model: Model) -> int:
    return len({weight.key for _, weight in model.layout.items()})
