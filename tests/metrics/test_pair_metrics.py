import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import orthogonal_procrustes
from scipy.stats import wasserstein_distance

import terrain
from support import gaussian, measure_pair, rotation

sides = st.integers(3, 40)
seeds = st.integers(0, 999)


@given(sides, sides, seeds)
def test_procrustes_matches_scipy(rows, columns, seed):
    a, b = (gaussian(rows, columns, seed=seed + i).astype(float) for i in (0, 1))
    found, norms = measure_pair(a, b, "procrustes"), np.linalg.norm(a) * np.linalg.norm(b)
    turned = a @ orthogonal_procrustes(a, b)[0]
    spectra = [np.linalg.svd(w, compute_uv=False) for w in (a, b)]
    expected = {
        "raw_cosine": (a * b).sum() / norms,
        "aligned_cosine": (turned * b).sum() / norms,
        "spectral_correlation": np.corrcoef(*spectra)[0, 1],
        "spectral_distance": wasserstein_distance(*(s / np.sqrt(np.mean(s**2)) for s in spectra)),
    }
    assert {name: found[name].value for name in expected} == pytest.approx(expected, rel=1e-5)
    assert terrain.aligned_cosine(a, b) == pytest.approx(expected["aligned_cosine"])
    np.testing.assert_allclose(a @ terrain.procrustes_rotation(a, b), turned, atol=1e-6)


@given(sides, sides, sides)
def test_alignment_needs_equal_rows_and_not_equal_widths(rows, width, other_width):
    a, b = gaussian(rows, width).astype(float), gaussian(rows, other_width, seed=1).astype(float)
    expected = np.linalg.norm(a.T @ b, "nuc") / np.linalg.norm(a) / np.linalg.norm(b)
    assert measure_pair(a, b, "procrustes")["aligned_cosine"].value == pytest.approx(expected, rel=1e-5)


def test_nothing_is_cut_to_make_shapes_agree():
    a, b = gaussian(30, 20), gaussian(24, 16)
    found = measure_pair(a, b, "procrustes,delta")
    for name in ("raw_cosine", "aligned_cosine", "relative_change"):
        assert found[name].value is None and "differ" in found[name].note
    spectra = (np.linalg.svd(w, compute_uv=False) for w in (a, b))
    expected = wasserstein_distance(*(s / np.sqrt(np.mean(s**2)) for s in spectra))
    assert found["spectral_distance"].value == pytest.approx(expected, rel=1e-5)


def test_a_rotated_input_aligns_and_a_rotated_output_scores_chance():
    a = gaussian(96, 96).astype(float)
    assert measure_pair(a, a @ rotation(96, 1), "procrustes")["aligned_cosine"].value == pytest.approx(1)
    found = measure_pair(a, rotation(96, 1) @ a, "procrustes")
    assert found["aligned_cosine"].beyond == 0 and found["spectral_distance"].value < 1e-9


@given(st.integers(1, 10), seeds)
def test_delta_gives_the_size_and_rank_of_a_change(rank, seed):
    a = gaussian(60, 50, seed=seed)
    change = 0.02 * gaussian(60, rank, seed=seed + 1) @ gaussian(rank, 50, seed=seed + 2)
    found = measure_pair(a, a + change, "delta")
    assert found["rank"].value == rank
    assert found["relative_change"].value == pytest.approx(np.linalg.norm(change) / np.linalg.norm(a), 1e-4)


def test_merge_compares_the_two_changes():
    base, shared, own = (gaussian(50, 40, seed=seed).astype(float) for seed in range(3))
    first, second = 0.1 * shared, 0.05 * (own - shared)
    found = measure_pair(base + first, base + second, "merge", base={"x.weight": base})
    expected = {
        "size_a": np.linalg.norm(first) / np.linalg.norm(base),
        "size_b": np.linalg.norm(second) / np.linalg.norm(base),
        "cosine": (first * second).sum() / np.linalg.norm(first) / np.linalg.norm(second),
        "sign_agreement": np.mean(np.sign(first) == np.sign(second)),
    }
    assert {name: found[name].value for name in expected} == pytest.approx(expected)
    assert found["cosine"].beyond == found["sign_agreement"].beyond == -1


def test_the_rounding_of_heavy_neurons_is_not_counted_as_rank():
    a = gaussian(400, 400)
    a[:3] *= 12
    merged = a + 0.02 * gaussian(400, 8, seed=1) @ gaussian(8, 400, seed=2)
    assert measure_pair(*(torch.from_numpy(w).bfloat16() for w in (a, merged)), "delta")["rank"].value == 8
