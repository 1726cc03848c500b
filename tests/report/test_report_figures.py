"""The numbers that a page draws are the result's."""

from itertools import product

import numpy as np
import pytest

import terrain
from report.pages import figures
from support import bert_weights, gaussian, install_metric, key, save_bert
from terrain_plugins import report
from terrain_plugins.report import write_report
from terrain_plugins.report.spectra import law


def test_a_depth_curve_holds_each_layers_value_and_chance(profiles):
    [attention, mlp] = figures("base")["depth"]["spectrum · effective_rank"]
    assert [series.name for series in mlp.series] == ["up", "down"]
    rows = terrain.measured(terrain.read(profiles / "base.parquet"), "spectrum", "effective_rank")
    rows = sorted((row for row in rows if row.role == "k"), key=lambda row: row.layer)
    [curve] = (series for series in attention.series if series.name == "k")
    assert curve.x == [0, 1, 2] and curve.text == [key(n, "k") for n in range(3)]
    assert curve.y == pytest.approx([row.value for row in rows], rel=1e-4)
    assert curve.chance == pytest.approx([row.chance for row in rows], rel=1e-4)


def test_a_point_lies_outside_its_band_exactly_where_it_is_beyond_chance(profiles):
    result, views = terrain.read(profiles / "base.parquet"), figures("base")["depth"]
    for statistic in ("effective_rank", "alpha"):
        drawn = {
            tensor: (y > (high or np.inf)) - (y < low)
            for panel in views[f"spectrum · {statistic}"]
            for s in panel.series
            for tensor, y, low, high in zip(s.text, s.y, s.low, s.high, strict=True)
        }
        rows = terrain.measured(result, "spectrum", statistic)
        assert drawn == {row.tensor: row.beyond for row in rows if row.layer is not None}


@pytest.mark.parametrize("shape", [(200, 200), (150, 600)])
def test_the_law_is_a_gaussian_matrixs_spectrum(shape):
    sigma = np.linalg.svd(gaussian(*shape), compute_uv=False) / np.sqrt(shape[1])
    assert law(*shape, shape[0]) == pytest.approx(sigma, abs=0.04)


def test_planted_directions_stand_above_the_law():
    weight = gaussian(100, 300) + 0.5 * gaussian(100, 3, seed=1) @ gaussian(3, 300, seed=2)
    [[panel]] = figures(terrain.profile({"x.weight": weight}))["spectra"].values()
    [curve], [reference] = panel.curves, panel.laws
    assert reference.x[:4] == [1, 2, 3, 4]
    ratios = np.divide(curve.y, reference.y)
    assert ratios[:3].min() > 2 and ratios[3:] == pytest.approx(1, abs=0.12)


def test_the_head_map_finds_a_symmetric_head():
    weights = bert_weights()
    weights[key(2, "k")][16:32] = weights[key(2, "q")][16:32]
    result = terrain.profile(weights, heads=4, metrics="qk")
    [panel] = figures(result)["heads"]["qk · symmetry"]
    gaps = np.array(panel.z)
    assert gaps.shape == (4, 3) and np.argwhere(gaps > 0.2).tolist() == [[1, 2]]
    assert panel.values[1][2] == pytest.approx(1) and gaps[1, 2] == pytest.approx(0.5 - 1 / (2 * 64))


def test_the_similarity_matrix_finds_a_shuffled_copy_of_a_distant_layer():
    weights = bert_weights(layers=4)
    weights[key(3, "up")] = weights[key(0, "up")][::-1].copy()
    [panel] = figures(terrain.profile(weights, metrics="sketch"))["similarity"]["MLP up"]
    cosines = np.array(panel.z, float)
    assert np.argwhere(cosines > 0.5).tolist() == [[0, 3], [3, 0]] and cosines[0, 3] > 0.99


def test_a_unet_is_one_path_and_only_layers_of_one_width_are_compared(unet):
    drawn = figures(unet)
    panel = drawn["path"]["qk · positive_fraction"][0]
    assert [(z.name, z.end - z.start) for z in panel.zones] == [("down", 2), ("mid", 1), ("up", 4)]
    [curve] = panel.series
    assert curve.x == list(range(7))
    assert [name.partition("_")[0] for name in curve.text] == ["down"] * 2 + ["mid"] + ["up"] * 4
    [square] = drawn["similarity"]["attention q"]
    assert np.flatnonzero(np.isfinite(square.z[0])).tolist() == [5, 6]


def test_only_related_models_get_a_map_of_the_change(profiles):
    [panel] = figures("base--tuned")["change"]["delta · relative_change"]
    expected = np.zeros((6, 3))
    expected[panel.rows.index("attention v"), 1] = 0.1
    assert np.array(panel.z) == pytest.approx(expected)
    assert "change" not in figures("base--other")


def test_two_changes_from_a_base_are_mapped(tmp_path):
    base, step = bert_weights(), 0.01 * gaussian(64, 64)
    a, b = (base | {key(2, "o"): base[key(2, "o")] + sign * step} for sign in (1, -1))
    folders = [save_bert(tmp_path / name, w) for name, w in (("a", a), ("b", b), ("base", base))]
    result = terrain.compare(*folders[:2], base=folders[2])
    [panel] = figures(result)["change"]["merge · cosine"]
    assert (panel.rows, panel.z) == (["attention o"], [[None, None, pytest.approx(-1)]])


def test_the_zoo_shows_gaps_to_chance(profiles):
    panels = figures("base", "other")["models"]["attention"]
    [panel] = (panel for panel in panels if panel.title == "spectrum · effective_rank")
    for bar in panel.bars:
        frame = terrain.read(profiles / f"{bar.name}.parquet").frame()
        rows = frame.query("kind == 'attention' and metric == 'spectrum' and statistic == 'effective_rank'")
        assert bar.value == pytest.approx((rows.value / rows.chance - 1).mean(), rel=1e-3)
    assert [bar.name for bar in panel.bars] == ["base", "other"]


@pytest.mark.parametrize("layered", [True, False])
def test_a_third_party_metric_shows_even_once_it_is_uninstalled(monkeypatch, layered):
    @terrain.metric("matrix", rows=terrain.Statistic("How many neurons there are"))
    def height(w):
        yield terrain.Value("rows", w.shape[0], 7.0, 1.0)

    with monkeypatch.context() as patch:
        install_metric(patch, "height", height)
        result = terrain.profile(
            bert_weights() if layered else {"x.weight": gaussian(64, 9)}, metrics="height"
        )
    page = write_report(result)
    curve = figures(result)["depth"]["height · rows"][0].series[0]
    assert (curve.y[0], curve.low[0], curve.high[0]) == (64, 3, 11)
    for file in (page, write_report(result, format="md")):
        assert "How many neurons there are" in file.read_text(encoding="utf-8")


def test_heads_at_chance_stay_pale(unet):
    [panel] = figures(unet)["heads"]["qk · symmetry"]
    assert np.nanmax(np.abs(np.array(panel.z, float))) < panel.range[1] / 2


def test_a_mean_over_experts_has_the_band_of_a_mean():
    def expert(layer, number):
        return f"model.layers.{layer}.mlp.experts.{number}"

    weights = {"model.embed_tokens.weight": gaussian(50, 32)}
    for layer in range(2):
        weights |= {f"model.layers.{layer}.self_attn.{r}_proj.weight": gaussian(32, 32) for r in "qkvo"}
        for number, role in product(range(4), ("gate", "up", "down")):
            weights[f"{expert(layer, number)}.{role}_proj.weight"] = gaussian(32, 32, seed=number)
    result = terrain.profile(weights, metrics="spectrum", heads=4)
    row = next(row for row in result.rows("spectrum", "stable_rank") if row.expert is not None)
    charts = report.figures(result)
    [_, mlp] = figures(result)["depth"]["spectrum · stable_rank"]
    assert mlp.series[0].high[0] == pytest.approx(row.chance + 4 * row.chance_sd / 2)
    [spectrum, _] = charts["spectra"].plot("decoder MLP", "up", layer="layer 1, expert 3").data
    assert spectrum.meta["tensor"] == f"{expert(1, 3)}.up_proj.weight"


def test_every_panel_is_a_plotly_figure_with_its_models_name(profiles):
    for results in (["base"], ["base--tuned"], ["base", "other"]):
        for chart in report.figures(*results).values():
            view, panels = next(iter(chart.menu.items()))
            figure = chart.plot(view, panels[-1])
            assert figure.data and figure.layout.title.text.startswith(chart.subject)
            assert figure.layout.title.subtitle.text.endswith(panels[-1])
    with pytest.raises(terrain.TerrainError, match=r"no view 'nothing'\. Choose from: spectrum"):
        report.figures("base")["depth"].plot("nothing")


def test_a_change_in_vectors_alone_is_the_first_view():
    tuned = bert_weights() | {key(1, "o", "bias"): 2 * bert_weights()[key(1, "o", "bias")]}
    views = figures(terrain.compare(bert_weights(), tuned))["change"]
    label, [panel] = next(iter(views.items()))
    assert label == "delta · relative_change, of vectors" and np.nanmax(
        np.array(panel.z, float)
    ) == pytest.approx(1)


def test_a_missing_or_empty_tensor_is_a_marked_gap(tmp_path):
    weights = bert_weights(layers=5) | {key(1, "down"): np.zeros(0, np.float32)}
    del weights[key(3, "down")]
    damaged, sound = (
        save_bert(tmp_path / "damaged", weights),
        save_bert(tmp_path / "sound", bert_weights(layers=5)),
    )
    [_, mlp] = figures(terrain.profile(damaged, metrics="sparsity"))["depth"]["sparsity · absolute"]
    assert [y is None for y in mlp.series[1].y] == [False, True, False, True, False]
    assert [(mark.x, mark.text.split()[3].strip(",")) for mark in mlp.marks] == [(1, "empty"), (3, "missing")]
    [change] = figures(terrain.compare(sound, damaged))["change"]["delta · relative_change"]
    assert [(mark.x, change.rows[mark.y]) for mark in change.marks] == [(1, "MLP down"), (3, "MLP down")]
