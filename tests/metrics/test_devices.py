"""The torch path gives NumPy's numbers: always on the CPU, and on CUDA where there is one."""

import numpy as np
import pytest
import torch

import terrain
from support import assert_same_numbers, bert_weights, gaussian, key, save, save_bert
from terrain.algebra import backend
from terrain.run import scheduling, tasks

no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
on_devices = pytest.mark.parametrize("device", ["torch-cpu", pytest.param("cuda", marks=no_gpu)])


def awkward_weights(seed=0):
    weights = bert_weights(seed=seed) | {
        f"conv.{n}.weight": gaussian(12, 6, 3, 3, seed=n + seed) for n in (0, 1)
    }
    weights[key(1, "v")][3] = weights[key(1, "v")][9]
    weights[key(1, "up")][:] = 0
    weights[key(2, "k")][0, 0] = np.nan
    return weights


@on_devices
def test_a_profile_is_the_same(device):
    folder = save_bert("m", awkward_weights())
    assert_same_numbers(*(terrain.profile(folder, device=d, out=None) for d in ("cpu", device)), 1e-6, 1e-7)


@on_devices
def test_a_comparison_is_the_same(device):
    base, other = awkward_weights(), awkward_weights(1)
    a, b = (save_bert(f"m{n}", {k: w + n * 0.1 * other[k] for k, w in base.items()}) for n in (1, 2))
    options = {"base": save_bert("base", base), "out": None}
    assert_same_numbers(*(terrain.compare(a, b, device=d, **options) for d in ("cpu", device)), 1e-6, 1e-7)


@on_devices
def test_a_lora_is_the_same(device):
    factors = {"lora_down": (4, 40), "lora_up": (30, 4)}
    folder = save(
        "lora", {f"x.{n}.{f}.weight": gaussian(*s, seed=n) for n in (0, 1) for f, s in factors.items()}
    )
    assert_same_numbers(*(terrain.profile(folder, device=d, out=None) for d in ("cpu", device)), 1e-6, 1e-7)


def test_a_matrix_too_large_for_the_card_is_measured_on_the_cpu(monkeypatch):
    put, refused = backend.TorchBackend.put, []

    def small_card(self, values):
        if values.size > 64 * 64:
            refused.append(values.shape)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return put(self, values)

    monkeypatch.setattr(backend.TorchBackend, "put", small_card)
    folder = save_bert("m")
    assert_same_numbers(
        *(terrain.profile(folder, device=d, out=None) for d in ("cpu", "torch-cpu")), 1e-6, 1e-7
    )
    assert refused


def test_several_gpus_share_the_work(monkeypatch):
    used, run = set(), tasks.Task.run
    monkeypatch.setattr(scheduling, "pick_devices", lambda request: ["cuda:0", "cuda:1"])
    monkeypatch.setattr(tasks.Task, "run", lambda task, device: used.add(device) or run(task, "torch-cpu"))
    terrain.profile(save_bert("m"), metrics="spectrum")
    assert used == {"cuda:0", "cuda:1"}


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA GPU")
def test_cuda_without_a_gpu_is_one_line(command):
    assert "--device cpu" in command("profile", save_bert("m"), "--device", "cuda").complaint
