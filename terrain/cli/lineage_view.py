"""Family trees and merges on a terminal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.tree import Tree

from terrain.aliases import Json
from terrain.cli.screen import console, number, table, text
from terrain.formatting import format_percent
from terrain.results.readings import conclude
from terrain.results.result import Result

_DEEPEST = 8  # a longer chain, such as a run's checkpoints, goes on at the same indent


def print_lineage(result: Result) -> None:
    screen = console()
    for part in _parts(result):
        screen.print(part)


def _parts(result: Result) -> Iterator[RenderableType]:
    found = result.metadata
    yield from (
        text(remark, "" if index else "bold") for index, remark in enumerate(conclude(result).remarks)
    )
    yield from (text(f"{m['name']}: {line}", "yellow") for m in found["models"] for line in m["warnings"])
    edges = found.get("edges", ())
    for family in (family for family in found.get("families", ()) if len(family) > 1):
        yield text("")
        yield from _trees(family, edges)
    if any(edge["directed"] for edge in edges):
        yield text("→ made from the model above it, or from a relative of that one that is not here", "dim")
    if not all(edge["directed"] for edge in edges):
        yield text("~ related, with no evidence of which came first", "dim")
    if any(edge["unexplained"] and edge["weight"] is None for edge in edges):
        yield text("Not in place: moved or replaced. `terrain compare` tells which.", "dim")
    if "related" in found:
        steps = edges[0]["steps"] if edges else {}
        for name, step in steps.items():
            yield text(f"{name}: {step['text']} ({_beside_chance(step)})")
    elif alone := [
        family[0] for family in found.get("families", ()) if len(family) == 1 < len(found["models"])
    ]:
        yield text("")
        yield text(f"No relative found: {', '.join(alone)}")
    if nearest := found.get("nearest_strangers"):
        yield text(f"The strongest sign of a tie between families: {_beside_chance(nearest)}", "dim")
    if "explained" in found and (merge := found["merges"][0])["layers"]:
        yield text("")
        yield _layers(merge)
    if result.path:
        yield text(f"Wrote {result.path}", "dim")


def _beside_chance(evidence: Json) -> str:
    return f"{evidence['statistic']} {number(evidence['value'])}, chance {number(evidence['chance'])}"


def _trees(family: Sequence[str], edges: Sequence[Json]) -> Iterator[Tree]:
    """A merge stands under its main parent."""
    incoming = defaultdict(list)
    for edge in edges:
        incoming[edge["child"]].append(edge)
    nodes: dict[str, tuple[Tree, int]] = {}
    for name in family:
        if not incoming[name]:
            nodes[name] = Tree(text(name, "bold")), 0
            continue
        edge = incoming[name][0]
        node, depth = nodes[edge["parent"]]
        after = f" after {edge['parent']}:" if depth > _DEEPEST else ""
        label = text(f"{'→' if edge['directed'] else '~'} {name}", "bold") + text(
            f" {after} {edge['text']}", "not bold"
        )
        child = node.add(label)
        nodes[name] = (child if depth < _DEEPEST else node), depth + 1
    return (nodes[name][0] for name in family if not incoming[name])


def _layers(merge: Json) -> RenderableType:
    rows = []
    for part in merge["layers"]:
        place = (
            part["component"],
            part["stack"],
            "ends" if part["layer"] is None else part["layer"],
            part["kind"],
        )
        row = [" ".join(str(word) for word in place if word is not None)]
        if merge["method"] == "stack" and (source := part["source"]):
            row += [source["model"] + ("" if source["layer"] is None else f" layer {source['layer']}")]
        elif merge["method"] == "stack":
            row += [", ".join(f"{number(c)} × {name}" for name, c in part["coefficients"].items())]
        else:
            row += map(number, part["coefficients"].values())
        rows.append([*row, format_percent(part["residual"])])
    return table(
        ["", *(["source"] if merge["method"] == "stack" else merge["coefficients"]), "residual"], rows
    )
