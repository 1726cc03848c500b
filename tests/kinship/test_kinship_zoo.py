"""Families, their trees, and the fingerprints that outlast the weights."""

import shutil
from itertools import product
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import terrain
from kinship import derive as d
from terrain.kinship.fingerprint import fingerprint
from terrain.kinship.relation import Relation
from terrain.kinship.tree import cheapest_tree
from terrain.model.loading import load
from terrain_plugins.report import figures

BASE = d.bfloat16(d.llama())
CHAT, CODE, MATHS = (d.bfloat16(d.tuned(BASE, size, seed)) for seed, size in enumerate((0.1, 0.07, 0.12)))
MERGE = d.bfloat16(d.mixed((0.5, CHAT), (0.5, CODE)))
FAMILY = {
    "base": (BASE, []),
    "chat": (CHAT, ["base"]),
    "code": (CODE, ["base"]),
    "maths": (MATHS, ["base"]),
    "chat-dpo": (d.tuned(CHAT, 0.03, 7), ["chat"]),
    "merge": (MERGE, ["chat", "code"]),
    "merge-tuned": (d.tuned(MERGE, 0.02, 8), ["merge"]),
    "lora": (d.with_lora(BASE, d.lora(BASE, 0.15)), ["base"]),
    "code-int4": (d.quantised(CODE), ["code"]),
    "maths-int4": (d.quantised(MATHS), ["maths"]),
    "chat-thin": (d.thinner(CHAT), ["chat"]),
    "code-narrow": (d.narrower(CODE), ["code"]),
    "maths-short": (d.stacked((MATHS, 0), (MATHS, 1), (MATHS, 3)), ["maths"]),
}


def zoo(names=FAMILY):
    for name in names:
        d.write(f"zoo/{name}", FAMILY[name][0], ml_dtypes.bfloat16)
    return Path("zoo")


def edges(found):
    return {(edge["parent"], edge["child"]): edge for edge in found["edges"]}


def test_a_family_gets_its_tree(command):
    d.write("zoo/others/stranger", d.llama(1))
    found = command("lineage", zoo(), "--json").json
    assert [sorted(family) for family in found["families"]] == [sorted(FAMILY), ["stranger"]]
    assert edges(found).keys() == {
        (parent, name) for name, (_, parents) in FAMILY.items() for parent in parents
    }
    assert {child: edge["direction"] for (_, child), edge in edges(found).items() if edge["directed"]} == {
        "merge": "merge",
        "lora": "low-rank update",
        **dict.fromkeys(["code-int4", "maths-int4"], "quantised"),
        **dict.fromkeys(["chat-thin", "code-narrow", "maths-short"], "pruned"),
    }
    assert edges(found)["base", "code"]["size"] == pytest.approx(0.07, abs=0.005)
    shown = command("lineage", "zoo").out
    assert (
        shown.startswith("14 models: 1 family") and "→ code-int4  quantised" in shown and "~ chat  " in shown
    )
    [tree] = figures(terrain.read(found["path"]))["trees"].figure.views[0].panels
    assert {branch.name: branch.parent for branch in tree.branches}["chat-thin"] == "chat"
    assert command("report").status == 0


@pytest.mark.parametrize("scale", [0.6, 1.0])
def test_a_sum_of_task_vectors_has_three_parents(scale):
    d.write("zoo/sum", d.mixed((scale, CHAT), (scale, CODE), (1 - 2 * scale, BASE)), ml_dtypes.bfloat16)
    [merge] = terrain.lineage(zoo(["base", "chat", "code", "maths"])).metadata["merges"]
    assert merge["model"] == "sum"
    assert merge["coefficients"] == pytest.approx(
        {"chat": scale, "code": scale, "base": 1 - 2 * scale}, abs=0.01
    )


@pytest.mark.parametrize(
    ("layers", "shares"),
    [
        ([(CHAT, 0), (CHAT, 1), (CHAT, 2), (CODE, 3)], {"chat": 0.75, "code": 0.25}),
        ([(CHAT, 0), (CHAT, 1), (CHAT, 2), (CODE, 1), (CODE, 2), (CODE, 3)], {"chat": 0.5, "code": 0.5}),
    ],
)
def test_a_stack_in_a_folder_hangs_from_the_models_that_gave_its_layers(layers, shares):
    d.write("zoo/stack", d.stacked(*layers), ml_dtypes.bfloat16)
    found = terrain.lineage(zoo(["base", "chat", "code", "code-int4", "maths"])).metadata
    assert [(merge["model"], merge["method"]) for merge in found["merges"]] == [("stack", "stack")]
    own = {parent: edge for (parent, child), edge in edges(found).items() if child == "stack"}
    assert {parent: edge["weight"] for parent, edge in own.items()} == shares
    assert all(edge["text"].startswith("stack of layers") and not edge["steps"] for edge in own.values())


def test_a_base_is_no_stack_of_two_models_that_were_each_tuned_in_part():
    for name, layer in (("low", ".0."), ("high", ".3.")):
        tuned = BASE | {key: w for key, w in CHAT.items() if layer in key}
        d.write(f"zoo/{name}", tuned, ml_dtypes.bfloat16)
    assert terrain.lineage(zoo(["base"])).metadata["merges"] == []


def test_a_quantised_relative_does_not_hide_a_merge_of_light_fine_tunes():
    base = d.llama()
    chat, code = (d.tuned(base, 0.005, seed) for seed in (1, 2))
    for name, weights in {"base": base, "chat": chat, "code": code}.items():
        d.write(f"zoo/{name}", weights)
    d.write("zoo/merge", d.mixed((0.35, chat), (0.65, code)))
    d.write("zoo/coarse", d.quantised(base), ml_dtypes.bfloat16)
    [merge] = terrain.lineage("zoo").metadata["merges"]
    assert merge["coefficients"] == pytest.approx({"chat": 0.35, "code": 0.65}, abs=1e-3)


def test_a_shuffled_copy_is_no_parent_of_a_model_in_the_first_coordinates():
    d.write("zoo/shuffled", d.shuffled(d.tuned(BASE, 0.01)), ml_dtypes.bfloat16)
    found = edges(terrain.lineage(zoo(["base", "lora"])).metadata)
    assert found["base", "lora"]["direction"] == "low-rank update"


def test_step_numbers_order_the_checkpoints_of_a_run():
    weights = BASE
    for step in (500, 1000, 1500):
        d.write(f"run/checkpoint-{step}", weights := d.tuned(weights, 0.03, step))
    found = terrain.lineage("run").metadata
    assert found["families"] == [["checkpoint-500", "checkpoint-1000", "checkpoint-1500"]]
    assert [edge["direction"] for edge in found["edges"]] == ["step number"] * 2


def test_a_new_model_is_placed_in_a_zoo_whose_weights_are_gone(command):
    terrain.lineage(zoo(["base", "chat", "code"]))
    shutil.rmtree("zoo")
    d.write("new", d.shuffled(d.tuned(CODE, 0.02, 9)))
    for arguments in (["new"], ["zoo", "new"], ["profiles", "new"], ["zoo/code", "new"], ["code", "new"], []):
        linked = {frozenset(pair) for pair in edges(command("lineage", *arguments, "--json").json)}
        assert frozenset(["code", "new"]) in linked
    stored = b"".join(path.read_bytes() for path in Path("profiles").rglob("*") if path.is_file())
    assert str(Path.cwd()).encode() not in stored


def test_a_model_is_read_once_and_again_when_it_changes(monkeypatch):
    first = terrain.lineage(zoo(["base", "chat", "code"])).metadata
    with monkeypatch.context() as patched:
        patched.setattr("terrain.run.fingerprinting.fingerprint", None)
        assert terrain.lineage("zoo").metadata == first
    d.write("zoo/code", d.llama(3))
    assert terrain.lineage("zoo").metadata["families"] == [["base", "chat"], ["code"]]


def test_a_corrupt_fingerprint_is_made_again_or_named(command):
    terrain.lineage(zoo(["base", "chat"]))
    [path] = Path("profiles/fingerprints").glob("chat*")
    path.write_bytes(path.read_bytes()[:5000])
    assert "corrupt" in command("lineage", path, "zoo/base").complaint
    assert command("lineage", "zoo", "--json").json["related"]


def test_a_member_that_cannot_be_read_is_named_and_stops_no_other(command):
    (zoo(["base", "chat", "code"]) / "code/model.safetensors").write_bytes(b"cut")
    outcome = command("lineage", "zoo", "--json")
    assert outcome.status == 1 and list(outcome.json["unread"]) == ["code"]
    assert outcome.json["families"] == [["base", "chat"]] and str(Path.cwd()) not in outcome.out
    Path("empty").mkdir()
    assert "no weights" in command("lineage", "empty").complaint
    assert "no such file" in command("lineage", "./nowhere", "zoo/base").complaint


def test_models_of_one_name_and_loose_files_are_told_apart():
    folders = [d.write(f"{run}/final", weights) for run, weights in (("x", CHAT), ("y", CODE))]
    assert sorted(terrain.lineage(folders).metadata["families"][0]) == ["final-1", "final-2"]
    Path("loose").mkdir()
    for folder in folders:
        shutil.copy(folder / "model.safetensors", f"loose/{folder.parent.name}.safetensors")
    assert terrain.lineage("loose").metadata["families"] == [["x", "y"]]


def test_models_in_memory_store_nothing():
    assert terrain.lineage(BASE, CHAT).metadata["related"] and not Path("profiles").exists()


def test_layers_that_were_left_out_are_not_called_unrelated():
    deep = d.llama(layers=12)
    moved = d.shuffled(d.stacked(*((deep, layer) for layer in (3, 4, 8, 9))))

    def related(other):
        return Relation(*(fingerprint(load(d.write("m", w)), budget=1) for w in (deep, other))).related

    assert (related(moved), related(d.llama(1)), related(d.shuffled(deep))) == (None, False, True)


@given(st.integers(2, 5), st.integers(0, 2**32))
def test_the_tree_is_the_cheapest(count, seed):
    costs = np.random.default_rng(seed).random((count, count))
    costs[0] += 0.5

    def total(parents):
        reached = np.arange(count)
        for _ in range(count):
            reached = parents[reached]
        return np.inf if reached.any() else costs[parents[1:], np.arange(1, count)].sum()

    best = min(total(np.array([0, *parents])) for parents in product(range(count), repeat=count - 1))
    assert total(cheapest_tree(costs)) == pytest.approx(best)


def test_two_models_that_were_cut_in_different_ways_are_joined_without_a_direction():
    [edge] = terrain.lineage(d.thinner(BASE), d.stacked((BASE, 0), (BASE, 2))).metadata["edges"]
    assert list(edge["steps"]) == ["pruned"] and not edge["directed"]


def test_the_legend_has_only_the_marks_in_the_tree(command):
    undirected = command("lineage", zoo(["base", "chat"])).out
    assert "~ related" in undirected and "→" not in undirected
    directed = command("lineage", "zoo/base", zoo(["lora"]) / "lora").out
    assert "→ made from" in directed and "~" not in directed


def test_a_lineage_is_not_named_as_a_comparison_of_its_first_two_models():
    assert terrain.lineage(zoo(["base", "chat", "code"])).name == "Lineage of 3 models"
