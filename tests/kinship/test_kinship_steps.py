"""What `compare` and `lineage` say of a model and a copy that was made from it."""

import zlib

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import terrain
from kinship import derive as d
from support import gaussian, save

BASE = d.llama()
TUNED = d.tuned(BASE)
SAME_FUNCTION = {
    d.shuffled: {"permuted"},
    d.rotated: {"rotated"},
    d.rescaled: {"rescaled"},
    d.signs_flipped: {"rescaled"},
    d.neurons_rescaled: {"rescaled"},
    d.stream_rescaled: {"rescaled"},
    d.heads_shuffled: {"permuted"},
    d.heads_rotated: {"rotated"},
}
OTHERS = {
    d.reordered: {"reordered"},
    d.thinner: {"pruned"},
    d.narrower: {"pruned"},
    d.sparse: {"pruned"},
    d.upcycled: {"upcycled"},
    d.quantised: {"quantised"},
}


def everything(weights):
    return d.reordered(d.shuffled(d.thinner(d.narrower(weights))))


def compared(a, b, dtype=np.float32, **options):
    options = {"metrics": "delta", "out": None} | options
    return terrain.summary(terrain.compare(d.write("a", a, dtype), d.write("b", b, dtype), **options))


def traced(a, b, dtype=np.float32):
    return terrain.lineage(d.write("a", a, dtype), d.write("b", b, dtype), out=None).metadata


def test_the_disguises_leave_the_function_alone():
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    def logits(weights):
        model = LlamaForCausalLM(LlamaConfig(**d.config(weights)))
        model.load_state_dict({key: torch.tensor(w) for key, w in weights.items()}, strict=False)
        return model(torch.arange(12)[None]).logits.detach()

    for disguise in SAME_FUNCTION:
        torch.testing.assert_close(logits(disguise(BASE)), logits(BASE), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("change", "steps"), (SAME_FUNCTION | OTHERS).items())
def test_a_copy_has_its_steps_and_no_training(change, steps, dtype):
    base = d.bfloat16(BASE)
    summary = compared(base, change(base), dtype)
    assert (summary["related"], set(summary["steps"])) == (True, steps)
    assert {finding["kind"] for finding in summary["findings"]} <= {"identical experts"}
    assert summary["verdict"] == ("quantised" if change is d.quantised else "transformed")
    assert all(step["chance"] is not None for step in summary["steps"].values())


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(
    ("change", "steps"),
    [*(SAME_FUNCTION | OTHERS).items(), (everything, {"reordered", "permuted", "pruned"})],
)
def test_training_is_measured_through_any_disguise(change, steps, backwards):
    models = [BASE, change(TUNED)]
    summary = compared(*(models[::-1] if backwards else models))
    assert set(summary["steps"]) == steps | {"trained"}
    if change not in (d.sparse, d.quantised):
        sizes = [
            entry["relative_change"]
            for entry in summary["changes"]
            if "proj" in entry["tensor"] or entry["expert"] is not None
        ]
        assert len(sizes) >= 28 and sizes == pytest.approx([0.1] * len(sizes), abs=0.025)


@pytest.mark.parametrize("source", [BASE, TUNED])
@pytest.mark.parametrize(
    ("change", "steps"),
    [
        *((change, SAME_FUNCTION[change]) for change in (d.shuffled, d.rotated, d.rescaled, d.signs_flipped)),
        *OTHERS.items(),
        (everything, {"reordered", "permuted", "pruned"}),
    ],
)
def test_fingerprints_show_the_steps_too(change, steps, source):
    [edge] = traced(BASE, change(source))["edges"]
    assert set(edge["steps"]) == steps | ({"trained"} if source is TUNED else set())
    assert edge["directed"] == bool(steps & {"pruned", "upcycled", "quantised"})
    assert not edge["directed"] or edge["child"] == "b"


@settings(max_examples=10)
@given(
    st.lists(
        st.sampled_from([d.shuffled, d.rotated, d.signs_flipped, d.heads_shuffled]),
        min_size=1,
        max_size=3,
        unique=True,
    ),
    st.sampled_from(sorted(key for key in BASE if "proj" in key)),
)
def test_no_disguise_hides_a_change_to_one_matrix(disguises, key):
    changed = BASE | {key: d.tuned({key: BASE[key]}, 0.05)[key]}
    for disguise in disguises:
        changed = disguise(changed)
    summary = compared(BASE, changed)
    assert "trained" in summary["steps"] and summary["changes"][0]["tensor"] == key


def test_a_shuffle_that_breaks_the_function_is_a_change():
    rows = {key: w[d.order(d.INNER)] for key, w in BASE.items() if "up_proj" in key}
    for broken in (BASE | rows, d.heads_shuffled(BASE, "qk")):
        assert "trained" in compared(BASE, broken)["steps"]


def test_a_layer_without_a_source_stays_unpaired():
    summary = compared(d.stacked((BASE, 2), (d.llama(7), 1), (BASE, 0)), BASE)
    assert summary["layer_map"] == {"decoder": [2, None, 0]}
    assert set(summary["steps"]) == {"reordered", "pruned", "trained"} and len(summary["unpaired"][0]) == 9


def test_the_procrustes_table_is_of_the_stored_weights():
    result = terrain.compare(d.write("a", BASE), d.write("b", d.shuffled(BASE)), out=None)
    key, moved = d.name(0, "up_proj"), d.shuffled(BASE)
    [row] = [row for row in result.rows("procrustes", "raw_cosine") if row.tensor == key]
    assert row.value == pytest.approx(np.sum(BASE[key] * moved[key]) / np.sum(BASE[key] ** 2), abs=1e-5)
    assert {row.value for row in result.rows("delta", "relative_change")} == {0}


def test_vocabularies_are_compared_on_the_tokens_that_they_share():
    rows = d.order(d.TOKENS)[:500]
    table = np.concatenate([gaussian(30, d.WIDTH), TUNED[d.TABLE][rows]])
    words = [f"<new {n}>" for n in range(30)] + [d.WORDS[row] for row in rows]
    folders = d.write("a", BASE), d.write("b", d.rotated(TUNED | {d.TABLE: table}), words=words)
    summary = terrain.summary(terrain.compare(*folders, metrics="delta"))
    [change] = [change for change in summary["changes"] if change["role"] == "token"]
    assert change["relative_change"] == pytest.approx(0.1, abs=0.02) and "rotated" in summary["steps"]


def test_added_tokens_are_not_identical():
    summary = compared(BASE, BASE | {d.TABLE: np.concatenate([BASE[d.TABLE], gaussian(3, d.WIDTH)])})
    assert (summary["related"], summary["verdict"], summary["changes"]) == (True, None, [])
    assert [finding["kind"] for finding in summary["findings"] if finding["kind"] == "reshaped"]


def test_a_model_without_its_tokenizer_or_with_a_new_table_is_found():
    bare = d.write("bare", d.rotated(TUNED), words=None)
    retrained = d.write("retrained", d.keep_neurons(TUNED, d.order(d.INNER)) | {d.TABLE: d.llama(5)[d.TABLE]})
    assert len(terrain.lineage(d.write("base", BASE), bare, retrained).metadata["families"]) == 1


def test_strangers_and_twins_of_one_start_are_not_related():
    twins = [d.tuned(BASE, 3, seed) for seed in (1, 2)]
    for (a, b), verdict in (((BASE, d.llama(1)), "unrelated"), (twins, "same-start")):
        summary, found = compared(a, b, metrics=None), traced(a, b)
        assert (summary["verdict"], summary["related"], summary["steps"]) == (verdict, False, {})
        assert (found["related"], bool(found["same_start"])) == (False, verdict == "same-start")


def test_unrelated_is_not_said_of_weights_that_are_broken():
    broken = {key: w * np.nan for key, w in BASE.items()}
    assert traced(BASE, broken)["related"] is None and compared(BASE, broken)["related"] is None


def test_no_training_is_not_said_of_part_of_a_model():
    assert compared(BASE, d.shuffled(BASE), only="mlp")["steps"] is None


VISION = {
    "vit": {
        "hidden_size": 48,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "image_size": 16,
        "patch_size": 8,
    },
    "resnet": {"embedding_size": 32, "hidden_sizes": [32, 48], "depths": [1, 1], "layer_type": "basic"},
}


@pytest.mark.parametrize("kind", VISION)
def test_models_without_a_vocabulary(kind):
    from transformers import AutoConfig, AutoModel, set_seed

    config = AutoConfig.for_model(kind, **VISION[kind])

    def saved(name, seed):
        set_seed(seed)
        AutoModel.from_config(config).save_pretrained(name)
        return name

    base, stranger = saved("base", 0), saved("stranger", 1)
    weights = d.tuned({key: w for key, w in load_file("base/model.safetensors").items() if w.ndim}, 0.2)
    for _, weight in terrain.inspect(base).layout.items():
        for axis, space in enumerate(weight.wiring.axes if weight.is_matrix else [weight.wiring.writes]):
            if space and space.kind in ("residual", "neurons", "channels"):
                index = d.order(weight.shape[axis], seed=zlib.crc32(str(space).encode()))
                weights[weight.key] = weights[weight.key].take(index, axis - len(weight.shape))
    copy = save("copy", weights, config.to_dict())
    assert terrain.lineage(base, copy, stranger).metadata["families"] == [["base", "copy"], ["stranger"]]
    summary = terrain.summary(terrain.compare(base, copy, metrics="delta"))
    sizes = [change["relative_change"] for change in summary["changes"] if change["layer"] is not None]
    assert set(summary["steps"]) == {"permuted", "trained"} and sizes == pytest.approx(
        [0.2] * len(sizes), abs=0.02
    )


def test_many_models_fit_a_terminal(command):
    folders = [d.write(f"model-{n}", d.tuned(d.llama(n // 3, layers=1), seed=n)) for n in range(8)]
    shown = command("compare", *folders, "--metrics", "delta", "--only", "attention").out
    assert shown.startswith("8 models, 28 pairs: 21 unrelated, 7 fine-tuned")
    assert max(len(line.rstrip()) for line in shown.splitlines()) <= 80


def test_damage_is_neither_training_nor_the_same_function():
    key = d.name(1, "up_proj")
    for broken in (BASE | {key: BASE[key] * np.nan}, {name: w for name, w in BASE.items() if name != key}):
        summary = compared(BASE, broken)
        assert (summary["related"], summary["steps"], summary["verdict"]) == (True, None, None)


@pytest.mark.parametrize("outlier", [15, 25])
def test_a_grid_that_an_outlier_has_stretched_is_no_training(outlier):
    """With one scale a matrix, as floats: two thirds of the values or more round to zero."""
    base = d.llama()
    steps = {key: outlier * w.std() / 7 for key, w in base.items() if "proj" in key}
    coarse = base | {key: np.rint(base[key] / step) * step for key, step in steps.items()}
    found = terrain.summary(terrain.compare(d.write("base", base), d.write("coarse", coarse)))
    assert found["verdict"] == "quantised" and list(found["steps"]) == ["quantised"]


def test_the_zeros_of_pruning_excuse_no_training_on_a_grid():
    base = d.llama()
    tuned = base | {key: w for key, w in d.tuned(base, 0.25).items() if "proj" in key}
    copy = d.quantised(d.sparse(tuned), levels=15)
    assert (
        "trained" in terrain.summary(terrain.compare(d.write("base", base), d.write("copy", copy)))["steps"]
    )
