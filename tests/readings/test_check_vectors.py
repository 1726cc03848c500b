"""`check` on gains, biases and tables that were left as initialised, negated or misread."""

import numpy as np
import pytest

import terrain
from readings.small_llama import GAIN, HEALTHY, TABLE, checked, named, saved
from support import bert_weights, gaussian, save_bert

BIAS = "model.layers.{}.mlp.down_proj.bias"
BIASED = HEALTHY | {BIAS.format(n): 0.05 * gaussian(64, seed=n) for n in range(4)}
ONES = np.ones(64, np.float32)


def gains(change):
    return {name: change(w) if w.ndim == 1 else w for name, w in HEALTHY.items()}


def noticed(source):
    summary = terrain.summary(terrain.check(source))
    assert not summary["findings"]
    return [(notice["kind"], notice["tensor"]) for notice in summary["notices"]]


def convolutional():
    weights = {}
    for n in range(5):
        weights[f"blocks.{n}.conv.weight"] = gaussian(16, 16, 3, 3, seed=n) / 10
        for m, name in enumerate(["weight", "running_var", "running_mean"]):
            weights[f"blocks.{n}.bn.{name}"] = 1 + gaussian(16, seed=10 * m + n) / 10
    return weights


def test_a_vector_that_was_not_loaded_is_named():
    assert not checked(BIASED) and not checked(gains(np.ones_like))
    assert checked(BIASED | {GAIN: ONES}) == [("untrained", GAIN)]
    assert checked(BIASED | {BIAS.format(1): 0 * ONES}) == [("untrained", BIAS.format(1))]
    assert noticed(saved("m", BIASED | {BIAS.format(3): 0 * ONES})) == [("untrained", BIAS.format(3))]


def test_a_bias_that_training_took_from_zero_is_no_finding_in_a_comparison():
    start = saved("start", BIASED | {BIAS.format(n): 0 * ONES for n in range(4)})
    trained = saved("trained", BIASED)
    zeros = [("zero", BIAS.format(n)) for n in range(4)]
    forward = terrain.summary(terrain.compare(start, trained, metrics="delta"))
    assert not forward["findings"] and named({"findings": forward["notices"]}) == zeros
    assert named(terrain.summary(terrain.compare(trained, start, metrics="delta"))) == zeros


def test_a_bias_may_be_far_smaller_than_its_like_but_not_far_larger():
    name = BIAS.format(1)
    assert checked(BIASED | {name: 50 * BIASED[name]}) == [("stray layer", name)]
    assert not checked(BIASED | {name: BIASED[name] / 50})


@pytest.mark.parametrize("name", [GAIN, "model.norm.weight"])
def test_a_negated_gain_is_named(name):
    assert checked(HEALTHY | {name: -HEALTHY[name]}) == [("negative gain", name)]


def test_all_gains_may_be_wrong_alike():
    assert checked(gains(lambda gain: 0.4 * gain - 1)) == [("negative gain", "the gains")]
    for factor in (30, 1 / 300):
        assert checked(gains(lambda gain, factor=factor: factor * gain)) == [("stray scale", "the gains")]


def test_a_batch_norm_is_held_to_its_statistics():
    weights, variance = convolutional(), "blocks.2.bn.running_var"
    assert not noticed(weights)
    for value, kind in ((0, "zero"), (1, "untrained")):
        result = terrain.check(weights | {variance: np.full(16, value, np.float32)})
        assert named(terrain.summary(result)) == [(kind, variance)]
    reset = {name: np.ones_like(w) for name, w in weights.items() if name.endswith("var")}
    assert noticed(weights | reset) == [("untrained", "the batch norms")]


def test_a_convolution_of_one_filter_and_a_huge_classifier_are_named():
    weights, name = convolutional(), "blocks.2.conv.weight"
    damage = {name: np.tile(weights[name][:1], (16, 1, 1, 1)), "fc.weight": 5 * gaussian(10, 16)}
    found = named(terrain.summary(terrain.check(weights | damage)))
    assert set(found) == {("duplicated neurons", name), ("stray scale", "fc.weight")}


def test_a_table_of_one_shard_twice_is_named_and_a_few_equal_rows_are_not():
    table = HEALTHY[TABLE]
    assert checked(HEALTHY | {TABLE: np.tile(table[:100], (2, 1))}) == [("duplicated tokens", TABLE)]
    assert not checked(HEALTHY | {TABLE: np.concatenate([table[:180], table[:20]])})


def test_many_added_tokens_may_start_alike_but_not_a_whole_table():
    table = HEALTHY[TABLE]
    added = np.concatenate([table[:80], np.tile(table[:80].mean(axis=0), (120, 1))])
    assert noticed(saved("added", HEALTHY | {TABLE: added})) == [("duplicated tokens", TABLE)]
    assert ("duplicated tokens", TABLE) in checked(HEALTHY | {TABLE: np.tile(table[:1], (200, 1))})


def test_positions_may_be_zero_only_until_the_model_is_trained():
    weights = bert_weights()
    name = "embeddings.position_embeddings.weight"
    weights[name] = np.zeros((32, 64), np.float32)
    norms = {key: w for key, w in weights.items() if key.endswith("LayerNorm.weight")}
    fresh = {key: np.ones_like(w) for key, w in norms.items()}
    trained = {key: 1 + gaussian(len(w), seed=n) / 10 for n, (key, w) in enumerate(norms.items())}
    assert not terrain.check(save_bert("fresh", weights | fresh)).findings
    assert named(terrain.summary(terrain.check(save_bert("trained", weights | trained)))) == [("zero", name)]


def test_bfloat16_bytes_labelled_float16_are_found_and_ternary_weights_are_not():
    def mislabelled(w):
        return (w.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16).view(np.float16)

    assert checked({name: mislabelled(w) for name, w in HEALTHY.items()}) == [("wrong type", "the weights")]
    ternary = {name: 1.5 * np.round(20 * w).clip(-1, 1) for name, w in HEALTHY.items() if "_proj" in name}
    tables = {name: 20 * w for name, w in HEALTHY.items() if len(w) == 200}
    assert not checked(HEALTHY | ternary | tables)
