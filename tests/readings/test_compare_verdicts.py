"""`compare` on two versions of a model: no verdict reassures without evidence."""

import ml_dtypes
import numpy as np
import pytest

import terrain
from readings.small_llama import GAIN, HEALTHY, UP, checked, saved
from support import gaussian
from terrain.model import loading


def compared(weights, **options):
    return terrain.summary(terrain.compare(saved("a", HEALTHY), saved("b", weights), **options))


@pytest.mark.parametrize(
    "rounded",
    [
        lambda w: w.astype(ml_dtypes.bfloat16),
        lambda w: w.astype(ml_dtypes.bfloat16).astype(np.float32),
        lambda w: w.astype(np.float16).astype(np.float32),
        lambda w: np.nextafter(w, np.float32(9)),
    ],
)
def test_rounding_is_no_fine_tune(rounded):
    summary = compared({name: rounded(w) for name, w in HEALTHY.items()})
    assert (summary["verdict"], summary["changes"]) == ("identical", []) and "rounding" in summary["reason"]


def test_a_slight_scaling_of_everything_is_no_rounding():
    summary = compared({name: w * np.float32(1.00003) for name, w in HEALTHY.items()})
    assert summary["verdict"] == "fine-tuned" and "0.003" in " ".join(summary["remarks"])


def test_a_quantised_copy_has_its_tensors_ranked_by_error():
    fp8 = {name: w.astype(ml_dtypes.float8_e4m3fn) for name, w in HEALTHY.items() if "proj" in name}
    errors = {
        n: np.linalg.norm(w.astype(float) - HEALTHY[n]) / np.linalg.norm(HEALTHY[n]) for n, w in fp8.items()
    }
    summary = compared(HEALTHY | fp8)
    assert summary["verdict"] == "quantised"
    assert [change["tensor"] for change in summary["changes"]] == sorted(errors, key=errors.get, reverse=True)
    assert summary["changes"][0]["relative_change"] == pytest.approx(max(errors.values()))
    assert compared(HEALTHY | fp8 | {GAIN: 1.1 * HEALTHY[GAIN]})["verdict"] == "fine-tuned"


def test_a_merged_lora_leaves_the_other_tensors_alone():
    update = 0.002 * gaussian(96, 4) @ gaussian(4, 64, seed=1)
    merged = HEALTHY | {name: w + update for name, w in HEALTHY.items() if "up_proj" in name}
    assert "merged LoRA" in compared(merged)["remarks"][-1]
    assert "merged LoRA" not in compared(merged | {GAIN: 1.01 * HEALTHY[GAIN]})["remarks"][-1]


def test_changes_need_only_the_delta_metric():
    summary = compared(HEALTHY | {UP: 1.5 * HEALTHY[UP]}, metrics="delta")
    assert [(c["tensor"], c["relative_change"]) for c in summary["changes"]] == [(UP, pytest.approx(0.5))]


def test_nothing_is_identical_while_a_weight_is_unread(monkeypatch):
    def opened(source, open_source=loading.open_source):
        checkpoint = open_source(source)
        checkpoint.set_aside("extra.weight", "in an unknown layout", unread=True)
        return checkpoint

    monkeypatch.setattr(loading, "open_source", opened)
    weights = HEALTHY | {"extra.weight": gaussian(8, 64)}
    summary = terrain.summary(terrain.compare(saved("a", weights), saved("b", weights)))
    assert summary["verdict"] is None and "extra.weight" in summary["reason"]
    assert checked(weights) == [("unread", "extra.weight")]


def test_with_nothing_paired_there_is_no_verdict():
    result = terrain.compare({"left.weight": gaussian(8, 8)}, {"right.weight": gaussian(8, 8)})
    assert terrain.summary(result)["verdict"] is None
