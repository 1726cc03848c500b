"""`check` on weights of the wrong scale, with no base to compare them with."""

import pytest

import terrain
from readings.small_llama import HEAD, HEALTHY, TABLE, checked, llama, saved
from support import bert_weights, gaussian, key, save, save_bert


def test_adjacent_layers_out_of_scale_are_all_named():
    weights = llama(layers=8)
    scaled = [f"model.layers.{layer}.mlp.down_proj.weight" for layer in (3, 4, 5)]
    found = checked(weights | {name: 10 * weights[name] for name in scaled})
    assert found == [("stray layer", name) for name in scaled]


def test_a_layer_of_a_lora_may_be_turned_down_but_not_blow_up():
    def lora(scale):
        weights = {}
        for n in range(6):
            module = f"model.layers.{n}.self_attn.q_proj"
            weights[f"{module}.lora_A.weight"] = gaussian(4, 64, seed=n) / 10
            weights[f"{module}.lora_B.weight"] = gaussian(64, 4, seed=9 + n) / 1000 * (scale if n == 3 else 1)
        return save("lora", weights)

    assert not terrain.check(lora(1e-3)).findings
    [finding] = terrain.check(lora(1e3)).findings
    assert finding.kind == "stray layer" and ".3." in finding.tensor


def rescaled(part, factor, weights=HEALTHY):
    return weights | {name: factor * w for name, w in weights.items() if part in name}


@pytest.mark.parametrize("factor", [100, 0.01])
@pytest.mark.parametrize(
    ("kind", "part"),
    [
        ("stray scale", TABLE),
        ("stray scale", HEAD),
        ("stray role", "up_proj"),
        ("stray role", "input_layernorm"),
    ],
)
def test_a_rescaled_table_head_or_role_is_named(kind, part, factor):
    assert checked(rescaled(part, factor)) == [(kind, name) for name in HEALTHY if part in name]


@pytest.mark.parametrize("factor", [100, 0.01])
def test_a_fused_role_is_blamed_though_it_is_half_of_the_roles(factor):
    weights = bert_weights()
    scaled = [key(layer, role) for layer in range(3) for role in "qkv"]
    found = terrain.check(
        save_bert("m", weights | {name: factor * weights[name] for name in scaled})
    ).findings
    assert [(f.kind, f.tensor) for f in found] == [("stray role", name) for name in scaled]


def test_all_layers_rescaled_alike_are_found_by_their_size_or_by_the_tables():
    assert checked(rescaled("_proj", 100)) == [("stray scale", "the layers")]
    assert set(checked(rescaled("_proj", 1 / 30))) == {("stray scale", TABLE), ("stray scale", HEAD)}


def test_a_table_is_judged_where_no_adapter_knows_the_layers():
    weights = {f"blocks.{n}.mix.weight": gaussian(32, 32, seed=n) / 20 for n in range(3)}
    assert not terrain.check(weights | {"wte.weight": gaussian(50, 32) / 20}).findings
    assert terrain.check(weights | {"wte.weight": 5 * gaussian(50, 32)}).findings[0].kind == "stray scale"


def test_a_table_as_torch_starts_it_is_only_a_notice():
    summary = terrain.summary(terrain.check(saved("m", rescaled("_proj", 0.4) | {TABLE: gaussian(200, 64)})))
    assert not summary["findings"] and [notice["tensor"] for notice in summary["notices"]] == [TABLE]


def test_the_screen_says_what_takes_a_base(command):
    saved("base", HEALTHY)
    saved("m", rescaled("_proj", 4))
    alone = command("check", "m")
    assert alone.status == 0 and "may show only with --against" in " ".join(alone.out.split())
    assert command("check", "m", "--against", "base").status == 4


def test_a_trained_table_times_the_root_of_its_width_does_not_pass_for_a_fresh_one():
    heavy_tailed = gaussian(200, 64) ** 3 / 4
    assert checked(rescaled("_proj", 0.4) | {TABLE: heavy_tailed}) == [("stray scale", TABLE)]


def test_a_table_ten_times_off_is_a_notice():
    summary = terrain.summary(terrain.check(saved("m", rescaled(TABLE, 0.1))))
    assert not summary["findings"] and [notice["tensor"] for notice in summary["notices"]] == [TABLE]
