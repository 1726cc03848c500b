"""The ways to get a model from paired features."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .closed_form import fit_cca, fit_procrustes
from .features import Features
from .losses import SIMPLEX_POINTS, info_nce, pentachoron_loss, procrustes_loss
from .models.base import Model, Shape
from .models.matching import packed, similarities
from .models.paper import FusionTransformer
from .models.towers import Towers
from .training import Schedule, optimise

Recipe = Callable[[Features, Shape, Shape], Model]
SAMPLE = 256  # images, on which features are standardised
BANK_CAPTIONS, BANK_IMAGES = 2500, 1000


@dataclass(frozen=True)
class PaperRecipe:
    """The paper gives no loss weights; these keep the geometric terms well below the contrastive one."""

    joint: bool = True
    layers: int = 1
    temperature: float = 0.07
    pentachoron_weight: float = 0.1
    procrustes_weight: float = 0.1
    schedule: Schedule = Schedule(epochs=1, batch=256, learning_rate=3e-4, weight_decay=0.01)

    def __call__(self, data: Features, text: Shape, vision: Shape) -> Model:
        model = FusionTransformer(text, vision, self.layers, self.joint)
        owners = data.owners

        def loss(rows: Tensor) -> Tensor:
            images = owners[rows]
            pair = model.embed_pairs(data.text.take(rows.tolist()), data.images.take(images.tolist()))
            return self.loss(pair[0]["vector"], pair[1]["vector"], images.to(data.text.device), int(rows[0]))

        optimise(model, loss, len(data.text), self.schedule, data.text.device)
        return model

    def loss(self, text: Tensor, images: Tensor, owners: Tensor, seed: int) -> Tensor:
        with torch.autocast(text.device.type, enabled=False):
            rows = torch.arange(len(text), device=text.device)
            loss = info_nce(text @ images.T / self.temperature, rows, owners[:, None] == owners)
            # One row an image: embedded apart, an image's rows are equal and would span flat simplices.
            first = (owners[:, None] == owners).int().argmax(1) == rows
            if self.pentachoron_weight and first.sum() > SIMPLEX_POINTS:
                spread = pentachoron_loss(text[first], seed) + pentachoron_loss(images[first], seed)
                loss = loss + self.pentachoron_weight * spread
            if self.procrustes_weight:
                loss = loss + self.procrustes_weight * procrustes_loss(text, images)
            return loss


@dataclass(frozen=True)
class TowersRecipe:
    """A batch is some images with all their captions. Each of the two scores has a loss of its own."""

    vector_temperature: float = 0.05
    parts_temperature: float = 0.017
    schedule: Schedule = Schedule(epochs=12, batch=128, learning_rate=1e-3, weight_decay=0.1, warmup=0.05)

    def __call__(self, data: Features, text: Shape, vision: Shape) -> Model:
        model, device = Towers(text, vision), data.text.device
        sample = data.take(_some(len(data.images), SAMPLE))
        model.standardise_on(sample.text, sample.images)

        def loss(rows: Tensor) -> Tensor:
            batch = data.take(rows.tolist())
            scores = similarities(packed(model.encode_text(batch.text)), model.encode_images(batch.images))
            owners = batch.owners.to(device)
            own = owners[:, None] == torch.arange(len(rows), device=device)
            by_vectors = info_nce(scores[0] / self.vector_temperature, owners, own)
            return by_vectors + info_nce(scores[1] / self.parts_temperature, owners, own)

        optimise(model, loss, len(data.images), self.schedule, device)
        captions, images = _some(len(data.text), BANK_CAPTIONS), _some(len(data.images), BANK_IMAGES)
        model.remember(data.text.take(captions), data.images.take(images))
        return model


def _some(rows: int, most: int) -> list[int]:
    return torch.randperm(rows)[:most].tolist()


PAPER_RECIPES = {"paper": PaperRecipe(), "paper-apart": PaperRecipe(joint=False)}
RECIPES: dict[str, Recipe] = {
    "default": TowersRecipe(),
    **PAPER_RECIPES,
    "cca": fit_cca,
    "procrustes": fit_procrustes,
}


def fit(recipe: Recipe, data: Features, text: Shape, vision: Shape, seed: int) -> Model:
    torch.manual_seed(seed)
    return recipe(data, text, vision).to(data.text.device).eval()
