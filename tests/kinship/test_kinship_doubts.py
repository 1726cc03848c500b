"""What `lineage` says where its sample shows a difference and no cause, or only part of a relation."""

import ml_dtypes
import numpy as np
import pytest

import terrain
from kinship import derive as d
from support import gaussian

BASE = d.llama()
ROWS = d.order(d.TOKENS)


def traced(copy, base=BASE, **options):
    return terrain.lineage(d.write("a", base), d.write("b", copy, **options), out=None).metadata


def edge(copy, base=BASE, **options):
    [found] = traced(copy, base, **options)["edges"]
    return found


@pytest.mark.parametrize("moved", [np.arange(d.WIDTH)[::-1], np.r_[:32, 40:48, 32:40, 48 : d.WIDTH]])
def test_moved_rows_and_their_bias_are_no_training(moved):
    matrix = d.name(1, "q_proj")
    bias = matrix.replace("weight", "bias")
    base = BASE | {bias: gaussian(1, d.WIDTH)[0]}
    found = edge(base | {key: base[key][moved] for key in (matrix, bias)}, base)
    assert (found["steps"], found["unexplained"], found["text"]) == ({}, 1, "1 matrix is not in place")


def test_lost_heads_are_pruning():
    def first_half(key, w):
        return np.split(w, 2, axis=int("o_proj" in key))[0] if "self_attn" in key else w

    found = edge({key: first_half(key, w) for key, w in BASE.items()})
    assert (list(found["steps"]), found["child"], found["directed"]) == (["pruned"], "b", True)
    assert not terrain.lineage("b", parents=["a"], out=None).metadata["explained"]


@pytest.mark.parametrize(
    ("changed", "text"),
    [
        ({d.TABLE: BASE[d.TABLE][:-5]}, "1 matrix is of another size"),
        ({"score.weight": gaussian(3, d.WIDTH)}, "1 matrix is in only one model"),
        (
            {d.name(1, "q_proj"): BASE[d.name(1, "q_proj")] * np.nan},
            "1 matrix is zero or not finite in one model",
        ),
        ({"model.norm.weight": BASE["model.norm.weight"] + 0.1}, "trained; only vectors changed"),
    ],
)
def test_a_difference_that_is_no_step_is_named(changed, text):
    assert edge(BASE | changed)["text"] == text


@pytest.mark.parametrize(("size", "steps"), [(0, {"permuted"}), (0.1, {"permuted", "trained"})])
def test_a_shuffled_vocabulary(size, steps):
    table = d.tuned(BASE, size)[d.TABLE][ROWS]
    found = edge(BASE | {d.TABLE: table}, words=[d.WORDS[row] for row in ROWS])
    assert (set(found["steps"]), found["unexplained"]) == (steps, 0)


def test_slight_training_behind_a_shuffle_is_seen_or_left_open():
    assert "trained" in edge(d.shuffled(d.tuned(BASE, 0.014)))["steps"]
    assert edge(d.shuffled(BASE))["text"] == "permuted; slight training is not ruled out"


def test_a_copy_whose_anchors_are_shuffled_too_is_found():
    copy = d.shuffled(BASE | {d.TABLE: BASE[d.TABLE][ROWS]})
    found = traced(copy, words=None)
    assert found["related"] and "trained" not in found["edges"][0]["steps"]
    summary = terrain.summary(terrain.compare("a", "b", metrics="delta", out=None))
    assert (summary["related"], summary["steps"]) == (True, None)


def test_models_that_share_only_their_embeddings_get_no_answer():
    assert traced(d.llama(1) | {d.TABLE: BASE[d.TABLE]})["related"] is None


def test_a_sweep_of_merges_hangs_from_its_two_ends():
    a, b = (d.bfloat16(d.tuned(BASE, 0.1, seed)) for seed in (1, 2))
    shares = {f"mix-{n}": n / 5 for n in range(1, 5)}
    mixes = {name: d.mixed((1 - share, a), (share, b)) for name, share in shares.items()}
    for name, weights in ({"a": a, "b": b} | mixes).items():
        d.write(f"zoo/{name}", weights, ml_dtypes.bfloat16)
    assert {m["model"]: m["coefficients"] for m in terrain.lineage("zoo").metadata["merges"]} == {
        name: pytest.approx({"a": 1 - share, "b": share}, abs=0.01) for name, share in shares.items()
    }


def test_one_unlike_vector_does_not_move_the_share_of_a_slerp():
    norm = "model.norm.weight"
    a, b = d.tuned(BASE, 0.1, 1), d.tuned(BASE, 0.1, 2) | {norm: gaussian(1, d.WIDTH)[0] * 30 - 2}
    folders = [d.write(*entry) for entry in {"m": d.slerp(a, b, lambda key: 0.4), "a": a, "b": b}.items()]
    [merge] = terrain.lineage(folders[0], parents=folders[1:], out=None).metadata["merges"]
    assert merge["coefficients"] == pytest.approx({"a": 0.6, "b": 0.4}, abs=0.005)


def test_one_model_named_twice_is_refused(command):
    assert "one model" in command("lineage", d.write("a", BASE), "a").complaint


def test_a_full_change_near_the_rounding_noise_does_not_read_as_low_rank():
    base = d.bfloat16(BASE)
    folders = (
        d.write(*entry, ml_dtypes.bfloat16) for entry in {"a": base, "b": d.tuned(base, 0.008)}.items()
    )
    remarks = terrain.summary(terrain.compare(*folders, metrics="delta", out=None))["remarks"]
    assert any("true rank may be far higher" in remark for remark in remarks)


@pytest.mark.parametrize("noise", [0.75, 1.0, 1.25])
def test_heavy_training_behind_a_shuffle_is_not_called_unrelated(noise):
    found = traced(d.shuffled(d.tuned(BASE, noise)))
    assert found["related"] is not False
    assert all(set(each["steps"]) == {"permuted", "trained"} for each in found["edges"])


@pytest.mark.parametrize(("size", "text"), [(1, "trained"), (3, "1 matrix is not in place")])
def test_a_large_update_to_the_table_of_a_narrow_model_is_no_rotation(size, text):
    base = d.keep_stream(BASE, np.arange(32))
    update = size * 0.05 / 2 * gaussian(d.TOKENS, 4) @ gaussian(4, 32, seed=1)
    assert edge(base | {d.TABLE: base[d.TABLE] + update}, base)["text"].startswith(text)
    assert list(terrain.summary(terrain.compare("a", "b", metrics="delta", out=None))["steps"]) == ["trained"]
