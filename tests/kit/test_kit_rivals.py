"""Drafts, broken plugins, and plugins that claim one name or one model."""

import sys
from importlib.metadata import distribution, entry_points
from pathlib import Path

import pytest

import terrain
from support import save_bert
from terrain import registry

ADAPTER = """
from terrain import Preset, adapter

@adapter({types}presets={presets})
def plugin(model):
    for layer in model.layers("mine", "encoder.layer"):
        yield layer["attention"].attention("self.query", "self.key", "self.value", "output.dense")
        yield layer.mlp(up="intermediate.dense", down="output.dense")
    yield model.embedding(token="{token}")
"""


def source(types='"bert", ', presets="{}", token="embeddings.word_embeddings"):
    return ADAPTER.format(types=types, presets=presets, token=token)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays out a package as an installer does, in a folder that only this test has on its path."""
    site, modules = tmp_path / "site", []

    def put(package, group, name, code):
        modules.append(module := f"rival_{package}")
        (info := site / f"{package}-1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[terrain.{group}]\n{name} = {module}:plugin\n")
        (site / f"{module}.py").write_text(code)
        monkeypatch.syspath_prepend(site)
        monkeypatch.setattr(registry, "_installed", entry_points)
        monkeypatch.setattr(registry, "_GROUPS", {})

    yield put
    for module in modules:
        sys.modules.pop(module, None)


@pytest.fixture
def model():
    return save_bert("model")


def chosen(model, **options):
    return list(terrain.inspect(model, **options).layout.adapters)


def broken(command):
    listed = command("list", "--json")
    assert listed.status == 0
    return {(e["kind"], e["name"], e["package"]): e["cause"] for e in listed.json["broken"]}


def test_a_draft_is_used_alone_and_an_edit_is_measured_again(command, model):
    for stack in ("mine", "edited"):
        Path("draft.py").write_text(source().replace('"mine"', repr(stack)))
        run = command("profile", model, "--adapter", "draft.py", "--metrics", "qk", "--out", "r.parquet")
        assert run.status == 0 and set(terrain.read("r.parquet").frame()["stack"]) == {stack}


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("def f(:", "SyntaxError"),
        ("x = 1", "defines no adapter"),
        (source().replace("encoder.layer", "blocks"), "terrain plugin check"),
        (source().replace("layer.mlp", "layer.mpl"), "AttributeError"),
    ],
)
def test_a_faulty_draft_gets_one_line(command, model, code, cause):
    Path("draft.py").write_text(code)
    assert cause in command("inspect", model, "--adapter", "draft.py").complaint


def test_a_draft_that_builds_on_an_installed_adapter_is_checked_alone(command, model):
    Path("draft.py").write_text("from terrain_plugins.adapters.t5 import t5\n" + source())
    checked = command("plugin", "check", "draft.py", "--model", model, "--json")
    assert {outcome["plugin"] for outcome in checked.json} == {"plugin"}


@pytest.mark.parametrize("group", ["adapters", "metrics", "readings", "pages", "commands"])
@pytest.mark.parametrize(
    ("code", "cause"),
    [("import not_there", "not_there"), ("raise SystemExit(1)", "SystemExit"), ("plugin = 1", "not of type")],
)
def test_a_broken_plugin_is_named_and_blocks_nothing(command, install, model, group, code, cause):
    install("bad", group, "faulty", code)
    assert cause in broken(command)[group[:-1], "faulty", "bad"]
    assert "faulty" in command("list").out and "profile" in command("--help").out
    assert command("profile", model, "--only", "embedding").status == 0


def test_list_shows_every_plugin_that_a_package_declares(command):
    listed = command("list", "--json").json
    shown = {(f"terrain.{group}", entry["name"]) for group, entries in listed.items() for entry in entries}
    declared = {(p.group, p.name) for p in distribution(registry.OWN_PACKAGE).entry_points}
    assert declared - shown == {("console_scripts", "terrain")}


def test_a_package_adds_a_page_and_cannot_take_over_a_built_in_one(command, install):
    for package, kind in (("own", "race"), ("rival", "profile")):
        install(package, "pages", kind, "def plugin(result):\n    yield 'The hare lost.'")
    assert list(terrain.page_of("race")(None)) == ["The hare lost."] and terrain.page_of("walk") is None
    assert terrain.page_of("profile").__module__ == "terrain_plugins.report.kinds.profile"
    assert "keeps this name" in broken(command)["page", "profile", "rival"]


def test_asking_for_a_broken_plugin_gives_its_cause(command, install, model):
    install("bad", "metrics", "faulty", "import not_there")
    assert "not_there" in command("profile", model, "--metrics", "faulty").complaint
    checked = command("plugin", "check", "bad", "--json")
    assert checked.status == 1 and [outcome["check"] for outcome in checked.json] == ["loads"]


def test_an_adapter_that_raises_is_named_and_the_rest_is_measured(command, install, model):
    install("bad", "adapters", "faulty", source().replace("layer.mlp", "layer.mpl"))
    run = command("profile", model, "--metrics", "qk", "--out", "r.parquet")
    assert run.status == 3 and "adapter faulty" in run.err and len(terrain.read("r.parquet").frame())


def test_a_built_in_plugin_keeps_its_name(command, install, model):
    install("one", "adapters", "bert", source())
    assert "rename" in broken(command)["adapter", "bert", "one"]
    assert terrain.inspect(model).layout.adapters["bert"].startswith(registry.OWN_PACKAGE)


def test_two_packages_that_claim_a_name_both_lose_it(command, install, model):
    install("one", "adapters", "mine", source())
    install("two", "adapters", "mine", source())
    assert "one and two claim" in broken(command)["adapter", "mine", "two"]
    assert "one and two claim" in command("inspect", model, "--adapter", "mine").complaint
    assert chosen(model) == ["bert"]


def test_shadowed_commands_and_presets_are_named(command, install):
    install("one", "commands", "inspect", "import click\nplugin = click.Command('inspect')")
    install("two", "adapters", "mine", source(presets='{"t5-small": Preset("some/other")}'))
    assert {key[:2] for key in broken(command)} >= {("command", "inspect"), ("preset", "t5-small")}
    assert [preset["name"] for preset in command("list", "--json").json["presets"]].count("t5-small") == 1


@pytest.mark.parametrize(
    ("options", "winner"), [({}, "mine"), ({"types": ""}, "bert"), ({"token": "absent"}, "bert")]
)
def test_an_outside_adapter_wins_if_it_declares_the_type_and_explains_as_much(
    install, model, options, winner
):
    install("one", "adapters", "mine", source(**options))
    assert chosen(model) == [winner]


def test_two_outside_adapters_that_tie_ask_for_a_choice(command, install, model):
    install("one", "adapters", "first", source())
    install("two", "adapters", "second", source())
    assert "first and second claim this model alike" in command("inspect", model).complaint
    assert chosen(model, adapter="second") == ["second"]


def test_a_callable_object_can_be_an_adapter(install, model):
    wrap = "\nclass Call:\n    __call__ = staticmethod(plugin.function)\nplugin = adapter('bert')(Call())"
    install("one", "adapters", "mine", source() + wrap)
    assert chosen(model) == ["mine"]
