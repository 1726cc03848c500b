"""Finding a run's checkpoints, growing its table, watching it, and showing it."""

import json
import os
import pickle
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import duckdb
import numpy as np
import pandas
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import save_file

import terrain
from support import key, save_bert
from terrain.api import following, recording
from terrain.tracking.saves import step_in_name
from terrain_plugins.report import figures
from track.walks import found, save_run, steps_of, track, walk

TABLE = Path("profiles/run--track.parquet")


@pytest.fixture
def reads(monkeypatch):
    """The checkpoints whose values are read, in order."""
    names, profile = [], recording.profile_loaded

    def spy(model, *rest):
        names.append(model.source.folder.name)
        return profile(model, *rest)

    monkeypatch.setattr(recording, "profile_loaded", spy)
    return names


def small(steps, **options):
    return walk(steps, layers=1, **options)


def part(versions, *steps):
    return {step: versions[step] for step in steps}


def save_pickle(path, weights, **records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"state_dict": {name: torch.from_numpy(w) for name, w in weights.items()}, **records}, path)


def rows(table):
    return table.drop_columns("model").sort_by([(c, "ascending") for c in ("step", "metric")]).to_pylist()


def test_one_table_in_numeric_order_with_the_rows_of_a_profile(tmp_path):
    run = save_run(small([30, 60, 120, 270, 300]))
    save_bert(run)  # the final model
    result = terrain.track(run)
    assert result.path == TABLE and steps_of(result) == [30, 60, 120, 270, 300] and not result.findings
    assert duckdb.sql(f"SELECT max(step), count(*) FROM '{TABLE}'").fetchall() == [(300, len(result.table))]
    frame, alone = pandas.read_parquet(TABLE), terrain.profile(run / "checkpoint-60", out=None).frame()
    tracked = frame[(frame.step == 60) & frame.metric.isin(set(alone.metric))]
    np.testing.assert_array_equal(tracked.value, alone.value)
    assert str(tmp_path) not in json.dumps([result.metadata, terrain.summary(result)])


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("checkpoint-500", 500),
        ("epoch=3-step=120-val_loss=0.25.ckpt", 120),
        ("global_step9", 9),
        ("resnet50_epoch3_acc0.91.pt", 3),
        ("step-10k", 10000),
        ("gpt2_000200.safetensors", 200),
        ("gpt2-final", None),
        ("model_20260131_235900.pt", None),
        ("checkpoint-2026-01-31T23-59.pt", None),
        ("model_500_2026-01-31.pt", 500),
        ("step_20481024.pt", 20481024),
        ("SmolLM2-135M", None),
    ],
)
def test_steps_in_names(name, step):
    assert step_in_name(name) == step


def test_a_files_own_step_comes_before_its_name_and_a_twin_is_no_second_step():
    versions = small([7, 19, 40])
    save_pickle("run/epoch=0.ckpt", versions[7], global_step=7, loss=2.5)
    save_pickle("run/epoch=1.ckpt", versions[19], global_step=19)
    save_pickle("run/last.ckpt", versions[19], global_step=19)
    save_file(versions[40], "run/newest.safetensors", {"step": "40"})
    save_file(versions[40], "run/best.safetensors")
    summary = terrain.summary(track())
    assert [(line["step"], line["loss"]) for line in summary["timeline"]] == [
        (7, 2.5),
        (19, None),
        (40, None),
    ]
    assert not summary["findings"] and [n["tensor"] for n in summary["notices"]] == ["best.safetensors"]
    assert track().reused


def test_a_rolling_last_checkpoint_takes_nothing_from_its_twin():
    versions = small([1, 2])
    for name in ("step=1", "last"):
        save_pickle(f"run/{name}.ckpt", versions[1], global_step=1)
    track()
    save_pickle("run/last.ckpt", versions[2], global_step=2)
    result = track(metrics="spectrum")
    assert found(result) == [] and terrain.history(result, "spectrum", "rank").values.min() == 32


def test_a_stored_epoch_is_not_taken_for_a_step_beside_others():
    versions = small([20, 25, 30])
    for step, weights in versions.items():
        save_pickle(f"run/step{step}.pt", weights, epoch=step // 5)
        save_pickle(f"epochs/{chr(ord('z') - step + 20)}.pt", weights, epoch=step // 5)
    save_pickle("run/best.pt", versions[25], epoch=5)
    assert steps_of(track()) == [20, 25, 30] and found(track()) == []
    assert steps_of(track("epochs")) == [4, 5, 6]


def test_one_numbered_folder_is_a_checkpoint_of_its_run():
    first, second = (save_bert(f"run/global_step{step}", w) for step, w in small([10, 20]).items())
    alone = track(first)
    assert steps_of(alone) == [10] and track([first, second]).path == alone.path


def test_lists():
    versions = small([0, 10, 20])
    base, run = save_bert("base", versions[0]), save_run(part(versions, 10, 20))
    assert steps_of(track([base, run / "checkpoint-20", run / "checkpoint-10"])) == [0, 10, 20]
    numbered = track([run / "checkpoint-10", save_bert("final", versions[20])])
    assert steps_of(numbered) == [0, 1] and "order given" in terrain.summary(numbered)["remarks"][1]


@pytest.mark.parametrize("places", [[(0, 5), (0, 9), (1, 5)], [(0, 9), (1, 9), (2, 9)]])
def test_steps_that_start_again_in_each_epoch_give_no_order(places):
    files = [f"run/epoch{epoch}_step{step}.pt" for epoch, step in places]
    for file, weights in zip(files, small([1, 2, 3]).values(), strict=True):
        save_pickle(file, weights)
    with pytest.raises(terrain.TerrainError, match="start again in each epoch"):
        track()
    listed = track(files)
    assert [step["name"] for step in listed.metadata["steps"]] == [Path(file).name for file in files]
    assert found(listed) == []


def test_revisions_on_the_hub(monkeypatch):
    from terrain.model import loading
    from terrain.sources import hub

    run = save_run(small([2, 10, 100]))
    branches = [
        SimpleNamespace(name=name, target_commit=name) for name in ("main", "step10", "step100", "step2")
    ]
    monkeypatch.setattr(hub.HfApi, "list_repo_refs", lambda *_: SimpleNamespace(branches=branches, tags=[]))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
    fetched, resolve = [], loading.resolve

    def from_the_folder(name, *rest, **options):
        fetched.append(name)
        return resolve(run / name.replace("lab/model@step", "checkpoint-"), *rest, **options)

    monkeypatch.setattr(loading, "resolve", from_the_folder)
    assert steps_of(track("lab/model@step*")) == [2, 10, 100] and track("lab/model@step*").reused
    assert fetched == [f"lab/model@step{step}" for step in (2, 10, 100)]
    with pytest.raises(terrain.TerrainError, match="no branch or tag"):
        track("lab/model@epoch*")


def test_one_more_checkpoint_costs_one_though_the_others_are_deleted(reads):
    versions = small([10, 20, 30, 40])
    whole = track(save_run(versions, "whole"))
    track(save_run(part(versions, 10, 20, 30)))
    shutil.rmtree("run")
    reads.clear()
    grown = track(save_run(part(versions, 40)))
    assert reads == ["checkpoint-40"] and rows(grown.table) == rows(whole.table)
    assert track().reused and len(reads) == 1 and not Path("profiles/earlier").exists()


def test_a_grown_table_is_plain_parquet_and_its_old_steps_are_not_read_whole(monkeypatch):
    versions = small(range(10, 70, 10))
    whole = track(save_run(versions, "whole"))
    track(save_run(part(versions, 10, 20, 30)))
    earlier = track(save_run(part(versions, 40, 50)))
    decoded, read_groups = set(), pq.ParquetFile.read_row_groups

    def spy(file, groups, columns=None, **options):
        decoded.update(groups if columns is None or "values" in columns else ())
        return read_groups(file, groups, columns, **options)

    with monkeypatch.context() as patch:
        patch.setattr(pq.ParquetFile, "read_row_groups", spy)
        patch.setattr(pq.ParquetFile, "read_row_group", lambda file, one, **more: spy(file, [one], **more))
        grown = track(save_run(part(versions, 60)))
        assert terrain.summary(grown)["timeline"] == terrain.summary(whole)["timeline"] and "rows" in repr(
            grown
        )
    assert decoded == {4, 5} and rows(pq.read_table(TABLE)) == rows(whole.table)
    assert (
        duckdb.sql(f"FROM '{TABLE}'").fetchall()
        == duckdb.sql(f"SELECT * REPLACE ('run' AS model) FROM '{whole.path}'").fetchall()
    )
    assert TABLE.stat().st_size == pytest.approx(whole.path.stat().st_size, abs=500)  # no old footer is left
    assert steps_of(earlier) == steps_of(pickle.loads(pickle.dumps(earlier))) == [10, 20, 30, 40, 50]


def test_histories_are_those_of_pandas_however_the_table_is_cut():
    versions = small([10, 20, 30])
    versions[10]["extra.weight"] = versions[20]["extra.weight"] = np.ones((3, 4), np.float32)
    versions[20]["a.weight"] = np.ones((5, 4), np.float32)
    stored = track(save_run(versions))
    frame, keys = stored.frame(), [("health", "rms"), ("motion", "speed")]
    pq.write_table(stored.table, "cut.parquet", row_group_size=100)
    for result in (stored, terrain.read("cut.parquet"), terrain.Result(stored.table.combine_chunks())):
        for (_, statistic), series in terrain.histories(result, keys).items():
            expected = frame[frame.statistic == statistic].pivot(
                index="step", columns="tensor", values="value"
            )
            np.testing.assert_array_equal(series.values, expected[[row.tensor for row in series.rows]])
            shapes = {row.tensor: series.latest.shape(row) for row in series.rows}
            assert len(shapes) == expected.shape[1] and shapes["a.weight"] == [5, 4]
        assert len(terrain.at_step(result, 20).table) == (frame.step == 20).sum()
        assert terrain.history(result, "no", "such").values.shape == (3, 0)


def test_an_earlier_checkpoint_and_lost_imprints_give_the_same_table():
    versions = small([10, 20, 30, 40])
    before = track(save_run(part(versions, 20, 30)))
    shutil.rmtree("profiles/.terrain")
    after = track(save_run(part(versions, 10, 40)))
    assert rows(after.table) == rows(track(out=None).table)
    assert rows(terrain.at_step(terrain.read(after.displaced), 30).table) == rows(
        terrain.at_step(before).table
    )


@pytest.mark.parametrize("layout", [{}, {"row_group_size": 100}, {"write_statistics": False}])
def test_a_table_that_was_saved_again_in_other_row_groups_goes_on(layout):
    versions = small([10, 20, 30, 40, 50])
    track(save_run(part(versions, 10, 30, 40)))
    for step in (50, 20):  # appended, and then written anew
        pq.write_table(pq.read_table(TABLE), TABLE, **layout)
        assert rows(track(save_run(part(versions, step))).table) == rows(track(out=None).table)


def test_imprints_move_with_their_folder_and_their_loss_is_told():
    versions = small([10, 20, 30, 40])
    whole = track(save_run(versions, "whole"), out=None)
    track(save_run(part(versions, 10, 20)))
    shutil.rmtree("run")
    os.rename("profiles", "moved")
    moved = track(save_run(part(versions, 30)), out="moved")
    assert rows(terrain.at_step(moved).table) == rows(terrain.at_step(whole, 30).table)
    assert not terrain.summary(moved)["notices"]
    for folder in ("run", "moved/.terrain"):
        shutil.rmtree(folder)
    [notice] = terrain.summary(track(save_run(part(versions, 40)), out="moved"))["notices"]
    assert (notice["kind"], notice["step"]) == ("no motion", 40)


def test_each_new_step_after_a_stored_one_gets_the_rank_of_that():
    versions = small([10, 20, 30, 40])
    track(save_run(part(versions, 20)))
    shutil.rmtree("run")
    save_run(part(versions, 10, 30, 40))
    for file in Path("run").glob("*/*"):  # saved before step 20, which therefore stays
        os.utime(file, (1, 1))
    steps = track(metrics="spectrum").metadata["steps"]
    assert [step["step"] for step in steps if "probed_rank" in step["metrics"]] == [20, 30]


def test_a_new_metric_adds_its_rows_and_a_narrower_run_drops_none(reads):
    first = track(save_run(small([10, 20])))
    wider = track(metrics="spectrum")
    assert set(wider.table["metric"].to_pylist()) == {*first.table["metric"].to_pylist(), "spectrum"}
    assert track().reused and len(track().table) == len(wider.table) and not wider.displaced
    assert track(only="mlp").path != TABLE and len(terrain.read(TABLE).table) == len(wider.table)
    assert terrain.read(track(force=True).displaced).table.equals(wider.table)


def test_a_step_that_is_saved_again_is_a_restart_and_its_old_rows_are_kept():
    before = track(save_run(small([10, 20, 30, 40])))
    shutil.rmtree("run/checkpoint-40")
    other_path = {name: w + np.float32(1e-3) for name, w in small([10, 20, 30])[30].items()}
    after = track(save_run({30: other_path}))
    assert steps_of(after) == [10, 20, 30] and [entry[:2] for entry in found(after)] == [(30, "restart")]
    assert terrain.read(after.displaced).table.equals(before.table)


def test_a_copied_run_is_not_a_restart_and_neither_is_a_new_run_in_the_same_folder():
    before = track(save_run(small([10, 20, 30])))
    assert track(save_run(small([10, 20, 30]))).table.equals(before.table)
    anew = track(save_run(small([10, 20, 30], seed=1)))
    assert found(anew) == [] and terrain.read(anew.displaced).table.equals(before.table)


def test_a_run_that_went_back_is_not_mixed_with_the_deleted_steps_of_the_one_before():
    before = track(save_run(small([40, 50, 60])))
    shutil.rmtree("run")
    anew = track(save_run(small([10, 20, 30], seed=1)))
    assert steps_of(anew) == [10, 20, 30] and found(anew) == []
    assert terrain.read(anew.displaced).table.equals(before.table)
    shutil.rmtree("run/checkpoint-30")
    back = track(save_run(part(small([10, 20, 25], seed=1), 25)))
    assert steps_of(back) == [10, 20, 25] and [entry[:2] for entry in found(back)] == [(25, "restart")]


def test_the_table_outlives_all_checkpoints_and_remembers_one_that_was_never_read():
    os.truncate(save_run(small([10, 20, 30])) / "checkpoint-20/model.safetensors", 5000)
    before = track()
    for checkpoint in Path("run").iterdir():
        shutil.rmtree(checkpoint)
    for _ in range(2):
        after = track()
        assert after.table.equals(before.table) and found(after) == []
        assert [(n["step"], n["kind"]) for n in terrain.summary(after)["notices"]] == [(20, "unread")]
    with pytest.raises(terrain.TerrainError, match="holds no checkpoints"):
        track(force=True)
    assert terrain.read(TABLE).table.equals(before.table)


def test_watching_goes_on_when_a_finished_run_was_resumed(monkeypatch):
    versions = small([10, 20, 30])
    save_run(part(versions, 10), last=10)
    save_run(part(versions, 20), last=30)
    events = [lambda: None, lambda: save_run(part(versions, 30), last=30), lambda: None]
    monkeypatch.setattr(following.time, "sleep", lambda seconds: events.pop(0)())
    assert steps_of(track(watch=True)) == [10, 20, 30]


def test_an_interrupted_run_keeps_its_finished_steps(monkeypatch, reads):
    save_run(small([10, 20, 30]))
    profile = recording.profile_loaded

    def interrupted(*arguments):
        if len(reads) == 2:
            raise KeyboardInterrupt
        return profile(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(recording, "profile_loaded", interrupted)
        track()
    assert steps_of(terrain.read(TABLE)) == [10, 20] and steps_of(track()) == [10, 20, 30] and len(reads) == 3


def test_a_checkpoint_is_entered_while_the_next_is_profiled_and_the_table_is_the_same(monkeypatch):
    versions = small([1, 2, 3, 4, 5])
    for step in versions:
        one_by_one = track(save_run(part(versions, step)), out="apart")
    profile, enter, fourth = recording.profile_loaded, recording.Recorder.enter, threading.Event()

    def announced(model, *rest):
        if model.source.folder.name == "checkpoint-4":
            fourth.set()
        return profile(model, *rest)

    def held_back(recorder, step, *rest):
        assert step.step != 3 or fourth.wait(60)
        enter(recorder, step, *rest)

    monkeypatch.setattr(recording, "profile_loaded", announced)
    monkeypatch.setattr(recording.Recorder, "enter", held_back)
    assert track().table.equals(one_by_one.table)


def test_a_failure_beside_the_profile_is_not_lost(monkeypatch):
    run, enter = save_run(small([1, 2, 3, 4, 5, 6])), recording.Recorder.enter
    (run / "checkpoint-3/model.safetensors").write_bytes(b"cut short")

    def full_disk(recorder, step, *rest):
        if step.step == 6:
            raise OSError("no space left")
        enter(recorder, step, *rest)

    monkeypatch.setattr(recording.Recorder, "enter", full_disk)
    with pytest.raises(OSError, match="no space left"):
        track()
    stored = terrain.read(TABLE)
    assert steps_of(stored) == [1, 2, 4, 5] and found(stored) == [(3, "unread", "checkpoint-3")]


@pytest.mark.parametrize(("before", "after"), [("spectrum", "health"), ("health", "spectrum")])
def test_one_rank_is_measured_and_a_collapse_is_found_where_the_metrics_change(before, after):
    versions, name = small([1, 2, 3, 4]), key(0, "up")
    for step in (3, 4):
        u, s, v = np.linalg.svd(versions[step][name], full_matrices=False)
        versions[step][name] = u[:, :2] * s[:2] @ v[:2]
    track(save_run(part(versions, 1, 2)), metrics=before)
    shutil.rmtree("run")
    result = track(save_run(part(versions, 3, 4)), metrics=after)
    assert (3, "rank collapse", name) in found(result)
    ranks = [step["metrics"].keys() & {"spectrum", "probed_rank"} for step in result.metadata["steps"]]
    assert [len(names) for names in ranks] == [1, 1, 2, 1]


def test_a_checkpoint_that_cannot_be_read_is_a_finding_until_it_can(tmp_path):
    versions = small([10, 20, 30])
    os.truncate(save_run(versions) / "checkpoint-20/model.safetensors", 5000)
    result = track()
    assert found(result) == [(20, "unread", "checkpoint-20")] and steps_of(result) == [10, 30]
    assert str(tmp_path) not in json.dumps(result.metadata)
    assert found(track(save_run(part(versions, 20)))) == []


def test_watching_waits_for_a_checkpoint_that_is_being_written(monkeypatch, command):
    versions = small([10, 20, 30])
    Path("run").mkdir()
    events = [
        lambda: save_run(part(versions, 10), last=30),
        lambda: os.truncate(save_run(part(versions, 20), last=30) / "checkpoint-20/model.safetensors", 5000),
        lambda: None,
        lambda: None,
        lambda: save_run(part(versions, 20, 30), last=30),
        lambda: None,
    ]
    monkeypatch.setattr(following.time, "sleep", lambda seconds: events.pop(0)())
    done = command("track", "run", "--watch", "--fail-on-findings", "--metrics", "health")
    assert done.status == 0 and not events and "No findings" in done.out
    legend, _, table = done.out.partition("cosine\n")
    assert "random walk" in legend
    assert [line.split()[0] for line in table.splitlines()[:3]] == ["10", "20", "30"]


def test_the_command_the_json_and_the_page(command):
    def edit(weights, step, versions):
        if step == 40:
            weights[key(1, "up")] += np.random.default_rng(0).normal(0, 0.08, (64, 32)).astype(np.float32)

    save_run({100000 * step: weights for step, weights in walk([10, 20, 30, 40, 50], edit=edit).items()})
    done = command("track", "run", "--metrics", "health", "--fail-on-findings")
    assert done.status == 4 and max(map(len, done.out.splitlines())) <= 80
    assert "Trouble starts between steps 3,000,000 and 4,000,000: jump" in done.out
    assert command("track", TABLE, "--show", "rms").status == 0
    summary = command("track", "run", "--metrics", "health", "--json").json
    assert [(f["step"], f["tensor"]) for f in summary["findings"]] == [(4000000, key(1, "up"))]
    assert summary["first_trouble"] == 4000000 and summary["timeline"][3]["findings"] == {"jump": 1}
    assert summary["timeline"][0]["loss"] == pytest.approx(100 / 1000001)
    manual = (Path(__file__).parents[2] / "docs/json.md").read_text(encoding="utf-8")
    assert all(f"`{name}`" in manual for name in summary["timeline"][0] if not name.endswith("_chance"))

    drawn = figures(terrain.read(TABLE))
    [heat] = [p for p in drawn["steps"].figure.views[0].panels if p.marks]
    [mark] = heat.marks
    assert (heat.columns[mark.x], heat.rows[mark.y]) == ("4,000,000", "1")
    assert np.nanargmax(heat.z) == mark.y * len(heat.columns) + mark.x
    assert [mark.x for mark in drawn["timeline"].figure.views[0].panels[0].marks] == [4000000]
    assert command("report").err == ""


def test_bad_input(command):
    versions = small([1, 2])
    Path("empty").mkdir()
    save_bert("one")
    for name in ("a", "b"):
        save_run(versions, f"sweep/{name}")
        save_file(versions[1 if name == "a" else 2], f"{name}_5.safetensors")
    for arguments, cause in [
        (["empty"], "holds no checkpoints"),
        (["./nowhere"], "no such file"),
        (["later", "--watch"], "make its folder first"),
        (["one"], "nothing says at which step"),
        (["sweep"], "several runs: a, b"),
        (["."], "two models at step 5"),
        (["sweep/a", "--timeout", "5"], "needs --watch"),
        (["sweep/a", "--only", "conv"], "no conv weights"),
        (["empty", "--watch", "--timeout", "0.01"], "holds no checkpoints"),
    ]:
        assert cause in command("track", *arguments).complaint
