"""A probe on a CUDA card gives what it gives on the CPU."""

import numpy as np
import pytest
import torch
import transformers

import terrain
from probe.worlds import tokenised, values

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
CARD = "cuda:0"


def assert_alike(on_card, on_cpu, tolerance=2e-3):
    assert terrain.summary(on_card)["devices"] == {CARD: 1} and not terrain.summary(on_card)["fell_back"]
    assert on_card.statistics.keys() == on_cpu.statistics.keys()
    for key in on_cpu.statistics:
        if key[0] != "token_pentachoron":  # other batch sizes draw other tokens
            # One neighbour in 450 may change places in a near tie.
            allowed = max(tolerance, 0.02 if key[0] == "mutual_knn" else 0)
            found, expected = (np.array(values(result, *key), float) for result in (on_card, on_cpu))
            np.testing.assert_allclose(found, expected, rtol=tolerance, atol=allowed, err_msg=str(key))
    expected = pytest.approx(values(on_cpu, "token_pentachoron", "cv"), rel=0.2)
    assert values(on_card, "token_pentachoron", "cv") == expected


def test_one_model_with_ablation(zoo, command):
    arguments = "probe", zoo / "llama", "--data", zoo / "texts.txt", "--ablate", "--json"
    on_card, on_cpu = (
        terrain.read(command(*arguments, "--device", device, "--out", folder).json["path"])
        for device, folder in ((CARD, "card"), ("cpu", "cpu"))
    )
    assert_alike(on_card, on_cpu)
    assert len([rise for rise in values(on_card, "ablation", "loss_increase") if rise]) == 3


def test_a_pair_on_pictures_and_captions(zoo):
    data = {"data": zoo / "captions.csv", "images": zoo / "images", "pool": "mean", "out": None}
    on_card, on_cpu = (terrain.probe(zoo / "bert", zoo / "vit", device=d, **data) for d in (CARD, "cpu"))
    assert_alike(on_card, on_cpu)
    assert len(values(on_card, "cka", "score")) == 9


def test_a_live_module_with_padding_stays_on_its_card(zoo):
    model = transformers.AutoModel.from_pretrained(zoo / "t5")
    on_cpu = terrain.probe(model, data=tokenised(zoo, padding_side="left"), ablate=True)
    on_card = terrain.probe(model.to(CARD), data=tokenised(zoo, padding_side="left"), ablate=True)
    assert_alike(on_card, on_cpu)
    assert str(model.device) == CARD


def test_bfloat16_moves_the_scores_little(zoo):
    data = {"data": zoo / "texts.txt", "metrics": "cka", "out": None}
    on_card = terrain.probe(zoo / "bert", zoo / "llama", device=CARD, dtype="bfloat16", **data)
    on_cpu = terrain.probe(zoo / "bert", zoo / "llama", device="cpu", **data)
    assert terrain.summary(on_card)["devices"] == {CARD: 1}
    assert values(on_card, "cka", "score") == pytest.approx(values(on_cpu, "cka", "score"), abs=0.02)
