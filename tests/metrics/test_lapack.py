"""The direct LAPACK calls give what NumPy gives, and a NumPy without them gives the same tables."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import terrain
from support import assert_same_numbers, bert_weights, save_bert
from terrain.algebra import backend, lapack

pytestmark = pytest.mark.skipif(not lapack.openblas(), reason="NumPy was built on another LAPACK")
seeds, sides = st.integers(0, 2**16), st.integers(1, 150)
LAYOUTS = [np.ascontiguousarray, np.asfortranarray, lambda w: np.repeat(w, 2, axis=1)[::-1, ::2]]


def symmetric(values, seed=0):
    rotation = np.linalg.qr(np.random.default_rng(seed).standard_normal((len(values),) * 2))[0]
    matrix = rotation * values @ rotation.T
    return (matrix + matrix.T) / 2


@given(seeds, sides, sides, sides, st.sampled_from(LAYOUTS), st.sampled_from([np.float32, np.float64]))
def test_a_gram_matrix_does_not_depend_on_blocks_or_layout(seed, rows, side, step, layout, dtype):
    w = layout(np.random.default_rng(seed).standard_normal((rows, side)).astype(dtype))
    gram = lapack.gram((w[start : start + step] for start in range(0, rows, step)), side)
    np.testing.assert_allclose(gram, np.einsum("ki,kj->ij", w, w, dtype=float), rtol=0, atol=1e-12)
    assert (gram == gram.T).all()


@pytest.mark.parametrize("stages", [1, 2])
@given(seeds, st.integers(1, 200), st.sampled_from([1e-150, 1.0, 1e150]))
def test_eigenvalues_are_the_planted_ones(stages, seed, side, scale):
    rng = np.random.default_rng(seed)
    values = np.sort(rng.standard_normal(side) * rng.integers(2, size=side))
    matrix = symmetric(values, seed) * scale
    before = matrix.copy()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lapack, "_CACHE", 1 if stages == 2 else 10**9)
        np.testing.assert_allclose(lapack.eigenvalues(matrix) / scale, values, rtol=0, atol=1e-12)
    assert (matrix == before).all()


def test_a_wide_layer_has_the_singular_values_of_an_svd():
    w = np.random.default_rng(0).standard_normal((1601, 1543)) * np.logspace(0, -5, 1543)
    expected = np.linalg.svdvals(w)
    np.testing.assert_allclose(terrain.singular_values(w), expected, rtol=0, atol=1e-7 * expected[0])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_broken_matrix_is_refused_without_noise(value, capfd):
    matrix = symmetric(np.arange(80.0))
    matrix[3, 7] = matrix[7, 3] = value
    with np.errstate(all="ignore"), pytest.raises(np.linalg.LinAlgError):
        lapack.eigenvalues(matrix)
    assert capfd.readouterr() == ("", "")


@given(seeds, st.integers(65, 150), st.integers(0, 3), st.sampled_from([0.0, 1e-12]))
def test_signs_leave_out_rounding_zeros(seed, side, zeros, tiny):
    rng = np.random.default_rng(seed)
    values = rng.choice([-1, 1], side) * rng.uniform(0.01, 1, side)
    values[:zeros] = tiny
    matrix = symmetric(values, seed)
    assert backend.backend("cpu").signs(matrix, side, 1e-10) == (sum(values > 1e-3), sum(values < -1e-3))
    assert (lapack.positive_count(matrix, 1e-10) is None) == (zeros > 0)


@given(seeds, st.integers(65, 150), st.integers(0, 2))
def test_a_root_multiplies_back(seed, side, missing):
    w = np.random.default_rng(seed).standard_normal((side, 2 * side))
    w[:missing] = 0
    root = terrain.gram_root(w @ w.T)
    np.testing.assert_allclose(root @ root.T, w @ w.T, rtol=0, atol=1e-9)
    assert (lapack.cholesky(w @ w.T) is None) == (missing > 0)


def test_plain_numpy_gives_the_same_tables(monkeypatch):
    a, b = (save_bert(f"m{seed}", bert_weights(width=96, seed=seed)) for seed in (0, 1))

    def tables():
        return terrain.profile(a, device="cpu", out=None), terrain.compare(a, b, device="cpu", out=None)

    direct = tables()
    monkeypatch.setattr(lapack, "usable", lambda: False)
    backend.backend.cache_clear()
    try:
        assert type(backend.backend("cpu")) is backend.Backend
        for pair in zip(direct, tables(), strict=True):
            assert_same_numbers(*pair, 1e-6, 1e-7)
    finally:
        backend.backend.cache_clear()


@pytest.mark.parametrize("routine", ["syrk", "sytrd", "sytrd_sb2st", "sterf", "potrf", "trsm", "sytrf"])
def test_a_routine_that_does_nothing_fails_the_self_check(routine, monkeypatch):
    assert lapack.usable.__wrapped__()
    call = lapack._call
    monkeypatch.setattr(
        lapack, "_call", lambda name, *rest, **more: name != routine and call(name, *rest, **more)
    )
    with np.errstate(all="ignore"):
        assert not lapack.usable.__wrapped__()


def test_both_solvers_agree_on_a_tridiagonal_matrix():
    diagonal, beside = np.full(50, 2.0), np.full(49, -1.0)
    expected = 2 - 2 * np.cos(np.arange(1, 51) * np.pi / 51)
    for solver in (backend.Backend(), backend.LapackBackend()):
        np.testing.assert_allclose(solver.tridiagonal_eigenvalues(diagonal, beside), expected, atol=1e-13)
