"""Float32 is kept only where it meets the contract, which a plain float64 SVD is the judge of."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import terrain
from support import bert_weights, by_statistic, gaussian, measure, numbers, save, save_bert, with_spectrum
from terrain.algebra import lapack, matrix

N = 256


def edited(weight, index, value):
    weight = weight.copy()
    weight[index] = value(weight) if callable(value) else value
    return weight


def planted(sigma, rows=N):
    return lambda seed: with_spectrum(np.asarray(sigma), rows, N, seed)


HARD = {
    "square": lambda seed: gaussian(N, N, seed=seed),
    "tall": lambda seed: gaussian(40 * N, N, seed=seed),
    "wide": lambda seed: gaussian(N, 3 * N, seed=seed),
    "almost square": lambda seed: gaussian(N, N + 1, seed=seed),
    "graded": planted(np.logspace(0, -6, N)),
    "gently graded": planted(np.logspace(0, -2.4, N), 2 * N),
    "power law": planted(np.arange(1.0, N + 1) ** -1),
    "a few tiny": planted([*np.linspace(1, 0.1, N - 5), 1e-3, 1e-4, 2e-5, 4e-6, 1e-6]),
    "a cluster of tiny": planted([*np.linspace(1, 0.1, N - 12), *[3e-4] * 12]),
    "flat but for one": planted([*np.ones(N - 1), 1e-3]),
    "nearly flat": planted(np.linspace(1, 0.999, N)),
    "low rank": planted(np.linspace(1, 0.5, 40)),
    "one short of full rank": planted(np.linspace(1, 0.2, N - 1)),
    "a common mean": lambda seed: gaussian(2 * N, N, seed=seed) + 30,
    "a heavy column": lambda seed: edited(gaussian(N, N, seed=seed), np.s_[:, 7], lambda w: 300 * w[:, 7]),
    "heavy twins": lambda seed: edited(
        gaussian(2 * N, N, seed=seed), np.s_[:, 3:5], lambda w: 40 * w[:, :1] + 0.02 * w[:, 3:5]
    ),
    "dead neurons": lambda seed: edited(gaussian(N, N, seed=seed), np.s_[:9], 0),
    "heavy tails": lambda seed: np.random.default_rng(seed).standard_t(2, (N, N)),
    "positive": lambda seed: np.abs(gaussian(N, N, seed=seed)),
}


def assert_contract(weight, device="cpu"):
    folder = save("m", {"x.weight": weight})
    found, reference = (
        by_statistic(terrain.profile(folder, metrics="spectrum", out=None, **options))
        for options in ({"device": device}, {"precision": "float64"})
    )
    exact = np.linalg.svdvals(weight.astype(np.float64))
    rank, sigma = int(reference["rank"].value), np.array(found["singular_values"]["values"])
    assert found["rank"].value == rank
    assert np.all(np.abs(sigma - exact)[:rank] <= np.minimum(0.01 * exact[:rank], 2e-5 * exact[0]))
    for name in found.keys() - {"singular_values"}:
        tolerance = (
            {"rel": 0.01} if name == "condition_number" else {"rel": 1e-4, "abs": 1e-4 * (name == "alpha_ks")}
        )
        expected = reference[name].value
        assert found[name].value == (expected and pytest.approx(expected, **tolerance)), name


@pytest.mark.parametrize("kind", HARD)
@settings(max_examples=3, phases=[Phase.generate])
@given(
    seed=st.integers(0, 2**16),
    scale=st.sampled_from([1.0, 1.0, 1e-7, 1e7, 1e-25, 1e25]),
    dtype=st.sampled_from([np.float32, np.float32, ml_dtypes.bfloat16]),
)
def test_hard_spectra_meet_the_contract(kind, seed, scale, dtype):
    assert_contract((scale * HARD[kind](seed)).astype(dtype))


@pytest.mark.parametrize("kind", HARD)
def test_torch_meets_it_too(kind):
    assert_contract(HARD[kind](1).astype(np.float32), "torch-cpu")


@pytest.mark.skipif(not lapack.usable(), reason="NumPy was built on another LAPACK")
@pytest.mark.parametrize(
    ("kind", "precision", "doubles"),
    [("square", "auto", 0), ("tall", "auto", 0), ("graded", "auto", 1), ("tall", "float64", 1)],
)
def test_float64_is_paid_for_only_where_it_is_needed_or_asked(kind, precision, doubles, monkeypatch):
    calls, spectrum = [], matrix.gram_spectrum
    monkeypatch.setattr(matrix, "gram_spectrum", lambda gram: calls.append(1) or spectrum(gram))
    measure(HARD[kind](0).astype(np.float32), "spectrum", precision=precision, device="cpu")
    assert len(calls) == doubles


def assert_same_scalars(run):
    quick, exact = (numbers(run(precision)) for precision in ("auto", "float64"))
    assert quick.value.isna().equals(exact.value.isna())
    others = exact.statistic != "condition_number"
    np.testing.assert_allclose(quick.value[others], exact.value[others], rtol=1e-4, atol=1e-5)


def test_every_default_metric_is_within_the_contract():
    base = bert_weights(layers=2, width=N)
    other = bert_weights(layers=2, width=N, seed=1)
    a, b, c = (
        save_bert("a", base),
        save_bert("b", other),
        save_bert("c", {n: w + other[n] / 9 for n, w in base.items()}),
    )
    assert_same_scalars(lambda precision: terrain.profile(a, precision=precision))
    for partner in (b, c):
        assert_same_scalars(lambda precision, to=partner: terrain.compare(a, to, precision=precision))


@pytest.mark.parametrize("kind", ["low rank", "a common mean", "graded", "heavy twins"])
def test_hard_matrices_keep_the_other_metrics_within_it(kind):
    first, second = (
        {f"x.{n}.weight": HARD[kind](seed + n).astype(np.float32) for n in (0, 1)} for seed in (0, 5)
    )
    assert_same_scalars(lambda precision: terrain.profile(first, precision=precision))
    assert_same_scalars(lambda precision: terrain.compare(first, second, precision=precision))


def test_orthogonal_layers_have_no_likeness_in_float32_either():
    layers = {f"x.{n}.weight": planted(np.ones(N))(n).astype(np.float32) for n in (0, 1)}
    assert_same_scalars(
        lambda precision: terrain.profile(layers, metrics="decorrelation", precision=precision)
    )


def test_rows_of_one_precision_do_not_stand_for_the_other():
    terrain.profile(save_bert("m"), metrics="spectrum")
    assert not terrain.profile("m", metrics="spectrum", precision="float64").reused


@pytest.mark.parametrize("change", [1e-2, 1e-4])
def test_the_distance_of_nearly_equal_spectra_has_an_absolute_bound(change):
    a = gaussian(N, N).astype(np.float32)
    b = (a + change * gaussian(N, N, seed=1)).astype(np.float32)
    spectra = [np.linalg.svd(w.astype(float), compute_uv=False) for w in (a, b)]
    first, second = (sigma / np.sqrt(np.mean(sigma**2)) for sigma in spectra)
    result = terrain.compare({"w.weight": a}, {"w.weight": b}, metrics="procrustes")
    [row] = result.rows("procrustes", "spectral_distance")
    assert row.value == pytest.approx(np.abs(first - second).mean(), abs=1e-6)
