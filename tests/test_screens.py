"""A summary answers first, explains its columns, and fits 80 columns."""

import re
from statistics import median

import pytest

import terrain
from support import bert_weights, gaussian, key, save, save_bert
from terrain.cli.screen import model_line
from terrain.cli.summary_view import mean_cell
from terrain.measure import Metric
from terrain.registry import plugins


def test_a_profile_opens_with_what_is_wrong_and_what_is_unusual(command):
    weights = bert_weights(layers=8)
    ordinary = command("profile", save_bert("ordinary", weights), "--metrics", "spectrum,health").out
    assert re.match(r"ordinary .*\n(.+\n)?No findings\.(.+\n){1,2}Nothing is unusual", ordinary)
    weights[key(4, "v")] = 0.01 * gaussian(64, 20) @ gaussian(20, 64, seed=1)
    summary = command("profile", save_bert("odd", weights), "--metrics", "spectrum,health", "--json").json
    [unusual] = summary["unusual"]
    assert unusual["tensor"] == key(4, "v") and not summary["findings"]
    assert "encoder 4 attention v" in summary["remarks"][0] and "chance" in summary["remarks"][0]


def test_several_profiles_end_with_what_departs_from_the_other_models(command):
    odd = bert_weights(seed=3)
    odd |= {key(n, "v"): 0.01 * gaussian(64, 20, seed=n) @ gaussian(20, 64, seed=9 + n) for n in range(3)}
    alike = [save_bert(f"alike-{seed}", bert_weights(seed=seed)) for seed in range(3)]
    arguments = ["--metrics", "spectrum", *alike[:2]]
    assert "Among" not in command("profile", *arguments).out
    assert "None stands apart" in command("profile", *arguments, alike[2]).out
    screen = command("profile", *arguments, save_bert("odd", odd)).out
    assert re.search(r"Among these 3 models\nodd: \S+ of attention v is \S+ / \S+, and", screen)
    assert max(map(len, screen.splitlines())) <= 80
    first, second, third = (s["unlike_others"] for s in command("profile", *arguments, "odd", "--json").json)
    assert not first and not second and {each["place"] for each in third} == {"attention v"}
    [rank] = (each for each in third if each["statistic"] == "effective_rank")
    assert rank["value"] < 20 < rank["others"] < rank["chance"]


def test_noise_has_the_alpha_of_chance(command):
    layers = {f"x.{n}.weight": gaussian(150, 100, seed=n) for n in range(60)}
    result = terrain.profile(layers, metrics="spectrum")
    [alpha] = (s for s in terrain.summary(result)["statistics"] if s["statistic"] == "alpha")
    assert alpha["value"] == median(row.value for row in result.rows("spectrum", "alpha"))
    assert alpha["value"] == pytest.approx(alpha["chance"], rel=0.2)


@pytest.mark.parametrize(("value", "chance"), [(0.0004, 0), (0.5004, 0.5), (1e-14, 0), (0.50000001, 0.5)])
def test_equal_figures_are_never_shown_as_beyond_chance(value, chance):
    @terrain.metric("matrix", x=terrain.Statistic("", least_effect=0))
    def barely(w):
        yield terrain.Value("x", value, chance, 0)

    result = terrain.profile({"x.weight": gaussian(4, 4)}, metrics=[barely])
    cell = mean_cell(result.rows("barely", "x"), result.statistics["barely", "x"]).plain
    shown = re.findall(r"[\d.e-]+", cell)
    assert ("↑" in cell) == (shown[0] != shown[1]) == (value - chance > 1e-4)


def test_every_screen_fits_with_long_names_and_many_models(command):
    stem = "a-model-whose-name-says-everything-about-its-training-run-and-its-data"
    long_key = "a_module_with_a_long_name." * 4 + "weight"
    models = [
        save_bert(f"{stem}-{n}", bert_weights(layers=1, width=16, seed=n) | {long_key: 0 * gaussian(16, 16)})
        for n in range(9)
    ]
    unmatched = save(f"{stem}-plain", {long_key: gaussian(16, 16)})
    runs = [
        *(["profile", model] for model in (models[0], unmatched)),
        ["profile", models[0], "--show", "alpha,cv,rank,outliers,absolute"],
        ["compare", *models[:2]],
        ["compare", *models[:3]],
        ["compare", *models, "--metrics", "delta"],
        ["check", *models[:2]],
        ["inspect", models[0], "--all"],
        ["list"],
        ["explain", "spectrum"],
        ["profile", "--help"],
    ]
    for arguments in runs:
        lines = command(*arguments).out.splitlines()
        assert lines and max(map(len, lines)) <= 80, arguments


def test_every_statistic_is_explained_from_its_declaration(command):
    for name, plugin in plugins(Metric).working.items():
        shown = " ".join(command("explain", name).out.split())
        assert all(statistic.meaning in shown for statistic in plugin.value.statistics.values())
    assert "medians" in command("explain", "spectrum.alpha").out
    assert "Did you mean effective_rank" in command("explain", "efective_rank").complaint


def test_a_layer_without_a_value_keeps_its_place_in_the_trend(command):
    weights = bert_weights(layers=5)
    weights[key(1, "v")][:] = 0
    screen = command("profile", save_bert("m", weights), "--metrics", "spectrum").out
    assert re.search(r"attn v .* [▁-█]·[▁-█]{3} ", screen) and re.search(r"attn q .* [▁-█]{5} ", screen)


def test_findings_from_some_metrics_do_not_pass_for_a_whole_check(command):
    weights = bert_weights(layers=6)
    weights[key(3, "down")] *= 100
    model = save_bert("m", weights)
    partial = command("profile", model, "--metrics", "spectrum").out
    assert "1 finding" in partial and "Not checked in full" in partial
    whole = command("check", model).out
    assert "Not checked" not in whole and re.search(r"^! \S+ .*\n  \S", whole, re.MULTILINE)


def test_relatives_show_where_they_differ(command):
    base = bert_weights()
    tuned = base | {key(1, "q"): base[key(1, "q")] + 2e-4 * gaussian(64, 64, seed=77)}
    screen = command("compare", save_bert("base", base), save_bert("tuned", tuned)).out
    assert re.search(r"depth\n +relative_change", screen) and re.search(r"attn q .*↓ ▁█▁", screen)


@pytest.mark.parametrize(
    ("shared", "answer"),
    [(1, "point the same way"), (-1, "pull against each other"), (0, "are mostly independent")],
)
def test_a_comparison_with_a_base_says_whether_the_changes_conflict(command, shared, answer):
    base = bert_weights()
    one, other = (
        {name: 1e-3 * gaussian(*w.shape, seed=[seed, n]) for n, (name, w) in enumerate(base.items())}
        for seed in (1, 2)
    )
    a = save_bert("a", {name: base[name] + one[name] for name in base})
    b = save_bert("b", {name: base[name] + shared * one[name] + other[name] for name in base})
    screen = command("compare", a, b, "--base", save_bert("base", base), "--metrics", "merge").out
    assert f"Their changes from the base {answer}:" in screen
    assert ("worst conflict" in " ".join(screen.split())) == (shared < 0)


@pytest.mark.parametrize("folder", ["a#b+c@d", "a+b#c", "a#b#c+d"])
def test_a_folder_may_have_the_signs_of_a_model_name(command, folder):
    assert "No findings" in command("check", save_bert(folder, bert_weights(layers=1))).out


def test_scales_that_were_applied_are_not_called_skipped():
    weight = gaussian(32, 32)
    stored = {"x.weight_v": weight, "x.weight_g": (weight**2).sum(1, keepdims=True) ** 0.5}
    model = terrain.inspect(save("m", stored))
    assert model.layout.skipped and "skipped" not in model_line(model.record()).plain
