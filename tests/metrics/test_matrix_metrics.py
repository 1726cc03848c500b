import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import terrain
from support import bert_weights, gaussian, key, measure, save_bert

seeds = st.integers(0, 999)


def cosine(a, b):
    return (a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b)


@given(st.floats(0.01, 3), seeds)
def test_sparsity_counts_small_weights(scale, seed):
    w = scale * gaussian(40, 30, seed=seed).astype(float)
    found, rms = measure(w, "sparsity"), np.sqrt(np.mean(w**2))
    assert found["absolute"].value == np.mean(np.abs(w) < 0.1)
    assert found["relative"].value == np.mean(np.abs(w) < 0.1 * rms)
    assert found["absolute"].chance == pytest.approx(math.erf(0.1 / rms / math.sqrt(2)))


def test_dead_rows_and_input_channels_are_named():
    w = gaussian(20, 10, 3, 3)
    w[[3, 7]] *= 0.005
    w[9] *= 0.02
    w[:, 4] = 0
    found = measure(w, "dead_neurons")
    assert (found["dead_rows"].value, found["dead_rows"]["values"]) == (0.1, [3, 7])
    assert (found["dead_columns"].value, found["dead_columns"]["values"]) == (0.1, [4])


def test_health_counts_what_is_broken():
    w = gaussian(10, 8)
    w[6], w[8] = w[1], -w[2]
    assert measure(w, "health")["duplicate_rows"]["values"] == [6]
    w[0, :3] = np.nan, np.inf, -7e4
    found = measure(w, "health,spectrum")
    assert (found["nonfinite"].value, found["max_abs"].value) == (2, 7e4)
    assert found["stable_rank"].value is None and "NaN" in found["stable_rank"].note


@pytest.mark.parametrize("role", ["q", "o", "up", "down"])
def test_decorrelation_follows_its_definition_in_every_layer(role):
    weights = bert_weights(layers=15, width=16)
    frame = terrain.profile(save_bert("deep", weights), metrics="decorrelation").frame()
    found = frame[frame.role == role].pivot(index="layer", columns="statistic", values="value")
    assert list(found.index) == list(range(1, 15))

    def centred_gram(w):
        gram = w @ w.T if role in ("o", "down") else w.T @ w
        return gram - np.eye(len(gram)) * np.trace(gram) / len(gram)

    for layer in found.index:
        a, b = (weights[key(n, role)].astype(float) for n in (layer, layer - 1))
        assert found.cosine[layer] == pytest.approx(cosine(a, b))
        assert found.gram_cosine[layer] == pytest.approx(cosine(centred_gram(a), centred_gram(b)))


def test_only_the_gram_cosine_sees_a_layer_with_shuffled_neurons():
    weights = bert_weights(layers=2)
    weights[key(1, "up")] = np.roll(weights[key(0, "up")], 5, axis=0)
    frame = terrain.profile(save_bert("m", weights), metrics="decorrelation").frame()
    found = frame[frame.role == "up"].set_index("statistic")
    assert found.beyond.cosine == 0 and found.value.gram_cosine == pytest.approx(1)


def test_sketches_estimate_the_gram_cosine():
    weights = bert_weights(layers=2)
    weights[key(1, "q")] += 1.2 * weights[key(0, "q")]
    frame = terrain.profile(save_bert("m", weights), metrics="decorrelation,sketch").frame()
    rows = frame[frame.role == "q"]
    exact = rows[rows.statistic == "gram_cosine"].value.item()
    assert exact > 0.4
    assert cosine(*rows[rows.statistic == "gram"]["values"]) == pytest.approx(exact, abs=0.15)


@given(st.integers(4, 30), seeds)
def test_a_volume_is_the_cayley_menger_one(width, seed):
    points = gaussian(5, width, seed=seed).astype(float)
    bordered = np.ones((6, 6)) - np.eye(6)
    bordered[1:, 1:] = ((points[:, None] - points) ** 2).sum(axis=2)
    expected = math.sqrt(-np.linalg.det(bordered) / 9216)
    np.testing.assert_allclose(terrain.pentachoron_volumes(points, samples=20), expected, rtol=1e-6)


def test_simplices_take_every_row_alike_and_none_twice():
    picks = terrain.draw_simplices(7, 7000, np.random.default_rng(0))
    assert all(len(set(row)) == 5 for row in picks.tolist())
    for column in picks.T:
        np.testing.assert_allclose(np.bincount(column), 1000, rtol=0.12)


def test_the_equivalent_dimension_finds_a_subspace():
    basis = np.linalg.qr(gaussian(200, 16))[0].T
    found = measure(gaussian(2000, 16, seed=1) @ basis, "pentachoron", settings={"pentachoron.samples": 8000})
    assert found["cv_unit"].value == pytest.approx(0.205, abs=4 * found["cv_unit_se"].value)
    assert found["equivalent_dimension"].value == pytest.approx(16, rel=0.08)
    assert found["equivalent_dimension"].beyond == -1


def test_the_standard_error_is_the_spread_over_seeds():
    w = gaussian(3000, 12)
    runs = [measure(w, "pentachoron", seed=seed) for seed in range(40)]
    spread = np.std([run["cv"].value for run in runs])
    assert np.mean([run["cv_se"].value for run in runs]) == pytest.approx(spread, rel=0.35)


def test_the_public_geometry_has_true_gradients():
    a, b = (torch.tensor(gaussian(8, 6, seed=s), dtype=torch.float64, requires_grad=True) for s in (0, 1))
    assert torch.autograd.gradcheck(lambda points: terrain.pentachoron_cv(points, samples=20), [a])
    assert torch.autograd.gradcheck(terrain.aligned_cosine, [a, b])


def test_a_list_with_nan_is_stored_and_read():
    @terrain.metric("matrix", listed=terrain.Statistic(""))
    def gappy(w):
        yield terrain.Value("listed", values=np.array([1, np.nan]))

    result = terrain.profile({"x.weight": gaussian(4, 4)}, metrics=gappy)
    [row] = result.rows("gappy", "listed")
    np.testing.assert_array_equal(result.array(row), [1, np.nan])
