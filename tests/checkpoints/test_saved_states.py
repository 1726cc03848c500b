"""Arrays of other types, and states under other names, as scripts save them."""

import pickle
import sys
import types
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import terrain
from checkpoints.plain import assert_measured, mlp, verdict
from terrain import TerrainError

VALUES = np.random.default_rng(0).standard_normal((6, 4))


def in_memory_and_pickled(state):
    Path("m.pkl").write_bytes(pickle.dumps(state))
    return state, "m.pkl"


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ">f4"])
def test_arrays_of_every_float_type_are_measured(dtype):
    state = {"a.weight": VALUES.astype(dtype), "b.weight": VALUES.astype(dtype).T, "c.weight": 3 * VALUES}
    for source in in_memory_and_pickled(state):
        assert_measured(source, [array.astype(float) for array in state.values()])
        stored = {w.key: w.stored.dtype for _, w in terrain.inspect(source).layout.items()}
        assert stored["a.weight"] == np.dtype(dtype).name


@pytest.mark.parametrize(
    ("dtype", "cause"), [("i1", "int8 codes"), (ml_dtypes.int4, "int4"), ("c8", "complex n")]
)
def test_arrays_that_are_no_real_weights_are_refused(dtype, cause):
    for source in in_memory_and_pickled({"a.weight": np.ones((6, 4), dtype), "b.weight": VALUES}):
        with pytest.raises(TerrainError, match=cause):
            terrain.inspect(source)


def test_arrays_of_other_libraries_are_measured(monkeypatch):
    def _reconstruct_array(): ...

    _reconstruct_array.__module__, _reconstruct_array.__qualname__ = "jax", "_reconstruct_array"
    monkeypatch.setitem(sys.modules, "jax", types.SimpleNamespace(_reconstruct_array=_reconstruct_array))

    class Array:
        """Converts and pickles as JAX's does."""

        __dlpack__ = VALUES.__dlpack__

        def __array__(self, dtype=None, copy=None):
            return VALUES

        def __reduce__(self):
            return _reconstruct_array, (*VALUES.__reduce__(), {"weak_type": False})

    for source in in_memory_and_pickled({"a.weight": Array(), "b.weight": 2 * VALUES}):
        assert_measured(source, [VALUES, 2 * VALUES])


def test_a_lone_state_is_the_model_under_any_name():
    model = mlp()
    optimiser = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(12)).sum().backward()
    optimiser.step()
    state = model.state_dict()
    picture = torch.zeros(8, 8, dtype=torch.uint8)
    for content in (
        {"params_ema": state},
        {"model": None, "ema": model},
        (state, optimiser.state_dict(), 3),
        {"model": state, "sample": picture, "confusion": np.eye(4, dtype="i4")},
    ):
        torch.save(content, "m.pt")
        assert verdict("m.pt", state) == "identical"


def test_states_side_by_side_can_be_picked():
    first, second = mlp(), mlp(seed=1)
    torch.save({"G": first.state_dict(), "D": second}, "gan.pt")
    assert_measured("gan.pt#G", first.parameters())
    assert_measured("gan.pt#D", second.parameters())
    with pytest.raises(TerrainError, match="several models: D, G"):
        verdict(first, "gan.pt")
    assert verdict("gan.pt", nn.ModuleDict({"G": first, "D": second})) == "identical"


def test_a_component_that_is_not_there_is_refused():
    torch.save({"model": mlp().state_dict()}, "m.pt")
    assert_measured("m.pt#model", mlp().parameters())
    with pytest.raises(TerrainError, match="no component 'ema'"):
        terrain.inspect("m.pt#ema")


def test_a_model_with_others_beside_it_meets_a_plain_one():
    torch.save({"model": mlp().state_dict(), "ema": mlp(seed=1).state_dict()}, "m.pt")
    result = terrain.compare("m.pt", mlp(), out=None, metrics="procrustes,delta", workers=1)
    cosines = {row.tensor: row.value for row in result.rows("procrustes", "raw_cosine")}
    assert cosines == pytest.approx({"0.weight": 1, "2.weight": 1, "4.weight": 1})
    assert set(result.metadata["unpaired"][0].values()) == {f"ema.{key}" for key in mlp().state_dict()}
    assert terrain.summary(result)["verdict"] != "identical"


def test_the_observers_of_quantisation_aware_training_are_no_damage():
    model = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 16))
    observers = {
        "0.weight_fake_quant.activation_post_process.min_val": torch.empty(0),
        "0.activation_post_process.activation_post_process.min_val": torch.tensor(torch.inf),
    }
    assert_measured(model.state_dict() | observers, model.parameters())
    assert not terrain.check(model.state_dict() | observers).findings


def test_a_lora_meets_its_products_written_out():
    torch.manual_seed(0)
    factors, products = {}, {}
    for layer in range(2):
        for name, rows in (("self_attn.q_proj", 32), ("self_attn.v_proj", 32), ("mlp.up_proj", 48)):
            module, a, b = f"model.layers.{layer}.{name}", torch.randn(4, 32), torch.randn(rows, 4)
            factors |= {f"{module}.lora_down.weight": a, f"{module}.lora_up.weight": b}
            products[f"{module}.weight"] = b @ a
    assert verdict(factors, products) == "identical"


@pytest.mark.parametrize("rank", [4, 32])
def test_a_base_may_have_just_the_tensors_that_its_lora_updates(rank):
    torch.manual_seed(0)
    base, factors, products = {}, {}, {}
    for module in ("first", "second"):
        a, b = torch.randn(rank, 32) / 30, torch.randn(32, rank) / 30
        factors |= {f"{module}.lora_down.weight": a, f"{module}.lora_up.weight": b}
        base[f"{module}.weight"], products[f"{module}.weight"] = torch.randn(32, 32) / 6, b @ a
    rows = terrain.compare(base, factors, metrics="delta").rows("delta", "relative_change")
    expected = {name: float(products[name].norm() / base[name].norm()) for name in base}
    assert {row.tensor: row.value for row in rows} == pytest.approx(expected, rel=1e-4)
    assert verdict(factors, products) == "identical"


def test_a_wrapped_model_meets_the_bare_one():
    named = nn.ModuleDict({"first": nn.Linear(12, 24), "last": nn.Linear(24, 16)})
    for model in (mlp(), named):
        torch.save({"state_dict": nn.ModuleDict({"net": model}).state_dict()}, "last.ckpt")
        assert verdict("last.ckpt", model) == "identical"
    assert verdict(nn.ModuleDict({"net": mlp(seed=1)}), mlp()) in ("unrelated", None)


def test_a_loss_keeps_its_learned_matrix_and_records_are_no_damage():
    centres = torch.randn(10, 8)
    content = {"model": mlp().state_dict(), "loss_fn": {"centres": centres}}
    content |= {"min_val": torch.tensor(torch.inf), "grad_norm": torch.tensor(torch.inf)}
    assert_measured(content, [*mlp().parameters(), centres])
    assert not terrain.check(content).findings
