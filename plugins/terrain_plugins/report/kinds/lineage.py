"""The page of a lineage: each family's tree, and the coefficients of its merges."""

from collections.abc import Iterator

from terrain import Json, Result, format_number, format_percent
from terrain_plugins.report import Bar, Bars, Branch, Figure, Lines, Part, Series, Table, Tree, View


def page(result: Result) -> Iterator[Part]:
    found = result.metadata
    edges = found.get("edges", ())
    main = {edge["child"]: edge for edge in reversed(edges)}  # a merge stands under its main parent
    views = []
    for family in (family for family in found.get("families", ()) if len(family) > 1):
        branches = [
            Branch(name, edge["parent"], edge["text"], edge["directed"])
            if (edge := main.get(name))
            else Branch(name)
            for name in family
        ]
        title = f"The family of {family[0]}"
        views.append(View(family[0], f"{len(family)} models.", [Tree(title, branches)]))
    if views:
        reading = "Each model hangs from its nearest relative. An arrow shows which came first."
        reading += " On a dotted line nothing does, so the lower model may be the older."
        yield Figure("trees", "Family trees", reading, views)
        rows = [
            [
                edge["parent"],
                edge["child"] + ("" if edge["directed"] else " (or the reverse)"),
                name,
                step["text"],
                step["statistic"],
                *map(format_number, (step["value"], step["chance"])),
            ]
            for edge in edges
            for name, step in edge["steps"].items()
        ]
        yield Table("Steps", ["from", "to", "step", "what", "evidence", "value", "chance"], rows, words=5)
    if alone := [family for family in found.get("families", ()) if len(family) == 1]:
        yield Table("No relative found", ["model"], alone)
    if found["merges"]:
        yield Figure("merges", "Merges", "The weight of each parent.", [*map(_merge, found["merges"])])


def _merge(merge: Json) -> View:
    caption = f"The residual is {format_percent(merge['residual'])}."
    caption += "" if merge["explained"] else " These models do not explain it."
    groups: dict[str, list[Json]] = {}
    for part in merge["layers"]:
        if part["layer"] is not None:
            title = " ".join(filter(None, [part["component"], part["stack"], part["kind"]]))
            groups.setdefault(title, []).append(part)
    panels: list[Bars | Lines] = [
        Bars("Over all layers", [Bar(*entry) for entry in merge["coefficients"].items()])
    ]
    for title, parts in groups.items():
        layers = [part["layer"] for part in parts]
        series = [
            Series(name, layers, [p["coefficients"][name] for p in parts]) for name in merge["coefficients"]
        ]
        panels.append(Lines(title, series, "layer", "coefficient"))
    return View(merge["model"], caption, panels)
