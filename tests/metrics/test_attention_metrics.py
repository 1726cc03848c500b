import numpy as np
import pytest

import terrain
from support import bert_weights, gaussian, key, save, save_bert

WIDTH, HEADS, SIZE = 48, 4, 12


def block(seed=0, kv_heads=HEADS, kv_width=WIDTH):
    shapes = {"q": (WIDTH, WIDTH), "k": (kv_heads * SIZE, kv_width), "o": (WIDTH, WIDTH)}
    shapes["v"] = shapes["k"]
    return {r: gaussian(*shapes[r], seed=seed + i).astype(float) for i, r in enumerate("qkvo")}


def measured(weights):
    folder = save_bert("block", {key(0, role): w for role, w in weights.items()}, HEADS)
    result = terrain.profile(folder, metrics="qk,ov", out=None)
    assert not result.failures
    return result


def per_head(result, metric, statistic):
    return [row.value for row in result.rows(metric, statistic) if row.head is not None]


def whole(result, statistic):
    [row] = (row for row in result.rows("qk", statistic) if row.head is None)
    return row


def symmetry(form):
    return np.linalg.norm((form + form.T) / 2) ** 2 / np.linalg.norm(form) ** 2


def positivity(form):
    values = np.linalg.eigvals(form)
    return values.real.sum() / np.abs(values).sum()


def effective_rank(form):
    sigma = np.linalg.svd(form, compute_uv=False)[:SIZE]
    return np.exp(-(sigma / sigma.sum() * np.log(sigma / sigma.sum())).sum())


@pytest.mark.parametrize("kv_heads", [4, 2, 1])
def test_each_head_matches_its_full_size_product(kv_heads):
    w = block(kv_heads=kv_heads)
    result = measured(w)
    q, k, v, o = (x.reshape(-1, SIZE, WIDTH) for x in (w["q"], w["k"], w["v"], w["o"].T))
    own = [head // (HEADS // kv_heads) for head in range(HEADS)]
    forms = {
        "qk": [q[head].T @ k[shared] for head, shared in enumerate(own)],
        "ov": [o[head].T @ v[shared] for head, shared in enumerate(own)],
    }
    for metric, products in forms.items():
        for function in (positivity, effective_rank, *[symmetry] * (metric == "qk")):
            assert per_head(result, metric, function.__name__) == pytest.approx([*map(function, products)])
    assert whole(result, "symmetry").value == pytest.approx(symmetry(sum(forms["qk"])))


def test_the_papers_statistics_follow_their_definition():
    w = block()
    w["k"] += 0.2 * w["q"]
    result, m = measured(w), w["q"] @ w["k"].T
    assert whole(result, "positive_fraction").value == np.mean(np.linalg.eigvalsh(m + m.T) > 0) > 0.55
    assert whole(result, "symmetry_deviation").value == pytest.approx(
        np.linalg.norm(m - m.T) / np.linalg.norm(m)
    )


def test_per_head_statistics_ignore_what_leaves_the_function_alone():
    w = block()
    mix = np.kron(np.eye(HEADS), gaussian(SIZE, SIZE, seed=9) + 4 * np.eye(SIZE))
    undo = np.linalg.inv(mix)
    before = measured(w)
    after = measured({"q": mix @ w["q"], "k": undo.T @ w["k"], "v": mix @ w["v"], "o": w["o"] @ undo})
    for name in [
        ("qk", "symmetry"),
        *((m, s) for m in ("qk", "ov") for s in ("positivity", "effective_rank")),
    ]:
        assert per_head(after, *name) == pytest.approx(per_head(before, *name))
    assert whole(after, "symmetry_deviation").value != pytest.approx(
        whole(before, "symmetry_deviation").value
    )


def test_shared_keys_fix_the_fraction_and_the_note_says_so():
    row = whole(measured(block(kv_heads=2)), "positive_fraction")
    assert row.value == 0.5 and "algebra" in row.note


def test_unequal_widths_are_truncated_openly():
    w = block(kv_width=32)
    result, m = measured(w), w["q"][:, :32] @ w["k"].T
    row = whole(result, "positive_fraction")
    assert row.value == np.mean(np.linalg.eigvalsh(m + m.T) > 0) and "truncated" in row.note
    assert per_head(result, "qk", "positivity") == [None] * HEADS
    assert per_head(result, "qk", "effective_rank")[0] == pytest.approx(
        effective_rank(w["q"][:SIZE].T @ w["k"][:SIZE])
    )


def test_head_counts_are_never_guessed():
    folder = save("bare", bert_weights(layers=1))
    [row] = terrain.profile(folder, metrics="ov").rows("ov", "positivity")
    assert row.value is None and "--heads" in row.note
    assert len(per_head(terrain.profile(folder, metrics="ov", heads=8), "ov", "positivity")) == 8
