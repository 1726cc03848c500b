"""Each chance level against a plain simulation."""

import numpy as np
import pytest
import torch
import transformers

import terrain
from support import BERT_NAMES, gaussian, key, measure, rotation, save_bert, with_spectrum
from terrain.measure import SPREADS

DRAWS = 40


def gaussian_bert(name, seed, width=64):
    """Every layer is one draw."""
    rng = np.random.default_rng(seed)
    shapes = dict.fromkeys(BERT_NAMES, (width, width)) | {
        "up": (3 * width, width),
        "down": (width, 3 * width),
    }
    weights = {key(n, r): rng.normal(0, 0.1, shape) for n in range(DRAWS) for r, shape in shapes.items()}
    return save_bert(name, weights)


def assert_calibrated(result, statistics):
    frame = result.frame().dropna(subset=["value", "chance"])
    assert set(frame.statistic) >= set(statistics)
    frame["whole"] = frame["head"].isna()
    for place, rows in frame.groupby(["metric", "statistic", "role", "whole"]):
        gaps, spread = rows.value - rows.chance, rows.chance_sd.mean()
        skewed = place[1].startswith(("alpha", "condition"))
        assert abs(gaps.median() if skewed else gaps.mean()) <= 0.9 * spread + 1e-12, place
        if not skewed and place[1] not in ("outliers", "rank_90"):  # these two hardly vary at all
            assert 0.45 * spread <= gaps.std() <= 1.6 * spread + 1e-12, place
    assert frame.beyond.abs().mean() < 0.01


def test_gaussian_weights_score_chance_in_a_profile():
    statistics = ["alpha", "cv", "cv_unit", "gram_cosine", "positive_fraction", "positivity", "relative"]
    assert_calibrated(terrain.profile(gaussian_bert("a", 0)), statistics)


def test_the_chance_of_symmetry_is_the_mean_of_a_simulation():
    width = 16
    result = terrain.profile(gaussian_bert("a", 0, width), metrics="qk")
    q, k = gaussian(2, 8000, width, width).astype(float)

    def share(form, sign):
        return ((form + sign * form.mT) ** 2).sum(axis=(1, 2)) / (form**2).sum(axis=(1, 2))

    for row in result.rows("qk", "symmetry")[:5]:  # a layer and its four heads
        size = width if row.head is None else width // 4
        assert row.chance == pytest.approx(share(q[:, :size].mT @ k[:, :size], 1).mean() / 4, abs=0.002)
    deviation = result.rows("qk", "symmetry_deviation")[0]
    assert deviation.chance == pytest.approx(np.sqrt(share(q @ k.mT, -1)).mean(), abs=0.004)


def test_new_latent_attention_scores_chance():
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "qk_nope_head_dim": 32, "v_head_dim": 32}
    latents = {"q_lora_rank": 96, "kv_lora_rank": 48, "qk_rope_head_dim": 16}
    sizes = {"hidden_size": 256, "intermediate_size": 16, "vocab_size": 16, "num_hidden_layers": 3}
    torch.manual_seed(0)
    model = transformers.DeepseekV3Model(transformers.DeepseekV3Config(**heads, **latents, **sizes))
    frame = terrain.profile(model, metrics="qk,ov,logit_scale").frame().dropna(subset="head")
    assert frame.beyond.notna().all() and not frame.beyond.any()
    for _, rows in frame.groupby(["metric", "statistic"]):
        assert 0.4 < ((rows.value - rows.chance) / rows.chance_sd).std() < 2


def test_gaussian_weights_score_chance_in_a_comparison():
    result = terrain.compare(gaussian_bert("a", 0), gaussian_bert("b", 1))
    assert_calibrated(result, ["aligned_cosine", "spectral_correlation", "spectral_distance", "raw_cosine"])


@pytest.mark.parametrize(("rows", "first", "second"), [(512, 512, 512), (512, 128, 300), (20, 20, 12)])
def test_the_aligned_chance_is_that_of_random_mixing(rows, first, second):
    a, b = np.arange(1, first + 1) ** -0.5, np.exp(-4 * np.arange(second) / second)
    draws = [
        np.linalg.norm(a[:, None] * rotation(rows, seed)[:first, :second] * b, "nuc")
        / (np.linalg.norm(a) * np.linalg.norm(b))
        for seed in range(8 if rows > 100 else 200)
    ]
    mean, spread = terrain.aligned_chance(a, b, rows)
    assert mean == pytest.approx(np.mean(draws), abs=0.003 if rows > 100 else 0.01)
    assert spread == pytest.approx(np.std(draws, ddof=1), rel=0.6)


def test_alphas_chance_on_large_matrices_is_the_median_of_a_simulation():
    result = terrain.profile(
        {f"x.{n}.weight": gaussian(300, 150, seed=n) for n in range(120)}, metrics="spectrum"
    )
    rows = result.rows("spectrum", "alpha")
    assert 0.3 < np.mean([row.value > row.chance for row in rows]) < 0.7
    assert not any(row.beyond for row in rows)
    assert measure(with_spectrum(np.arange(1, 151) ** -0.5, 300, 150), "spectrum")["alpha"].beyond == -1


@pytest.mark.parametrize("dimension", [5, 16, 128])
def test_the_spheres_cv_is_that_of_uniform_points(dimension):
    points = gaussian(20_000, 5, dimension).astype(float)
    points /= np.linalg.norm(points, axis=2, keepdims=True)
    edges = points[:, 1:] - points[:, :1]
    volumes = np.sqrt(np.linalg.det(edges @ edges.mT))
    assert terrain.sphere_cv(dimension) == pytest.approx(volumes.std() / volumes.mean(), rel=0.025)
    assert terrain.equivalent_dimension(terrain.sphere_cv(dimension)) == pytest.approx(dimension, rel=1e-5)


def test_the_raw_cvs_chance_follows_the_row_norms():
    found = measure(gaussian(2000, 256) * np.exp(0.25 * gaussian(2000, 1, seed=1)), "pentachoron")["cv"]
    assert found.value > 5 * terrain.sphere_cv(256)
    assert found.chance == pytest.approx(found.value, rel=0.03)


def test_beyond_chance_needs_both_a_significant_and_a_sizeable_gap():
    cosine = terrain.Statistic("a cosine")
    assert cosine.beyond(0.505, 0.5, 0.0005) == 0
    assert cosine.beyond(0.6, 0.5, 0.11 / SPREADS) == 0
    assert (cosine.beyond(0.6, 0.5, 0.01), cosine.beyond(0.4, 0.5, 0.01)) == (1, -1)


def test_large_square_gaussian_matrices_do_not_stand_out():
    weights = {f"x.{n}.weight": gaussian(768, 768, seed=n) for n in range(60)}
    result = terrain.profile(weights, metrics="spectrum")
    assert not any(row.beyond for row in result.rows("spectrum", "condition_number"))
    rows = result.rows("spectrum", "stable_rank")
    assert np.mean([row.value for row in rows]) == pytest.approx(rows[0].chance, abs=rows[0].chance_sd / 2)
    assert np.std([row.value for row in rows]) == pytest.approx(rows[0].chance_sd, rel=0.3)
    assert (
        measure(with_spectrum(np.logspace(0, -2, 150), 600, 150), "spectrum")["condition_number"].beyond == 1
    )
