import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from terrain_plugins.fusion.evaluation import DIRECTIONS, derangement, evaluate
from terrain_plugins.fusion.models.base import Model, Shape
from terrain_plugins.fusion.ranking import best_ranks, chance_of_recall

SHAPE = Shape(32, 4)
quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def signature(batch):
    return F.normalize(batch.pooled()[:, 0, 0], dim=-1)


class Plain(Model):
    def embed_text(self, text):
        return {"vector": signature(text)}

    embed_images = embed_text


class PairIdentifier(Plain):
    """Writes one signature of the pair into both outputs, and knows nothing else."""

    joint = True

    def embed_pairs(self, text, images):
        return ({"vector": F.normalize(signature(text) + signature(images), dim=-1)},) * 2


class Constant(Model):
    def embed_text(self, text):
        return {"vector": torch.ones(len(text), 16) / 4}

    embed_images = embed_text


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_pair_identifier_is_at_chance_on_the_headline(noise, direction):
    report = evaluate(PairIdentifier(SHAPE, SHAPE), noise(300, captions=2))
    assert report["paper_protocol"]["true_pairs"][direction]["r1"] == 1
    assert report["paper_protocol"]["mismatched_control"][direction]["r1"] == 1
    headline = report[direction]
    assert headline["r1"] < 0.02
    assert headline["r10"] == pytest.approx(headline["chance"]["r10"], abs=0.03)


def test_a_real_retriever_fails_the_control(noise):
    data = noise(300)
    report = evaluate(Plain(SHAPE, SHAPE), type(data)(data.examples, data.images, data.images), True)
    assert report["text_to_image"]["r1"] == report["paper_protocol"]["true_pairs"]["text_to_image"]["r1"] == 1
    assert report["paper_protocol"]["mismatched_control"]["text_to_image"]["r1"] == 0


def test_ties_do_not_flatter_a_collapsed_model(noise):
    report = evaluate(Constant(SHAPE, SHAPE), noise(20))
    assert (report["text_to_image"]["r10"], report["text_to_image"]["median_rank"]) == (0, 20)
    assert report["pentachoron"] == {"text": None, "image": None}


def test_the_headline_agrees_with_sorting_the_whole_matrix(noise):
    data = noise(270, captions=3)
    report = evaluate(Plain(SHAPE, SHAPE), data)
    scores = signature(data.text) @ signature(data.images).T
    right = data.owners[:, None] == torch.arange(270)
    for direction, (matrix, truth) in zip(DIRECTIONS, [(scores, right), (scores.T, right.T)], strict=True):
        ranks = truth.gather(1, matrix.argsort(descending=True)).int().argmax(1) + 1.0
        assert report[direction]["r10"] == pytest.approx((ranks <= 10).double().mean())
        assert report[direction]["median_rank"] == ranks.quantile(0.5)
        assert report[direction]["pool"] == matrix.shape[1]
    geometry = report["pentachoron"]["text"]
    assert geometry["cv"] == pytest.approx(geometry["chance"], rel=0.1)
    assert geometry["equivalent_dimension"] == pytest.approx(32, rel=0.15)


def test_a_score_that_is_no_number_ranks_last():
    assert best_ranks(torch.tensor([[torch.nan, 0.0, 1.0]]), torch.tensor([[True, False, False]])) == 3


@quick
@given(pool=st.integers(3, 9), answers=st.integers(1, 3), cutoff=st.integers(1, 10))
def test_chance_is_the_share_of_all_orders_that_succeed(pool, answers, cutoff):
    hits = [min(places) < cutoff for places in itertools.combinations(range(pool), answers)]
    assert chance_of_recall(torch.tensor([answers]), pool, cutoff) == pytest.approx(sum(hits) / len(hits))


@quick
@given(count=st.integers(2, 200))
def test_the_control_gives_every_caption_another_image(count):
    partners = derangement(count)
    assert sorted(partners.tolist()) == list(range(count))
    assert (partners != torch.arange(count)).all()
