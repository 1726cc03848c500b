from dataclasses import replace

import pytest
import torch

import terrain
from terrain_plugins.fusion.losses import info_nce, procrustes_loss
from terrain_plugins.fusion.models.attention import Attention
from terrain_plugins.fusion.models.base import Shape
from terrain_plugins.fusion.models.paper import FusionTransformer
from terrain_plugins.fusion.models.towers import Towers
from terrain_plugins.fusion.recipes import PaperRecipe, fit

SHAPE = Shape(32, 4)


def test_the_papers_model_has_its_19_million_parameters():
    with torch.device("meta"):
        model = FusionTransformer(Shape(1024, 24), Shape(1024, 24))
    assert sum(weight.numel() for weight in model.parameters()) == pytest.approx(18.9e6, rel=0.01)


@pytest.mark.parametrize("queries", [2, 20])
def test_attention_is_torchs_with_few_queries_or_many(queries):
    torch.manual_seed(0)
    ours, theirs = Attention(32, 4), torch.nn.MultiheadAttention(32, 4, batch_first=True)
    for part in ("weight", "bias"):
        getattr(theirs, f"in_proj_{part}").data = torch.cat(
            [getattr(p, part) for p in (ours.q, ours.k, ours.v)]
        )
    theirs.out_proj.load_state_dict(ours.o.state_dict())
    x, context, mask = (
        torch.randn(3, queries, 32),
        torch.randn(3, 7, 32),
        torch.arange(7) < torch.tensor([[7], [2], [5]]),
    )
    torch.testing.assert_close(ours(x, context, mask), theirs(x, context, context, key_padding_mask=~mask)[0])


@pytest.mark.parametrize("loss", ["pentachoron_weight", "procrustes_weight"])
def test_a_geometric_loss_moves_the_weights(loss, noise):
    plain = PaperRecipe(pentachoron_weight=0, procrustes_weight=0)
    runs = (fit(recipe, noise(40), SHAPE, SHAPE, 0) for recipe in (plain, plain, replace(plain, **{loss: 1})))
    first, again, with_loss = (model.text_head.weight for model in runs)
    assert torch.equal(first, again) and not torch.allclose(first, with_loss, atol=1e-5)


def test_the_batch_sized_procrustes_loss_has_the_full_ones_value_and_gradient():
    torch.manual_seed(0)
    a, b = (torch.randn(6, 20, dtype=torch.float64, requires_grad=True) for _ in range(2))
    short, full = procrustes_loss(a, b), 1 - terrain.aligned_cosine(a - a.mean(0), b - b.mean(0))
    torch.testing.assert_close(short, full)
    torch.testing.assert_close(torch.autograd.grad(short, a), torch.autograd.grad(full, a))


def test_two_captions_of_one_image_are_not_negatives():
    owners = torch.tensor([0, 0, 1])
    related = owners[:, None] == owners
    assert info_nce(30.0 * related, torch.arange(3), related) < 1e-6


def test_a_score_does_not_depend_on_what_else_is_in_the_batch(noise):
    data, model = noise(6), Towers(SHAPE, SHAPE).eval()
    model.remember(noise(9, seed=1).text, noise(9, seed=1).images)
    together = model.score(model.embed_text(data.text), model.embed_images(data.images))
    for row in range(6):
        alone = model.score(
            model.embed_text(data.text.take([row])), model.embed_images(data.images.take([2]))
        )
        torch.testing.assert_close(alone[0, 0], together[row, 2])
