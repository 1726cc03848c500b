"""A plugin's own kind of result gets a page, and can spoil no other."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import terrain
from terrain_plugins import report
from terrain_plugins.report import Branch, Figure, Heat, Lines, Mark, Series, Table, Tree, View


@pytest.fixture
def install(monkeypatch):
    """Stores a result of the kind `race`, and registers a page for it."""
    installed = terrain.page_of

    def register(page):
        monkeypatch.setattr(terrain, "page_of", lambda kind: page if kind == "race" else installed(kind))

    terrain.write_results([{"value": 2.5}], "race.parquet", {"command": "race", "title": "The race"})
    return register


def one_figure(panel):
    return Figure("laps", "Laps", "How to read it.", [View("only", "", [panel]), View("empty", "", [])])


def test_a_page_yields_sentences_tables_and_figures(install):
    def page(result):
        yield "The hare lost."
        yield Table("Times", ["runner", "hours"], [["tortoise", str(result.table["value"][0])]])
        yield one_figure(
            Lines(
                "pace",
                [Series("hare", np.arange(3), np.array([9, np.nan, 1]))],
                marks=[Mark(1, None, "asleep")],
            )
        )

    install(page)
    markdown = report.write_report("race.parquet", format="md").read_text(encoding="utf-8")
    assert markdown.startswith("# The race\n\n**The hare lost.**") and "| tortoise | 2.5 |" in markdown
    chart = report.figures("race.parquet")["laps"]
    curve, cross = chart.plot().data
    assert chart.menu == {"only": ["pace"]} and curve.y == (9, None, 1) and cross.text == ("asleep",)


def test_a_tree_puts_each_branch_under_its_parent(install):
    branches = [
        Branch("b1", "b"),
        Branch("a", "<root>"),
        Branch("b", "<root>", "tuned", True),
        Branch("<root>"),
    ]
    install(lambda result: [one_figure(Tree("family", branches))])
    layout = report.figures("race.parquet")["laps"].plot().layout
    names = [note for note in layout.annotations if note.font.size == 14]
    assert [note.text for note in names] == ["&lt;root&gt;", "a", "b", "b1"]
    assert names[0].xshift < names[1].xshift == names[2].xshift < names[3].xshift
    assert [edge.line.dash for edge in layout.shapes] == ["dot", "solid", "dot"]


def test_the_manuals_examples_run(install):
    top = Path(__file__).parents[2]
    shutil.copytree(top / "profiles", "profiles")
    manual, names = (top / "docs" / "reports.md").read_text(encoding="utf-8"), {}
    for example in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(example, names)
    install(names["page"])
    assert names["path"].is_file() and report.figures("race.parquet")["laps"].plot().data[0].y == (2.5,)


def fails(result):
    raise OSError(f"cannot open '{Path.home()}/my models/x.bin'")


@pytest.mark.parametrize(
    ("page", "words"),
    [
        (None, "No plugin draws results of `race`"),
        (fails, "OSError: cannot open '…/x.bin'"),
        (lambda result: [one_figure(Heat("map", [["text"]]))], "TypeError"),
        (lambda result: [one_figure(Tree("orphan", [Branch("a", "gone")]))], "parent is not in the tree"),
        (lambda result: [42], "not whole"),
    ],
)
def test_an_unknown_or_faulty_kind_spoils_only_its_own_tab(command, install, profiles, page, words):
    if page:
        install(page)
    outcome = command("report", "base--tuned", "race.parquet", "--out", "both.html")
    assert outcome.status == 0 and outcome.err.startswith("The race: ") and words in outcome.err
    html = Path("both.html").read_text(encoding="utf-8")
    assert html.count("<figure") == 2 and str(Path.home()) + "/my" not in html
    with pytest.raises(terrain.TerrainError, match="The race"):
        report.figures("race.parquet")


def test_many_findings_do_not_bury_the_figures():
    weights = {f"x.{n}.weight": np.full((4, 4), np.nan) for n in range(30)} | {"y.weight": np.zeros((4, 4))}
    page = report.write_report(terrain.profile(weights, metrics="health"), out="many.md").read_text()
    first, last = page.split("Findings: the full list")
    named = [len(set(re.findall(r"\| nonfinite \| (x\.\d+)", part))) for part in (first, last)]
    assert named == [6, 30] and "| zero | y.weight" in first and "Beside chance" in first
