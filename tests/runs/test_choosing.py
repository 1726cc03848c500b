"""--layers, --view, metrics of the whole model, and the notebook's conveniences."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import terrain
from metrics.decoders import HEADS, SIZE, WIDTH, llama, name, save_llama, with_gains
from support import assert_same_numbers, numbers, save, save_bert
from terrain import Statistic, TerrainError, Value, metric
from terrain.api.keywords import Keywords
from terrain.api.options import Options
from terrain.cli.summary_view import print_summary
from terrain.model.layer_choice import LayerRanges
from terrain.model.sites import Site

METRICS = "spectrum,decorrelation,qk,health,composition"


@pytest.fixture
def model():
    return save_llama("model", llama(5))


@pytest.mark.parametrize(("layers", "wanted"), [("1,3-4", [1, 3, 4]), (-1, [4]), (range(2), [0, 1])])
def test_chosen_layers_have_the_rows_of_a_whole_run(model, layers, wanted):
    whole = numbers(terrain.profile(model, metrics=METRICS, out=None))
    part = numbers(terrain.profile(model, metrics=METRICS, layers=layers, out=None))
    pd.testing.assert_frame_equal(part, whole[whole["layer"].isin(wanted)].reset_index(drop=True))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(-8, 7), min_size=1))
def test_a_choice_of_layers_has_one_name_and_survives_it(layers):
    sites = [Site("stack", "mlp", number, {}) for number in range(8)]
    spans = LayerRanges.of(layers)
    assert spans == LayerRanges.of(layers[::-1]) == LayerRanges.of(str(spans))
    assert {layer for _, _, layer in spans.places(sites)} == {number % 8 for number in layers}


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("9", "its layers are 0 to 4"),
        ("0,3-1", "no layer 3-1"),
        ("0:2", "as in 0-3"),
        ([], "as in"),
        ([1.5], "as in"),
        (np.array([False, True, True]), "as in"),
    ],
)
def test_bad_layers(model, layers, message):
    with pytest.raises(TerrainError, match=message):
        terrain.profile(model, layers=layers)


def test_each_choice_has_its_own_file_and_leaves_the_others(model):
    choices = [{}, {"layers": "0-1"}, {"layers": 2}, {"view": "folded"}, {"view": "folded", "layers": 2}]
    first = [terrain.profile(model, metrics="spectrum", **choice) for choice in choices]
    again = [terrain.profile(model, metrics="spectrum", **choice) for choice in choices]
    assert not any(result.reused or result.displaced for result in first)
    assert all(b.reused and b.table.equals(a.table) for a, b in zip(first, again, strict=True))
    assert [result.path.stem for result in first[:4]] == [
        "model",
        "model-layers-0-1",
        "model-layers-2",
        "model-folded",
    ]
    named = [
        terrain.profile(model, metrics="spectrum", name="x", out="x.parquet", **choice) for choice in choices
    ]
    assert not any(result.reused for result in named)


def test_a_part_is_never_called_identical_or_wholly_sound(model):
    weights = llama(5)
    weights[name(4, "q")][0, 0] = np.nan
    other = save_llama("other", weights)
    summary = terrain.summary(terrain.compare(model, other, layers="0-1"))
    assert summary["verdict"] is None and "--layers" in summary["reason"]
    assert "in layers 0-1" in summary["checked"]
    assert "(layers 0-1 only)" in terrain.summary(terrain.profile(other, layers="0-1"))["checked"]
    with pytest.raises(TerrainError, match="check takes no layers"):
        terrain.check(other, layers=0)


def test_the_folded_view_is_the_model_with_its_gains_multiplied_in(model):
    plain = save_llama("plain", with_gains(llama(5), np.ones_like))
    terrain.profile(model, metrics="spectrum")  # whose spectra the comparison must not take
    options = {"metrics": "sparsity,decorrelation,ov,composition,copying", "out": None}
    assert_same_numbers(
        terrain.profile(model, view="folded", **options), terrain.profile(plain, **options), 1e-4, 1e-3
    )
    rows = terrain.compare(model, plain, view="folded").frame().groupby("statistic")["value"]
    assert rows.min()["raw_cosine"] > 1 - 1e-6 and rows.max()["spectral_distance"] < 1e-5


def test_the_folded_view_says_what_it_could_not_fold():
    folder = save_llama("model", llama(1) | {"extra.weight": np.eye(WIDTH)})
    rows = terrain.profile(folder, metrics="spectrum", view="folded").rows("spectrum", "rank")
    assert [row.tensor for row in rows if "as stored" in (row.note or "")] == ["extra.weight"]
    with pytest.raises(TerrainError, match="nothing can be folded"):
        terrain.profile({"x.weight": np.eye(4)}, view="folded")


@metric("model", total=Statistic("The norm of all weights"), share=Statistic("A weight's share of it"))
def shares(network):
    norms = {at: network[at].norm for site in network.sites for at, _ in site.items()}
    total = np.linalg.norm([*norms.values()])
    yield Value("total", total)
    yield from (Value("share", (norm / total) ** 2, at=at) for at, norm in norms.items())


def test_a_metric_can_see_the_whole_model(model):
    total = np.sqrt(sum((weight**2).sum() for weight in llama(5).values()))
    result = terrain.profile(model, metrics=shares, only="mlp", layers=3)
    assert [row.value for row in result.rows("shares", "total")] == pytest.approx([total])
    expected = {
        name(3, role): (llama(5)[name(3, role)] ** 2).sum() / total**2 for role in ("up", "gate", "down")
    }
    assert {row.tensor: row.value for row in result.rows("shares", "share")} == pytest.approx(expected)


def test_a_folder_is_read_as_one_table(model):
    other = save_bert("bert")
    parts = [terrain.profile(other, metrics="qk"), terrain.profile(model, metrics="health")]
    parts.append(terrain.compare(model, model, metrics="delta"))
    old = terrain.read(Path(__file__).parent.parent / "stored" / "profile-v1.parquet")
    Path("profiles/old.parquet").write_bytes(old.path.read_bytes())
    everything = terrain.read("profiles")
    assert len(everything.frame()) == sum(part.table.num_rows for part in [*parts, old])
    assert len(everything.metadata["results"]) == 4 and everything.rows("delta", "relative_change")
    with pytest.raises(TerrainError, match="not checked"):
        everything.findings  # noqa: B018
    with pytest.raises(TerrainError, match="no results in"):
        terrain.read(model)


def test_a_heads_weights_as_arrays(model):
    weights, found = llama(5), terrain.inspect(model)
    assert (
        repr(found) == f"<Model model: {sum(w.size for w in weights.values()):,} parameters, adapter llama>"
    )
    gain, rows = weights[name(2, "input_layernorm")], slice(3 * SIZE, 4 * SIZE)
    expected = {"q": weights[name(2, "q")][rows], "k": weights[name(2, "k")][SIZE:]}
    for role, values in expected.items():
        np.testing.assert_allclose(found.weight(role, 2, 3), values, atol=1e-6)
        np.testing.assert_allclose(found.weight(role, 2, 3, folded=True), values * gain, atol=1e-5)
    np.testing.assert_allclose(found.weight("o", layer=2, head=3), weights[name(2, "o")][:, rows], atol=1e-6)
    np.testing.assert_array_equal(found.weight("k", -3, -1), found.weight("k", 2, 3))
    assert np.asarray(dict(found.layout.items())[found.layout.sites[0].address("q")]).shape == (WIDTH, WIDTH)
    for arguments, message in [
        (("q",), "choose layer= from 0, 1, 2, 3, 4"),
        (("q", 7), "no q with layer=7"),
        (("q", -6), "no q with layer=-6"),
        (("q", 0, HEADS), "has 0 to 3"),
        (("q", 0, 1.0), "no head 1.0"),
        (("up", 0, 0), "not divided into heads"),
        (("dwon", 0), "Did you mean down"),
    ]:
        with pytest.raises(TerrainError, match=message):
            found.weight(*arguments)


@pytest.mark.parametrize(
    ("verb", "options", "message"),
    [
        (terrain.profile, {"metric": "qk"}, "Did you mean metrics"),
        (terrain.profile, {"untraind": True}, "Did you mean untrained"),
        (terrain.profile, {"view": "fold"}, "Did you mean folded"),
        (terrain.profile, {"folded": True}, "Did you mean view='folded'"),
        (terrain.profile, {"workers": "2"}, "workers takes int or None"),
        (terrain.profile, {"heads": "12"}, "heads takes int or Mapping or None"),
        (terrain.check, {"agianst": "x"}, "Did you mean against"),
        (terrain.inspect, {"head": 4}, "Did you mean heads"),
        (lambda model, **options: terrain.compare(model, model, **options), {"stack": "a:b"}, "mean stacks"),
    ],
)
def test_a_mistyped_option_is_refused_with_a_suggestion(verb, options, message):
    with pytest.raises(TerrainError, match=message):
        verb("no such model", **options)


def test_numpys_numbers_and_iterators_do_as_options(model):
    def run(number, collection):
        settings = {"pentachoron.samples": number(20)}
        options = {"seed": number(1), "heads": number(HEADS), "workers": number(1), "settings": settings}
        return terrain.profile(
            model, metrics=collection(["pentachoron"]), only=collection(["mlp"]), **options
        )

    first = run(np.int64, iter)
    assert set(first.frame()["kind"]) == {"mlp"} and run(int, list).reused
    assert terrain.inspect(model, heads=np.int64(HEADS)).weight("q", 0, 0).shape == (SIZE, WIDTH)


def test_two_metrics_of_one_name_are_refused_and_one_given_twice_is_not(model):
    def constant(number):
        @metric("matrix", x=Statistic("A constant"))
        def own(w):
            yield Value("x", number)

        return own

    with pytest.raises(TerrainError, match="two of the metrics are called own"):
        terrain.profile(model, metrics=[constant(1), constant(2)])
    assert len(terrain.profile(model, metrics=[shares, shares], layers=0).rows("shares", "total")) == 1


@pytest.mark.parametrize(
    ("choice", "said"),
    [
        (
            {"metrics": "composition", "layers": 0},
            "No values of composition: no head of this model comes before",
        ),
        ({"metrics": "qk", "only": "mlp"}, "Nothing was measured"),
        ({"metrics": "qk"}, "Note: 0.5 by algebra"),
    ],
)
def test_the_summary_says_why_values_are_missing_or_qualified(model, capsys, choice, said):
    print_summary(terrain.profile(model, **choice))
    assert said in " ".join(capsys.readouterr().out.split())


def test_the_typed_keywords_are_the_options():
    assert Keywords.__annotations__ == {option.name: option.type for option in dataclasses.fields(Options)}


def gpt2(layers, tokens=50257, masks=False):
    shapes = {"attn.c_attn": (768, 2304), "attn.c_proj": (768, 768)}
    shapes = {f"h.{n}.{key}.weight": shape for n in range(layers) for key, shape in shapes.items()}
    shapes |= {f"h.{n}.attn.bias": (1, 1, 1024, 1024) for n in range(layers) if masks}
    return shapes | {"wte.weight": (tokens, 768), "wpe.weight": (1024, 768)}


def timm(width, depth, mlp, **more):
    shapes = {"attn.qkv.weight": (3 * width, width), "attn.proj.weight": (width, width), **mlp}
    shapes = {f"blocks.{n}.{key}": shape for n in range(depth) for key, shape in shapes.items()}
    return shapes | {"patch_embed.proj.weight": (width, 3, 16, 16), **more}


def gated(width, hidden):
    inputs = dict.fromkeys(["mlp.fc1_g.weight", "mlp.fc1_x.weight"], (hidden, width))
    return inputs | {"mlp.fc2.weight": (width, hidden)}


PLAIN = {"mlp.fc1.weight": (4096, 1024), "mlp.fc1.bias": (4096,), "mlp.fc2.weight": (1024, 4096)}


@pytest.mark.parametrize(
    ("shapes", "heads"),
    [
        pytest.param(gpt2(12), 12, id="GPT-2"),
        pytest.param(gpt2(6, masks=True), 12, id="DistilGPT2"),
        pytest.param(gpt2(6), None, id="home-made, with GPT-2's vocabulary"),
        pytest.param(gpt2(12, tokens=8000), None, id="home-made"),
        pytest.param(timm(1024, 24, PLAIN, pos_embed=(1, 197, 1024)), 16, id="ViT-L"),
        pytest.param(timm(1280, 32, gated(1280, 5120)), None, id="DINOv3 ViT-H+"),
        pytest.param(timm(1024, 24, gated(1024, 2816), pos_embed=(1, 256, 1024)), None, id="AIMv2-L"),
    ],
)
def test_heads_are_inferred_only_for_a_published_model(shapes, heads):
    import torch

    model = terrain.inspect({key: torch.empty(shape, device="meta") for key, shape in shapes.items()})
    assert {site.heads for site in model.layout.sites if site.is_block} == {heads}
    assert model.record()["inferred_heads"] == ([heads] if heads else [])


def test_an_inferred_head_count_is_said_everywhere(command):
    Path("adapter.py").write_text(
        "import terrain\n"
        "@terrain.adapter()\n"
        "def mine(model):\n"
        "    for layer in model.layers('decoder', 'layers', known={(32, 1): 4}):\n"
        "        yield layer['self_attn'].attention('q_proj', 'k_proj', 'v_proj', 'o_proj')\n"
    )
    save("bare", llama(1))
    for verb in ("inspect", "profile"):
        assert "The head count (4) is inferred" in command(verb, "bare", "--adapter", "adapter.py").out
    assert "inferred" in terrain.read("profiles/bare.parquet").rows("ov", "positivity")[0].note
    assert "inferred" not in command("profile", "bare", "--adapter", "adapter.py", "--heads", "4").out
