"""Callbacks on a model that is on a GPU, beside the same weights measured on the CPU."""

import copy
import logging
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import terrain
from track.training import FAULT_AT, TARGETS, TRAINERS, language_model
from track.walks import found, steps_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
DEVICE = "cuda:0"
ON_THE_GPU = {"trainer": {"use_cpu": False}, "lightning": {"accelerator": "cuda", "devices": 1}}


@pytest.fixture(autouse=True)
def no_failure(caplog, monkeypatch):
    """A tracker logs its failures, and a weight that the GPU cannot do goes to the CPU."""
    from terrain.api import recording

    devices, profile = set(), recording.profile_loaded

    def watched(*arguments):
        result = profile(*arguments)
        assert not result.metadata["fell_back"]
        devices.update(result.metadata["devices"])
        return result

    monkeypatch.setattr(recording, "profile_loaded", watched)
    with caplog.at_level(logging.WARNING, "terrain"):
        yield
    assert not [record.message for record in caplog.get_records("call") if "goes on" in record.message]
    assert DEVICE in devices


def values(result):
    columns = ["step", "tensor", "metric", "statistic", "head"]
    rows = result.table.select([*columns, "value"]).to_pylist()
    return {tuple(row[name] for name in columns): row["value"] for row in rows if row["value"] is not None}


def assert_same(on_gpu, on_cpu, steps):
    on_gpu, on_cpu = terrain.read(on_gpu.path), terrain.read(on_cpu.path)
    assert steps_of(on_gpu) == steps and found(on_gpu) == found(on_cpu)
    assert values(on_gpu) == pytest.approx(values(on_cpu), rel=1e-3, abs=1e-5)


def shake(model):
    for weight in model.parameters():
        weight.data += 1e-3 * torch.randn_like(weight)


@pytest.mark.parametrize("framework", TRAINERS)
def test_a_callback_finds_a_collapse_on_the_gpu_as_on_the_cpu(framework):
    make = getattr(terrain, f"{framework}_callback")
    callbacks = [make("gpu", every=6), make("cpu", every=6, device="cpu")]
    model = language_model("llama", layers=2).to(DEVICE)
    TRAINERS[framework]("run", model, "collapse", callbacks, FAULT_AT + 6, arguments=ON_THE_GPU[framework])
    on_gpu, on_cpu = (callback.tracker for callback in callbacks)
    assert_same(on_gpu, on_cpu, list(range(0, FAULT_AT + 7, 6)))
    collapsed = [
        (f.step, f.tensor.removeprefix("net.")) for f in on_gpu.findings if f.kind == "rank collapse"
    ]
    assert collapsed == [(FAULT_AT, TARGETS["llama"])]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tracker_on_the_gpu_changes_no_bit_and_draws_no_number(dtype):
    model = language_model("llama", width=384, layers=1).to(DEVICE, dtype)
    with terrain.Tracker("gpu", every=1) as on_gpu, terrain.Tracker("cpu", every=1) as on_cpu:
        for step in range(3):
            shake(model)
            before, generator = copy.deepcopy(model).cpu(), torch.cuda.get_rng_state()
            assert on_gpu.step(model, step) == pytest.approx(on_cpu.step(before, step), rel=1e-3, abs=1e-5)
            assert all(
                torch.equal(a.cpu(), b) for a, b in zip(model.parameters(), before.parameters(), strict=True)
            )
            assert torch.equal(generator, torch.cuda.get_rng_state())
    assert_same(on_gpu, on_cpu, [0, 1, 2])


def test_an_adapter_on_the_gpu():
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(language_model("llama"), config).to(DEVICE)
    with terrain.Tracker("gpu", every=1) as on_gpu, terrain.Tracker("cpu", every=1, device="cpu") as on_cpu:
        for step in range(3):
            shake(model)
            assert on_gpu.step(model, step) and on_cpu.step(model, step)
    assert_same(on_gpu, on_cpu, [0, 1, 2])


@pytest.mark.skipif(not dist.is_available() or not dist.is_nccl_available(), reason="there is no NCCL")
def test_shards_are_gathered_through_nccl():
    from torch.distributed.fsdp import fully_shard

    whole = language_model("llama")
    dist.init_process_group("nccl", Path("rendezvous").absolute().as_uri(), rank=0, world_size=1)
    try:
        sharded = fully_shard(copy.deepcopy(whole).to(DEVICE))
        with terrain.Tracker("gpu", stop=True) as on_gpu, terrain.Tracker("cpu") as on_cpu:
            assert on_gpu.step(sharded, 0) and on_cpu.step(whole, 0)
    finally:
        dist.destroy_process_group()
    assert_same(on_gpu, on_cpu, [0])
