"""What training scripts pickle opens without torch, and nothing in it runs."""

import argparse
import collections
import io
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import terrain
from checkpoints.plain import assert_measured, convnet, measured, mlp
from terrain import TerrainError
from terrain_plugins.formats._unpickling import unpickle

SAVERS = {
    "zip": torch.save,
    "protocol 4": lambda content, path: torch.save(content, path, pickle_protocol=4),
    "protocol 5": lambda content, path: torch.save(content, path, pickle_protocol=5),
    "legacy": lambda content, path: torch.save(content, path, _use_new_zipfile_serialization=False),
    "pickle.dump": lambda content, path: Path(path).write_bytes(pickle.dumps(content)),
}


class Settings(dict):
    """A config object that refers to itself, as OmegaConf's do."""

    def __init__(self, **values):
        super().__init__(values)
        self.parent = self


def trained(model):
    optimiser = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 12)).sum().backward()
    optimiser.step()
    return optimiser


@pytest.mark.parametrize("saver", SAVERS)
def test_a_training_checkpoint_gives_its_model(saver):
    model = mlp()
    records = {"best_loss": np.float64(0.25), "losses": np.array([np.inf, 1.0]), "step": torch.tensor(3.0)}
    objects = {"args": argparse.Namespace(lr=0.1), "out": Path("runs"), "config": Settings(depth={1, 2})}
    state = {"optimizer": trained(model).state_dict(), "rng_state": torch.get_rng_state().repeat(2, 1)}
    SAVERS[saver]({"model": model.state_dict(), **records, **objects, **state}, "last.ckpt")
    assert measured("last.ckpt").keys() == model.state_dict().keys()
    assert_measured("last.ckpt", model.parameters())
    layout = terrain.inspect("last.ckpt").layout
    assert layout.skipped.keys() == {"optimizer", "rng_state", "losses", "step"} and not layout.unread


def save_torchscript(model, path):
    """torch no longer writes these. The stored archive is torch 2.13's of this model, less values and code."""
    shutil.copy(Path(__file__).parents[1] / "stored" / "torchscript.zip", path)
    with zipfile.ZipFile(path, "a") as archive:
        for number, weight in enumerate(model.parameters()):
            archive.writestr(f"m/data/{number}", weight.detach().numpy().tobytes())


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source")
@pytest.mark.parametrize("saver", [*SAVERS, "TorchScript"])
def test_a_whole_module_gives_its_state_dict(saver):
    model = nn.Sequential(
        collections.OrderedDict(model=convnet(), up=nn.ConvTranspose2d(6, 6, 2, bias=False))
    )
    if saver == "TorchScript":
        save_torchscript(model, "m.pt")
    else:
        model.register_buffer("cache", torch.ones(3, 3), persistent=False)
        SAVERS[saver]({"model": model, "optimizer": torch.optim.SGD(model.parameters()), "ema": None}, "m.pt")
    assert measured("m.pt").keys() == model.state_dict().keys()
    assert_measured("m.pt", [*model.model.parameters(), model.up.weight.transpose(0, 1)])


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("order", ["little", "big"])
def test_a_file_that_was_zipped_again(compression, order):
    state = {"a.weight": torch.randn(700, 500), "b.weight": torch.randn(9, 4)[3:].T}
    torch.save(state, "first.pt")
    with (
        zipfile.ZipFile("first.pt") as old,
        zipfile.ZipFile("again.pt", "w", compression, compresslevel=1) as new,
    ):
        for name in reversed(old.namelist()):
            content = old.read(name)
            if order == "big" and "/data/" in name:
                content = np.frombuffer(content, "<f4").astype(">f4").tobytes()
            new.writestr(name, order if name.endswith("byteorder") else content)
    assert_measured("again.pt", state.values())
    first = next(weight for _, weight in terrain.inspect("again.pt").layout.items())
    np.testing.assert_array_equal(first.read(slice(600, 650)), state["a.weight"][600:650])


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_numpy_arrays_are_weights_too(protocol):
    values = np.random.default_rng(0).standard_normal((6, 4))
    arrays = {
        "c": values.astype("<f4"),
        "fortran": np.asfortranarray(values[:5]),
        "big": values[:3].astype(">f8"),
    }
    Path("m.pkl").write_bytes(pickle.dumps({"model": arrays, "names": np.array(["a"])}, protocol))
    assert_measured("m.pkl", [array.astype(float) for array in arrays.values()])


def test_modules_beside_the_model_are_components():
    model, average = mlp(), mlp(seed=1)
    head, first, second, upscaler, scaler = (nn.Linear(8, n) for n in (3, 4, 5, 6, 7))
    swa = {"best_score": {"value": torch.tensor(np.inf)}, "swa": scaler.state_dict()}
    content = {"ema": average.state_dict(), "model": model.state_dict(), "0": head.state_dict()}
    content |= {"log_std": (log_std := torch.randn(4))}
    content |= {"upscaler": upscaler.state_dict(), "probes": [first.state_dict(), second.state_dict()]}
    content |= {"callbacks": swa, "hparams": {"backbone": model}, "optimizers": [trained(model).state_dict()]}
    torch.save(content, "m.pt")
    everything = nn.Sequential(model, average, head, first, second, upscaler, scaler)
    for source in ("m.pt", content):
        assert_measured(source, [*everything.parameters(), log_std])
    assert terrain.inspect("m.pt").layout.components == ["callbacks", "ema", "other_0", "probes", "upscaler"]
    assert_measured("m.pt#ema", average.parameters())
    assert_measured("m.pt#model", [*model.parameters(), log_std])
    assert not terrain.check("m.pt").findings


class Reduces:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


@pytest.mark.parametrize("saver", SAVERS)
def test_nothing_is_imported_or_called(saver):
    traps = [Reduces(os.system, ("touch ran",)), Reduces(eval, ("open('ran', 'w')",))]
    SAVERS[saver]({"x.weight": torch.ones(3, 3), "hooks": traps}, "m.pt")
    assert_measured("m.pt", [torch.ones(3, 3)])
    Path("import.pt").write_bytes(b"\x80\x02cthis\ns\n.")
    with pytest.raises(TerrainError, match="no floating-point tensors"):
        terrain.inspect("import.pt")
    assert not Path("ran").exists() and "this" not in sys.modules


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (lambda: torch.eye(3).to_sparse(), "sparse"),
        (lambda: torch.empty(3, 3, device="meta"), "meta device"),
        (lambda: torch.ones(1).expand(2**14, 2**14), "larger than its storage"),
    ],
)
def test_what_is_not_a_dense_tensor_is_refused_by_name(tensor, cause, command):
    torch.save({"x.weight": tensor()}, "m.pt")
    assert cause in command("inspect", "m.pt").complaint


def test_shared_and_deep_containers_cost_little(command, monkeypatch):
    monkeypatch.setattr(terrain.limits, "TENSORS", 1000)
    empty, full = [], [torch.ones(2, 2)]
    for _ in range(60):
        empty, full = [empty, empty], [full, full]
    torch.save({"x.weight": torch.ones(2, 2), "empty": empty}, "empty.pt")
    assert list(measured("empty.pt")) == ["x.weight"]
    torch.save(full, "full.pt")
    assert "number of tensors" in command("inspect", "full.pt").complaint
    doubling_key = b"\x80\x02})" + b"2\x86" * 200 + b"K\x01s."
    for program in (doubling_key, b"\x80\x02]r\xff\xff\xff\x7f.", b"\x80\x02)" + b"\x85" * 20_000 + b"."):
        Path("odd.pt").write_bytes(program)
        assert command("inspect", "odd.pt").complaint


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=20,
)


@given(PLAIN, st.integers(2, 5))
def test_plain_data_unpickles_as_it_was(value, protocol):
    assert unpickle(io.BytesIO(pickle.dumps(value, protocol))) == value


def test_no_heavy_library_is_imported():
    from safetensors.torch import save_file

    torch.save(mlp().state_dict(), "m.bin")
    save_file(mlp().state_dict(), "m.safetensors")
    program = """if True:
        import sys, terrain
        heavy = {"torch", "gguf", "onnx", "ml_dtypes", "huggingface_hub"}
        terrain.inspect("m.safetensors")
        assert not (heavy | {"pickletools"}) & sys.modules.keys()
        terrain.profile("m.bin", metrics="health")
        assert not heavy & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", program], check=True)
