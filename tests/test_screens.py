"""A summary answers first, explains its columns, and fits 80 columns."""

import re
from statistics import median

import pytest

import terrain
from support import bert_weights, gaussian, key, save, save_bert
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
