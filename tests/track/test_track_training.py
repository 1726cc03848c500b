"""Real runs of the transformers Trainer and of Lightning: their checkpoints, and the callbacks."""

import json
import logging
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import terrain
from terrain.api import recording
from track.training import FAULT_AT, FAULTS, HEALTHY, TARGETS, TRAINERS, language_model, with_trainer
from track.walks import found, steps_of, track

# Each fault, framework and architecture is met here. benchmarks/track_faults.py runs every combination.
PLANTED = [
    ("trainer", "gpt2", "spike"),
    ("lightning", "llama", "nan"),
    ("trainer", "llama", "frozen"),
    ("lightning", "gpt2", "collapse"),
    ("lightning", "llama", "restart"),
]


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(("framework", "family", "fault"), PLANTED)
def test_a_planted_fault_is_found_at_its_step_and_tensor(framework, family, fault):
    TRAINERS[framework]("run", language_model(family, layers=2), fault, steps=FAULT_AT + 6)
    result = track()
    assert found(result)[0][:2] == (FAULT_AT, FAULTS[fault]) == (found(result)[-1][0], FAULTS[fault])
    tensors = [tensor.removeprefix("net.") for _, kind, tensor in found(result) if kind == FAULTS[fault]]
    if fault != "restart":
        assert TARGETS[family] in tensors if fault == "spike" else tensors == [TARGETS[family]]
    assert 3.5 < terrain.summary(result)["timeline"][0]["loss"] < 4.5


@pytest.mark.parametrize(("framework", "family", "optimiser", "schedule"), HEALTHY[3:4])
def test_a_healthy_run_has_no_finding(framework, family, optimiser, schedule):
    TRAINERS[framework]("run", language_model(family), optimiser=optimiser, schedule=schedule)
    assert found(track()) == []


def events(folder):
    [file] = Path(folder).rglob("events.out.tfevents.*")
    return EventAccumulator(str(file)).Reload()


@pytest.mark.parametrize("framework", TRAINERS)
def test_a_callback_changes_no_bit_and_its_scalars_reach_tensorboard(framework, capsys):
    if framework == "trainer":
        callback, prefix = terrain.trainer_callback(every=6), "train/"
        arguments = {"report_to": "tensorboard"}
    else:
        from lightning.pytorch.loggers import TensorBoardLogger

        callback, prefix = pickle.loads(pickle.dumps(terrain.lightning_callback(every=6))), ""
        arguments = {"logger": TensorBoardLogger("run")}
    plain, watched = language_model("gpt2"), language_model("gpt2")  # its dropout draws random numbers
    TRAINERS[framework]("plain", plain, steps=14)
    TRAINERS[framework]("run", watched, steps=14, callbacks=[callback], arguments=arguments)
    assert all(map(torch.equal, plain.state_dict().values(), watched.state_dict().values(), strict=True))
    assert "terrain/" not in capsys.readouterr().out

    table, logged = terrain.read(callback.tracker.path), events("run")
    assert steps_of(table) == [0, 6, 12, 14] and found(table) == []
    assert 3.5 < terrain.summary(table)["timeline"][2]["loss"] < 4.5
    speeds = {line["step"]: line["speed"] for line in terrain.summary(table)["timeline"][1:]}
    assert {e.step: e.value for e in logged.Scalars(f"{prefix}terrain/speed")} == pytest.approx(speeds)
    assert f"{prefix}terrain/layer_speed/decoder.02" in logged.Tags()["scalars"]
    assert len(logged.Scalars("train/loss" if prefix else "train_loss")) == 2
    live, saved = (terrain.at_step(result, 12).rows("motion", "speed") for result in (table, track()))
    assert {row.address: row.value for row in live} == {row.address: row.value for row in saved}


@pytest.mark.parametrize("framework", TRAINERS)
def test_a_callback_stops_the_run_on_a_finding(framework):
    callback = getattr(terrain, f"{framework}_callback")(every=14, stop=True, workers=1)
    trainer = TRAINERS[framework]("run", language_model("llama", layers=2), "nan", [callback])
    assert (trainer.state if framework == "trainer" else trainer).global_step == FAULT_AT
    assert [(finding.step, finding.kind) for finding in callback.tracker.findings] == [
        (FAULT_AT, "nonfinite")
    ]


def test_a_failure_never_ends_the_training(monkeypatch, caplog):
    monkeypatch.setattr(recording, "profile_loaded", lambda *arguments: 1 / 0)
    with caplog.at_level(logging.WARNING, "terrain"):
        callback = terrain.trainer_callback(every=1, stop=True)
        assert (
            with_trainer("run", language_model("gpt2"), callbacks=[callback], steps=3).state.global_step == 3
        )
    assert caplog.text.count("training goes on: ZeroDivisionError") == 1
    with pytest.raises(terrain.TerrainError, match="spectrum"):
        terrain.trainer_callback(metrics="spectrun")


def test_under_peft_the_adapter_is_measured_as_it_is_saved():
    import peft

    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    callback = terrain.trainer_callback(every=6)
    with_trainer("run", peft.get_peft_model(language_model("llama"), config), callbacks=[callback], steps=24)
    live, saved = terrain.read(callback.tracker.path), track()
    assert found(live) == found(saved) == callback.tracker.findings == []
    speeds = [
        {row.tensor: row.value for row in terrain.at_step(r).rows("motion", "speed")} for r in (live, saved)
    ]
    assert speeds[0] == speeds[1] and len(speeds[0]) == 6 and all(speeds[0].values())


def test_the_code_for_a_gpu_gives_the_same_and_leaves_numpy_out(monkeypatch):
    model = language_model("llama", width=128, layers=1)
    trackers = [terrain.Tracker(device, every=1, device=device) for device in ("cpu", "torch-cpu")]
    for step in range(3):
        for weight in model.parameters():
            weight.data += 1e-3 * torch.randn_like(weight)
        on_numpy, on_torch = (tracker.step(model, step) for tracker in trackers)
    assert on_torch == pytest.approx(on_numpy, rel=1e-4) and "terrain/cosine" in on_torch
    monkeypatch.setattr("terrain.checkpoint.memory.MemoryTensor.read", None)
    assert trackers[1].step(torch.nn.Linear(128, 128), 0)["terrain/max_abs"] > 0


def test_a_plain_loop_that_goes_back_keeps_its_rows_and_says_so():
    torch.manual_seed(0)
    model, logged = torch.nn.Sequential(torch.nn.Linear(24, 24), torch.nn.Linear(24, 24)), []

    def train(steps):
        with terrain.Tracker(
            "mlp", every=2, stop=True, metrics="spectrum", log=lambda *a: logged.append(a)
        ) as tracker:
            for step in steps:
                tracker.step(model, step, loss=torch.ones(1, requires_grad=True).sum())
                for weight in model.parameters():
                    weight.data += 1e-3 * torch.randn_like(weight)
        return tracker

    first = terrain.read(train(range(9)).path)
    assert [step for _, step in logged] == steps_of(first) == [0, 2, 4, 6, 8] and found(first) == []
    assert "terrain/spectrum/stable_rank" in logged[-1][0] and first.metadata["steps"][0]["loss"] == 1
    resumed = train(range(5, 8))
    assert [(f.step, f.kind) for f in resumed.findings] == [(6, "restart")] and not resumed.should_stop
    assert steps_of(terrain.read(resumed.path)) == [0, 2, 4, 5, 6]
    assert any(terrain.read(kept).table.equals(first.table) for kept in Path("profiles/earlier").iterdir())


def test_a_live_model_may_stand_still_at_first_but_not_for_good():
    model = torch.nn.Linear(8, 8)
    with terrain.Tracker(every=20) as tracker:
        for step in range(81):
            tracker.step(model, step)
    assert [(finding.step, finding.kind) for finding in tracker.findings] == [(60, "frozen")]


def test_a_step_counter_may_be_a_tensor():
    model, step, logged = torch.nn.Linear(8, 8), torch.tensor(0), []
    with terrain.Tracker(every=1, log=lambda scalars, at: logged.append(at)) as tracker:
        for _ in range(3):
            tracker.step(model, step)
            step += 1
    assert json.dumps(logged) == "[0, 1, 2]"


def test_a_resumed_lightning_run_goes_on_in_its_table():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 8)

        def training_step(self, batch, index):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def fit(epochs, resume=None):
        callback = terrain.lightning_callback(every=2)
        trainer = lightning.Trainer(default_root_dir="run", max_epochs=epochs, callbacks=[callback])
        trainer.fit(Module(), torch.utils.data.DataLoader(torch.eye(8), 4), ckpt_path=resume)
        return callback.tracker.path, trainer.checkpoint_callback.best_model_path

    table, saved = fit(1)
    for epochs in (2, 3):
        resumed, saved = fit(epochs, saved)
        assert resumed == table
    assert fit(1)[0] != table
    assert steps_of(terrain.read(table)) == [0, 2, 4, 6] and found(terrain.read(table)) == []
    assert steps_of(track([saved])) == [6]


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_two_processes_under_ddp_and_fsdp_train_on_when_one_fails():
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("two_ranks.py")],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert "MemoryError on rank 1: no room" in done.stderr and "step 3, and training goes on" in done.stderr
    for wrapper in ("ddp", "fsdp", "older"):
        assert [json.loads(Path(f"{wrapper}-{rank}.json").read_text()) for rank in (0, 1)] == [
            [5, True],
            [5, False],
        ]
        result = terrain.read(f"profiles/{wrapper}--live.parquet")
        assert found(result) == [(5, "nonfinite", "2.weight")]
        assert steps_of(result) == ([1, 2, 3, 4, 5] if wrapper == "ddp" else [1, 4, 5])
        alone = terrain.profile(torch.load(f"{wrapper}.pt"), metrics="health").rows("health", "rms")
        live = terrain.at_step(result, 4).rows("health", "rms")
        assert {row.tensor: row.value for row in live} == {row.tensor: row.value for row in alone}
