import json
import shutil
import sys
from pathlib import Path

import pytest

import terrain
from probe.worlds import values
from support import install_metric
from terrain import Statistic, Value, metric
from terrain.probing import forward_hooks
from terrain_plugins.report import figures


@pytest.fixture
def passes(monkeypatch):
    """The forward passes from now on."""
    calls, run = [], forward_hooks.ForwardHooks.run
    monkeypatch.setattr(forward_hooks.ForwardHooks, "run", lambda *given: calls.append(1) or run(*given))
    return calls


def test_the_answer_comes_first_and_the_report_has_the_maps(zoo, command, monkeypatch):
    arguments = "probe", zoo / "bert", zoo / "llama", "--data", zoo / "texts.txt"
    first = command(*arguments)
    assert (
        first.status == 0 and "bert and llama agree beyond chance, most clearly at encoder layer" in first.out
    )
    summary = command(*arguments, "--json").json
    assert summary["reused"] and summary["path"] == str(Path("profiles/bert--llama--on-texts.parquet"))
    best = summary["agreement"]["best"]["cka"]
    assert best["beyond"] and best["p_value"] == 1 / 51 and best["samples"] == 45
    assert str(zoo.parent) not in str(summary)
    result = terrain.read(summary["path"])
    heat = figures(result)["layer-pairs"].figure.views[0].panels[0]
    assert [cell for row in heat.z for cell in row] == values(result, "cka", "score")
    assert [heat.marks[0].y, heat.marks[0].x] == [side["layer"] for side in best["layers"]]
    assert command("report").err == ""


def test_captions_of_the_wrong_pictures_are_at_chance(zoo, command):
    header, *rows = (zoo / "captions.csv").read_text().split("\n")
    wrong = [row[:7] + rows[(17 * number + 5) % 45][7:] for number, row in enumerate(rows)]
    Path("wrong.csv").write_text("\n".join([header, *wrong, "lost.png,red"]))
    outcome = command("probe", zoo / "bert", zoo / "vit", "--data", "wrong.csv", "--images", zoo / "images")
    assert "agree no more than chance gives, on 45 samples" in outcome.out
    assert "Beyond chance would take CKA above 0." in " ".join(outcome.out.split())
    assert "Skipped 1 of its pictures, such as lost.png (missing)" in outcome.out


def test_too_few_samples_give_no_verdict(zoo):
    summary = terrain.summary(terrain.probe(zoo / "bert", zoo / "llama", data=["red", "blue"]))
    found = summary["agreement"]
    assert " ".join(summary["remarks"]).count("it needs four samples") == 1
    assert (found["verdict"], found["reason"]) == (None, "it needs four samples")


def test_samples_too_few_to_show_any_agreement_give_no_verdict(zoo):
    texts = ["red", "blue", "a lime", "red and black"]
    found = terrain.summary(terrain.probe(zoo / "bert", zoo / "bert", data=texts, other_data=[*texts]))
    assert found["agreement"]["best"]["cka"]["value"] == pytest.approx(1, abs=1e-4)
    assert found["agreement"]["verdict"] is None and "even equal layers" in found["remarks"][0]


def test_unpaired_data_is_refused_before_a_draw_hides_it(zoo):
    with pytest.raises(terrain.TerrainError, match="must pair up, and has 8 and 9 samples"):
        terrain.probe(zoo / "bert", zoo / "llama", data=["red"] * 9, other_data=["red"] * 8, samples=5)


def test_results_are_reused_by_metric_and_keyed_on_the_data(zoo, passes):
    data = Path(shutil.copy(zoo / "texts.txt", "texts.txt"))
    first = terrain.probe(zoo / "llama", data=data)
    passes.clear()
    data.write_bytes(b"\xef\xbb\xbf" + data.read_bytes().replace(b"\n", b" \r\n\r\n"))
    assert terrain.probe(zoo / "llama", data=data, metrics="firing").reused and not passes
    assert terrain.probe(zoo / "llama", zoo / "llama", data=data).table.equals(first.table) and not passes
    more = terrain.probe(zoo / "llama", data=data, ablate=True)
    assert terrain.read(first.path).table.num_rows == more.table.num_rows == first.table.num_rows + 9
    assert not more.displaced and not terrain.probe(zoo / "llama", data=data, force=True).reused
    data.write_text("red\nblue")
    changed = terrain.probe(zoo / "llama", data=data)
    assert terrain.read(changed.displaced).table.num_rows == more.table.num_rows
    assert not terrain.probe(zoo / "llama", data=data, pool="last").reused


def test_long_texts_are_cut_and_counted(zoo):
    result = terrain.probe(zoo / "bert", data=["red " * 600, "red " * 510, "blue"])
    assert result.metadata["fed"][0] | {"pooling": None} == {
        "model": "bert",
        "samples": 3,
        "tokens": 512 + 512 + 3,
        "cut": 1,
        "pooling": None,
    }


def test_pairs_of_layers_keep_a_limited_number_of_rows(zoo, monkeypatch):
    for module in ("samples", "tallies", "task", "forward_hooks"):
        monkeypatch.setattr(f"terrain.probing.{module}.MOST_PAIRED", 20)
    result = terrain.probe(zoo / "bert", data=zoo / "texts.txt")
    assert result.shape(result.rows("cka", "best")[0])[0] == 20
    assert result.shape(result.rows("firing", "never")[0])[0] == 240
    assert terrain.probe(zoo / "bert", data=zoo / "texts.txt", samples=7).metadata["fed"][0]["samples"] == 7


def test_a_failing_metric_leaves_the_others(zoo, command, monkeypatch):
    @metric("residual", x=Statistic("x"))
    class broken:
        def __init__(self, tap): ...

        def add(self, batch):
            raise KeyError("oops")

        def __iter__(self):
            yield Value("x", 1)

    install_metric(monkeypatch, "broken", broken)
    outcome = command("probe", zoo / "bert", "--data", zoo / "texts.txt", "--json")
    assert outcome.status == 3 and "metric broken failed" in outcome.err and outcome.json["dead_neurons"]


def test_a_full_card_is_one_line_and_the_same_rows(zoo, command, full_card):
    outcome = command("probe", zoo / "bert", "--data", zoo / "texts.txt", "--json")
    assert outcome.err == "cuda:0 cannot do this (CUDA out of memory), so it runs on the CPU\n"
    assert (outcome.json["devices"], outcome.json["fell_back"]) == ({"cpu": 1}, {"CUDA out of memory": 1})
    plain = terrain.probe(zoo / "bert", data=zoo / "texts.txt", device="cpu", out=None)
    assert terrain.read(outcome.json["path"]).table.equals(plain.table)


def test_a_model_of_timm_says_what_it_needs(zoo, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    folder = shutil.copytree(zoo / "vit", Path("tiny"))
    (folder / "config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": {}}))
    assert "pip install timm" in command("probe", folder, "--data", zoo / "images").complaint


@pytest.mark.parametrize(
    ("model", "data", "cause"),
    [
        ("vit", "texts.txt", "takes pictures, and the data has none; add --images"),
        ("bert", "images", "takes texts, and the data has none"),
        ("bert", "nowhere.txt", "no such file"),
        ("bert", "bert", "holds no pictures"),
        ("vit", "images/00.png", "is one picture"),
        ("bert", "bert/model.safetensors", "not UTF-8"),
    ],
)
def test_bad_input_is_one_line(zoo, command, model, data, cause):
    assert cause in command("probe", zoo / model, "--data", zoo / data).complaint
    assert not list(Path().rglob("*.parquet"))


def test_a_vanishing_chance_is_drawn_as_zero(zoo):
    result = terrain.probe(zoo / "bert", data=["red"] * 20, metrics="firing")
    assert all(0 < row.chance < 1e-12 for row in result.rows("firing", "never"))
    [curve] = figures(result)["activations"].figure.views[0].panels[0].series
    assert set(curve.chance) == {0}
