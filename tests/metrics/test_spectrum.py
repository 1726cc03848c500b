import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import terrain
from support import assert_same_numbers, by_statistic, gaussian, measure, save, with_spectrum
from terrain.algebra import matrix

sides = st.integers(2, 40)
seeds = st.integers(0, 999)


def plain_tail(sigma):
    """Every candidate, by the definition."""
    squares, fits = np.sort(sigma**2), []
    for start, least in enumerate(squares[:-1]):
        tail = squares[start:]
        alpha = 1 + len(tail) / np.log(tail / least).sum()
        distance = np.abs(np.arange(len(tail)) / len(tail) - (1 - (tail / least) ** (1 - alpha))).max()
        fits.append((distance, alpha, len(tail)))
    return min(fits)


@given(sides, sides, seeds)
def test_statistics_match_a_float64_svd(rows, columns, seed):
    w = gaussian(rows, columns, seed=seed)
    found, sigma = measure(w, "spectrum"), np.linalg.svd(w.astype(float), compute_uv=False)
    np.testing.assert_allclose(found["singular_values"]["values"], sigma, atol=1e-6 * sigma[0])
    share = sigma / sigma.sum()
    expected = {
        "spectral_norm": sigma[0],
        "frobenius_norm": np.linalg.norm(sigma),
        "stable_rank": (sigma**2).sum() / sigma[0] ** 2,
        "effective_rank": np.exp(-(share * np.log(share)).sum()),
        "rank": len(sigma),
        "condition_number": sigma[0] / sigma[-1],
        "rank_90": 1 + np.argmax(np.cumsum(sigma**2) >= 0.9 * (sigma**2).sum()),
    }
    assert {name: found[name].value for name in expected} == pytest.approx(expected, rel=1e-5)


@given(st.integers(5, 150), seeds)
def test_the_tail_fit_is_that_of_an_exhaustive_search(side, seed):
    w = np.random.default_rng(seed).standard_t(3, (side + 9, side))
    found = measure(w, "spectrum")
    expected = plain_tail(np.linalg.svd(w, compute_uv=False))
    assert [found[name].value for name in ("alpha_ks", "alpha", "alpha_tail")] == pytest.approx(expected)


def test_an_ill_conditioned_matrix_keeps_its_small_singular_values():
    w = with_spectrum(np.logspace(0, -5, 48), 96, 48).astype(np.float32)
    found, sigma = measure(w, "spectrum"), np.linalg.svd(w.astype(float), compute_uv=False)
    np.testing.assert_allclose(found["singular_values"]["values"], sigma, rtol=1e-5)


def test_planted_spikes_are_the_outliers():
    w = gaussian(400, 200) + with_spectrum(np.array([150.0, 120, 90]), 400, 200)
    found = measure(w, "spectrum")["outliers"]
    assert found.value == 3 and found.beyond == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_rank_is_judged_against_the_stored_precision(dtype):
    folder = save("low", {"x.weight": (gaussian(200, 8) @ gaussian(8, 120, seed=1)).astype(dtype)})
    found = by_statistic(terrain.profile(folder, metrics="spectrum"))
    assert found["rank"].value == 8
    assert found["condition_number"].value is None and "rounding" in found["condition_number"].note


@given(st.sampled_from([2e-5, 1e-20, 1e12]), seeds)
def test_scale_changes_no_scale_free_statistic(scale, seed):
    w = gaussian(30, 20, seed=seed).astype(float)
    metrics = "spectrum,sparsity,dead_neurons,pentachoron"
    plain, scaled = measure(w, metrics), measure(w * scale, metrics)
    for name in plain.keys() - {"singular_values", "spectral_norm", "frobenius_norm", "absolute"}:
        assert scaled[name].value == pytest.approx(plain[name].value, rel=1e-6), name


def test_zeros_give_nulls_with_a_reason():
    found = measure(np.zeros((12, 9), np.float32), None)
    assert found["rank"].value == 0 and found["dead_rows"].value == 1
    for name in ("stable_rank", "effective_rank", "alpha", "relative", "cv"):
        assert found[name].value is None and "zeros" in found[name].note


def test_a_convolution_is_flattened_with_a_row_for_each_output():
    w = gaussian(12, 5, 3, 3)
    sigma = np.linalg.svd(w.reshape(12, 45).astype(float), compute_uv=False)
    np.testing.assert_allclose(measure(w, "spectrum")["singular_values"]["values"], sigma)


def test_a_tall_table_is_streamed_and_gives_the_same_numbers(monkeypatch):
    from terrain.checkpoint.tensors import FileTensor

    table = gaussian(40_000, 16)
    table[39_000] = table[5]
    folder = save("table", {"embed.weight": table})
    whole = terrain.profile(folder, out=None)
    sizes, read = [], FileTensor.read
    monkeypatch.setattr(FileTensor, "read", lambda *given: sizes.append((v := read(*given)).size) or v)
    monkeypatch.setattr(matrix, "STREAMED", 1000)
    assert_same_numbers(terrain.profile(folder, out=None), whole)
    assert max(sizes) < table.size / 2
