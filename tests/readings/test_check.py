"""`check` as a gate: each damaged tensor is named, healthy ones pass, and known findings can be accepted."""

from pathlib import Path

import numpy as np
import pytest

import terrain
from readings.small_llama import (
    CONFIG,
    DOWN,
    GAIN,
    GATE,
    HEAD,
    HEALTHY,
    TABLE,
    UP,
    checked,
    llama,
    named,
    saved,
    with_value,
    without,
)
from support import gaussian, install_metric, save


@pytest.mark.parametrize(
    ("kind", "tensor", "change"),
    [
        ("nonfinite", UP, with_value(np.nan)),
        ("nonfinite", UP, lambda w: w * np.nan),
        ("outlier", UP, with_value(3e4)),
        ("outlier", TABLE, with_value(50)),
        ("missing", DOWN, lambda w: None),
        ("missing", HEAD, lambda w: None),
        ("empty", DOWN, lambda w: np.empty(0, np.float32)),
        ("flattened", TABLE, np.ravel),
        ("flattened", UP, np.ravel),
        ("zero", TABLE, np.zeros_like),
        ("zero", HEAD, np.zeros_like),
        ("zero", UP, np.zeros_like),
        ("zero", "model.norm.weight", np.zeros_like),
        ("stray norm", GAIN, lambda w: 1000 * w),
        ("stray norm", "model.norm.weight", lambda w: w / 1000),
    ],
)
def test_one_damaged_tensor_is_the_only_finding(kind, tensor, change, command):
    saved("healthy", HEALTHY)
    saved("broken", HEALTHY | {tensor: change(HEALTHY[tensor])})
    for arguments in (["broken"], ["broken", "--against", "healthy"]):
        outcome = command("check", *arguments, "--json")
        assert outcome.status == 4 and named(outcome.json) == [(kind, tensor)]
    for pair in (["healthy", "broken"], ["broken", "healthy"]):
        summary = command("compare", *pair, "--json").json
        assert summary["verdict"] is None and tensor in summary["reason"]
        assert [(f["model"], f["tensor"]) for f in summary["findings"]] == [("broken", tensor)]
    assert command("profile", "broken", "--metrics", "sparsity", "--fail-on-findings").status == 4


def test_a_healthy_model_passes_and_nothing_is_stored(command):
    outcome = command("check", saved("m", HEALTHY))
    assert outcome.status == 0 and f"No findings. Read all {len(HEALTHY)} weight tensors" in outcome.out
    assert not Path("profiles").exists()
    assert "Not checked" in command("profile", "m", "--metrics", "sparsity").out
    with pytest.raises(terrain.TerrainError, match="not checked"):
        _ = terrain.profile("m", metrics="sparsity", out=None).findings


def test_a_model_that_cannot_be_opened_fails_the_gate(command):
    outcome = command("check", saved("m", HEALTHY), "./absent")
    assert outcome.status == 1 and "No findings" in outcome.out


def test_a_failing_metric_does_not_pass_for_no_findings(command, monkeypatch):
    install_metric(monkeypatch, "faulty", terrain.metric("tensor", x=terrain.Statistic(""))(lambda w: 1 / 0))
    outcome = command("check", saved("m", HEALTHY))
    assert outcome.status == 3 and "No findings" not in outcome.out


@pytest.mark.parametrize(
    ("kind", "tensor", "change"),
    [
        ("zero", DOWN, lambda w: w * (np.arange(96) < 48)),
        ("zero", TABLE, lambda w: w * (np.arange(64) < 48)),
        ("zero", GAIN, lambda w: w * (np.arange(64) < 48)),
        ("reshaped", UP, lambda w: w.T.copy()),
        ("reshaped", UP, lambda w: w[:48]),
        ("stray layer", UP, lambda w: 10 * w),
        ("duplicated layers", GATE, lambda w: HEALTHY[UP]),
    ],
)
def test_what_sharding_and_conversion_leave_is_found_without_a_base(kind, tensor, change):
    assert checked(HEALTHY | {tensor: change(HEALTHY[tensor])}) == [(kind, tensor)]


def test_zeros_count_as_a_lost_shard_only_side_by_side():
    scattered = {DOWN: HEALTHY[DOWN] * (np.arange(96) % 2), GAIN: HEALTHY[GAIN] * (np.arange(64) % 2)}
    assert not checked(HEALTHY | scattered)
    for padding, found in ((1000, []), (2000, [("zero", "wte.weight")])):
        table = np.vstack([gaussian(4000, 16), np.zeros((padding, 16), np.float32)])
        assert named(terrain.summary(terrain.check({"wte.weight": table}))) == found


def test_heads_that_share_their_rotary_rows_are_no_copies():
    block = {"q_proj": (96, 64), "kv_a_proj_with_mqa": (40, 64), "kv_b_proj": (128, 32), "o_proj": (64, 64)}
    weights = {name: w for name, w in llama(layers=1).items() if "self_attn" not in name}
    for n, (name, shape) in enumerate(block.items()):
        weights[f"model.layers.0.self_attn.{name}.weight"] = gaussian(*shape, seed=70 + n) / 20
    weights["model.layers.0.self_attn.kv_a_layernorm.weight"] = np.ones(32, np.float32)
    sizes = {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16, "kv_lora_rank": 32}
    result = terrain.check(save("m", weights, CONFIG | sizes | {"model_type": "deepseek_v3"}))
    assert result.metadata["models"][0]["head_sizes"] and not result.findings


def test_a_check_of_nothing_is_refused(command):
    assert "no conv weights" in command("check", saved("m", HEALTHY), "--only", "conv").complaint


def test_what_libraries_initialise_raises_no_alarm():
    padded = gaussian(50, 64) / 20
    padded[0] = 0
    extras = {"shared.weight": padded, "register_tokens": np.empty((1, 0, 64), np.float32)}
    extras |= {"mixer.grn.weight": np.zeros((1, 1, 1, 64), np.float32)}
    assert not checked(HEALTHY | extras | {"regression.weight": gaussian(1, 64) / 1000})
    gemma = {name: w * (w.ndim > 1) for name, w in without(HEAD).items()}  # its gains are stored less one
    config = CONFIG | {"model_type": "gemma", "tie_word_embeddings": True}
    assert not terrain.check(save("gemma", gemma, config)).findings
    assert not terrain.check(save("other", gemma, config | {"model_type": "other"})).findings
    assert len(terrain.check(save("llama", gemma, config | {"model_type": "llama"})).findings) == 9


def test_an_ignored_shape_does_not_hide_the_values():
    assert checked(HEALTHY | {UP: with_value(np.nan)(HEALTHY[UP][:48])}, ignore="reshaped") == [
        ("nonfinite", UP)
    ]


def test_identical_experts_are_found():
    weights = llama(layers=2, experts=3)
    assert not checked(weights)
    copied = {
        name.replace("experts.0", "experts.2"): w for name, w in weights.items() if "1.mlp.experts.0" in name
    }
    [(kind, tensor)] = checked(weights | copied)
    assert kind == "identical experts" and tensor in copied


def test_what_healthy_models_have_is_a_notice_or_nothing(command):
    faded, filters, positions = HEALTHY[UP].copy(), gaussian(32, 3, 3, 3), gaussian(40, 64)
    faded[:3] *= 1e-4
    filters[:5] = positions[1] = 0
    extras = {
        "stem.weight": filters,
        "position_embeddings.weight": positions,
        "sinks": np.zeros(4, np.float32),
    }
    extras |= {"mixer.A_log": np.tile(gaussian(16), (64, 1)), "experts_bias": np.zeros((8, 64), np.float32)}
    outcome = command("check", saved("m", HEALTHY | extras | {UP: faded}), "--json")
    assert outcome.status == 0 and {n["tensor"] for n in outcome.json["notices"]} == {UP, "stem.weight"}
    assert command("check", "m", "--strict").status == 4


def test_a_known_finding_can_be_accepted_and_no_other(command):
    saved("m", HEALTHY | {UP: 0 * HEALTHY[UP], HEAD: 0 * HEALTHY[HEAD]})
    partly = command("check", "m", "--ignore", "zero:*.mlp.*", "--json")
    assert partly.status == 4 and named(partly.json) == [("zero", HEAD)]
    assert command("check", "m", "--ignore", "nonfinite").status == 4
    accepted = command("check", "m", "--ignore", "Zero")
    assert accepted.status == 0 and "Ignored: 2 zero" in accepted.out
