import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import terrain
from support import bert_weights, gaussian, save, save_bert


def imported_by(*arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "terrain", *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_libraries_are_imported_only_when_needed():
    assert not imported_by("--help") & {"numpy", "pyarrow", "rich", "torch", "huggingface_hub"}
    loaded = imported_by("profile", save_bert("m"), "--device", "cpu")
    assert "numpy" in loaded and not loaded & {"torch", "transformers", "pandas", "huggingface_hub"}


def test_a_command_that_has_loaded_triton_ends_quietly():
    pytest.importorskip("triton")
    code = "import triton; from terrain.cli import main; main()"
    assert not subprocess.run([sys.executable, "-c", code, "--version"], capture_output=True).stderr


def test_a_profile_fits_a_screen_and_stands_beside_chance(command):
    outcome = command("profile", save_bert("m", bert_weights(layers=12)))
    lines = outcome.out.splitlines()
    assert outcome.status == 0 and len(lines) < 45 and max(map(len, lines)) <= 80
    frame = pd.read_parquet("profiles/m.parquet")
    ranks = frame[(frame.metric == "spectrum") & (frame.statistic == "effective_rank") & (frame.role == "q")]
    [line] = (line for line in lines if "attn q" in line)
    assert f"{ranks.value.mean():.1f} / {ranks.chance.mean():.1f}" in line


def test_options_choose_the_rows_and_the_file(command):
    arguments = "--metrics", "Sparsity, health", "--only", "mlp", "--out", "elsewhere/mine.parquet", "--json"
    assert command("profile", save_bert("m"), *arguments).json["path"] == str(Path("elsewhere/mine.parquet"))
    frame = pd.read_parquet("elsewhere/mine.parquet")
    assert (set(frame.metric), set(frame.kind)) == ({"sparsity", "health"}, {"mlp"})


def test_every_tensor_is_accounted_for(command):
    weights = bert_weights()
    weights |= {
        "lm_head.weight": weights["embeddings.word_embeddings.weight"],
        "steps": gaussian(1).astype(int),
    }
    result = terrain.profile(save_bert("m", weights))
    [model] = result.metadata["models"]
    assert (list(model["tied"]), list(model["skipped"])) == (["lm_head.weight"], ["steps"])
    assert set(result.frame().tensor) == weights.keys() - {"lm_head.weight", "steps"}
    assert "lm_head.weight" in command("inspect", "m").out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--metrics", "spectrun"], "Did you mean spectrum"),
        (["--metrics", "procrustes"], "does not apply"),
        (["--only", "atention"], "Did you mean attention"),
        (["--only", "conv"], "has no conv weights"),
        (["--set", "pentachoron.sample=9"], "pentachoron.samples"),
        (["--set", "pentachoron.samples=many"], "a value like 1000"),
        (["--set", "pentachoron.samples=2"], "has to be from"),
        (["--device", "tpu"], "Choose auto, cpu"),
        (["--heads", "7"], "do not divide"),
        (["--out", "m/config.json/x.parquet"], "Not a directory"),
    ],
)
def test_a_bad_option_is_one_line(arguments, cause, command):
    assert cause in command("profile", save_bert("m"), *arguments).complaint


def test_names_stay_text(command):
    name = "[red]\x1b[2J[/nothing].weight"
    folder = save("[bold] ..", {name: gaussian(20, 20) * float("nan"), "x.weight": gaussian(20, 20)})
    for arguments in (["profile", folder], ["inspect", folder, "--all"], ["compare", folder, folder]):
        outcome = command(*arguments)
        assert outcome.status == 0 and "\x1b" not in outcome.out and "[bold]" in outcome.out
    assert r"[red]\x1b[2J[/nothing]" in command("profile", folder).out
    assert sorted(path.name for path in Path("profiles").glob("*.parquet")) == [
        "bold-..-1--bold-..-2.parquet",
        "bold.parquet",
    ]


def test_list_names_presets_and_plugins_with_their_package(command):
    shown = command("list").out
    assert all(word in shown for word in ("sdxl-unet", "t5gemma2", "pentachoron", "model-terrain"))


def test_a_stored_attention_mask_is_no_finding():
    masks = {"h.0.attn.masked_bias": np.array(-np.inf), "h.0.attn.bias": np.tril(np.ones((1, 1, 32, 32)))}
    result = terrain.profile(save("m", masks | {"h.0.attn.weight": gaussian(32, 32)}))
    assert not terrain.summary(result)["findings"]
    assert result.metadata["models"][0]["skipped"].keys() == masks.keys()
