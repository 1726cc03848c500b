"""`check` on what the names, shapes and config show: tensors that are empty, missing or untied."""

import numpy as np
import pytest

import terrain
from readings.small_llama import CONFIG, HEAD, HEALTHY, TABLE, UP, checked, named, without
from support import bert_weights, gaussian, save

UNKNOWN_DESIGN = {name.replace("self_attn", "mixer"): w for name, w in HEALTHY.items()}
EMPTY = np.empty(0, np.float32)


def test_every_tensor_of_an_ungathered_save_is_named():
    assert {tensor for _, tensor in checked(dict.fromkeys(HEALTHY, np.empty(0, np.float32)))} >= {*HEALTHY}


@pytest.mark.parametrize(
    ("weights", "config", "expected"),
    [
        (UNKNOWN_DESIGN, {"num_hidden_layers": 5, "model_type": "other"}, ("missing", "the layers")),
        (without("layers"), {"num_hidden_layers": 4}, ("missing", "the layers")),
        (without("v_proj"), {}, ("missing", "the attention")),
        (without(HEAD), {"vocab_size": 198, "tie_word_embeddings": True}, ("reshaped", TABLE)),
        (HEALTHY | {HEAD: gaussian(202, 64) / 20}, {"vocab_size": 202}, ("reshaped", TABLE)),
        (HEALTHY | {HEAD: HEALTHY[HEAD][:198]}, {}, ("reshaped", HEAD)),
        (
            without(HEAD),
            {"architectures": ["LlamaForSequenceClassification"], "id2label": dict.fromkeys("012", "")},
            ("missing", "the classifier"),
        ),
    ],
)
def test_the_tensors_are_held_to_the_config(weights, config, expected):
    assert named(terrain.summary(terrain.check(save("m", weights, CONFIG | config)))) == [expected]


def test_a_convolutional_network_is_checked_by_its_blocks():
    weights = {}
    for n, block in enumerate(["layer1.0", "layer1.1", "layer2.0", "layer2.1"]):
        weights |= {f"{block}.conv{i}.weight": gaussian(8, 8, 3, 3, seed=2 * n + i) for i in (1, 2)}
        weights |= {f"{block}.bn1.{name}": np.ones(8, np.float32) for name in ("running_mean", "running_var")}
    assert not terrain.check(weights).findings
    variance = "layer2.0.bn1.running_var"
    for name in ("layer2.1.conv1.weight", variance):
        rest = {key: w for key, w in weights.items() if key != name}
        assert named(terrain.summary(terrain.check(rest))) == [("missing", name)]
    negative = terrain.check(weights | {variance: np.linspace(-0.1, 1, 8, dtype=np.float32)})
    assert named(terrain.summary(negative)) == [("negative variance", variance)]


@pytest.mark.parametrize(
    ("settings", "tied"),
    [
        ({"tie_word_embeddings": True}, True),
        ({"transformers_version": "4.40.0"}, True),
        ({"transformers_version": "5.0.0"}, False),
        ({"tie_word_embeddings": True, "relative_attention_num_buckets": 32}, False),
    ],
)
def test_a_head_that_the_config_ties_is_held_to_the_table(settings, tied):
    config = {name: value for name, value in CONFIG.items() if name != "tie_word_embeddings"} | settings

    def found(head):
        return named(terrain.summary(terrain.check(save("m", HEALTHY | {HEAD: head}, config))))

    table = HEALTHY[TABLE]
    assert not found(table) and not found(table.astype(np.float16))
    for head in (1.01 * table, table[::-1], HEALTHY[HEAD].astype(np.float16)):
        assert found(head) == [("untied", HEAD)] * tied


def test_what_is_empty_on_purpose_is_no_finding():
    built = {"offsets.weight": np.empty((0, 64), np.float32), "offsets.bias": EMPTY, "model.cache": EMPTY}
    assert not checked(HEALTHY | built)
    assert checked(HEALTHY | {UP: np.empty((0, 64), np.float32)}) == [("empty", UP)]
    assert checked(HEALTHY | {"cls_token": EMPTY}) == [("empty", "cls_token")]
    assert set(checked(HEALTHY | {UP: EMPTY, "A_log": EMPTY})) == {("empty", UP), ("empty", "A_log")}


def test_a_q_former_needs_no_token_table():
    weights = {name: w for name, w in bert_weights().items() if "embeddings" not in name}
    config = {"architectures": ["Blip2QFormerModel"], "vocab_size": 300, "encoder_hidden_size": 96}
    assert not terrain.check(save("bridge", weights, config)).findings
    bert = terrain.check(save("bert", weights, {"architectures": ["BertModel"], "vocab_size": 300}))
    assert named(terrain.summary(bert)) == [("missing", "the token table")]


def test_a_box_head_may_be_zero_until_the_model_is_trained():
    boxes = {"bbox_embed.layers.2.weight": np.zeros((4, 64), np.float32)}
    untrained = {name: w if w.ndim > 1 else np.ones_like(w) for name, w in HEALTHY.items()}
    assert not checked(untrained | boxes)
    assert checked(HEALTHY | boxes) == [("zero", *boxes)]
    assert checked(untrained | {UP: 0 * HEALTHY[UP]}) == [("zero", UP)]


@pytest.mark.parametrize(
    ("name", "value", "fails"),
    [("input_max", np.inf, False), ("input_max", np.nan, True), ("scale", np.inf, True)],
)
def test_only_a_bound_may_be_infinite(name, value, fails):
    weights = {"x.weight": gaussian(32, 32), f"x.{name}": np.array(value, np.float32)}
    assert [finding.kind for finding in terrain.check(weights).findings] == ["nonfinite"] * fails
