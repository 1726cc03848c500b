"""`terrain audit` from end to end, on a Hub cache that holds one tiny T5 under T5-Small's name."""

import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

import terrain
from support import gaussian, save
from terrain_plugins.audit.judging import AT_CHANCE, NOT_MEASURED, NOT_REPRODUCED

CONFIG = {
    "model_type": "t5",
    "architectures": ["T5EncoderModel"],
    "vocab_size": 50,
    "d_model": 64,
    "d_kv": 16,
}
CONFIG |= {"d_ff": 32, "num_layers": 2, "num_heads": 4}


@pytest.fixture
def weights(tmp_path, monkeypatch):
    """Q is Gaussian, at the scale that leaves 93.7% of it under 0.1."""
    from scipy.stats import norm

    q = 0.1 * norm.ppf((np.arange(4096) + 0.5) / 4096) / norm.ppf(1 - 0.063 / 2)
    tensors = {"shared.weight": gaussian(50, 64)}
    for layer in range(2):
        block = f"encoder.block.{layer}.layer"
        for seed, role in enumerate("kvo", 10 * layer):
            tensors[f"{block}.0.SelfAttention.{role}.weight"] = 0.4 * gaussian(64, 64, seed=seed)
        shuffled = np.random.default_rng(layer).permutation(q).astype(np.float32)
        tensors[f"{block}.0.SelfAttention.q.weight"] = shuffled.reshape(64, 64)
        tensors[f"{block}.1.DenseReluDense.wi.weight"] = gaussian(32, 64, seed=layer)
        tensors[f"{block}.1.DenseReluDense.wo.weight"] = gaussian(64, 32, seed=layer)
    repo = tmp_path / "hub" / "models--google-t5--t5-small"
    save(repo / "snapshots" / ("0" * 40), tensors, CONFIG)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", os.fspath(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tensors


def claims(outcome):
    assert outcome.status == 0
    return {claim["id"]: claim for claim in outcome.json["claims"]}


def test_without_results_it_prints_the_commands_and_computes_nothing(command, weights):
    outcome = command("audit")
    for line in ("profile t5-small\n", "profile t5-small --untrained\n", "compare bert-large dinov2-large\n"):
        assert f"  terrain {line}" in outcome.out
    rows = claims(command("audit", "--json"))
    assert {row["reading"] for row in rows.values()} == {NOT_MEASURED}
    assert rows["q-sparsity"]["missing"] == ["t5-small"] and not Path("profiles").exists()


def test_compute_goes_on_past_models_that_cannot_be_downloaded(command, weights):
    outcome = command("audit", "--compute", "--json", "--profiles", "store", "--out", "audit.json")
    rows = claims(outcome)
    assert rows["q-sparsity"]["reading"] == AT_CHANCE
    q = weights["encoder.block.0.layer.0.SelfAttention.q.weight"]
    assert rows["q-sparsity"]["measured"] == pytest.approx(np.mean(abs(q) < 0.1))
    assert rows["q-sparsity-untrained"]["reading"] == NOT_REPRODUCED
    assert rows["q-sparsity-untrained"]["measured"] > 0.99
    assert (rows["aligned"]["reading"], rows["aligned"]["missing"]) == (
        NOT_MEASURED,
        ["bert-large vs dinov2-large"],
    )
    failures = outcome.json["failures"]
    assert "not in the Hub cache" in failures["terrain profile t5-v1.1-xxl --out store"]
    assert not any("t5-small" in line for line in [*failures, *outcome.json["commands"]])
    assert json.loads(Path("audit.json").read_text()) == outcome.json


@pytest.mark.parametrize(("answer", "made"), [("\n", []), ("99\n1\n", ["t5-small.parquet"])])
def test_on_a_terminal_it_asks_what_to_compute(command, weights, monkeypatch, answer, made):
    monkeypatch.setattr("terrain_plugins.audit.command.at_a_terminal", lambda: True)
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    outcome = command("audit")
    assert outcome.status == 0 and "Compute which?" in outcome.out
    assert [path.name for path in Path("profiles").glob("*.parquet")] == made


def test_results_are_matched_by_origin_and_not_by_file_name(command, weights):
    terrain.profile(save("t5-small", weights, CONFIG), metrics="sparsity")
    Path("profiles/cut-off.parquet").write_bytes(b"PAR1")
    outcome = command("audit", "--json")
    assert claims(outcome)["q-sparsity"]["reading"] == NOT_MEASURED and "cut-off.parquet" in outcome.err
    terrain.profile("google-t5/t5-small", name="mine", metrics="sparsity", out="profiles/anything.parquet")
    assert claims(command("audit", "--json"))["q-sparsity"]["reading"] == AT_CHANCE


def test_a_narrow_screen_gets_a_paragraph_for_each_claim_and_a_wide_one_a_table(
    command, weights, monkeypatch
):
    terrain.profile("t5-small", metrics="sparsity")
    monkeypatch.setenv("COLUMNS", "80")
    claims_shown = command("audit").out.partition("To measure the rest")[0]
    assert "paper 0.937, measured 0.9370, chance 0.937" in claims_shown
    assert max(map(len, claims_shown.splitlines())) <= 80
    monkeypatch.setenv("COLUMNS", "160")
    assert command("audit").out.split()[:6] == ["§", "Claim", "Paper", "Measured", "Chance", "Reading"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--profiles", "gone"], "no such folder"),
        (["--profiles", "other.parquet"], "is a file"),
        (["--battery", "gone.parquet"], "no such result"),
        (["--battery", "other.parquet"], "not written by `terrain fusion battery`"),
        (["--out", "other.parquet"], ".md or .json"),
        (["--out", "other.parquet/audit.md"], "cannot write"),
    ],
)
def test_bad_input_gets_one_line(command, arguments, words):
    terrain.write_results([{"value": 1.0}], "other.parquet", {})
    assert words in command("audit", *arguments).complaint
    assert terrain.read("other.parquet").table.num_rows == 1
