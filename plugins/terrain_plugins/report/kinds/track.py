"""The page of a run: curves over the steps, and maps of step by layer, with the findings marked."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

import terrain
from terrain import History, Json, Result, Row, format_number

from ..panels import Heat, Lines, Mark, Series
from ..parts import Figure, Part, Table, View
from ..sections import Finding

Key = tuple[str, str]
Place = tuple[str, str]  # the labels of a stack and of a layer
# The label, the timeline's key, and whether the axis is logarithmic.
CURVES = [
    ("loss", "loss", False),
    ("speed", "speed", True),
    ("distance from the start", "distance", False),
    ("cosine of successive updates", "cosine", False),
    ("largest attention logit scale", "logit_scale", True),
    ("lowest rank, as a share of chance", "least_rank_share", False),
]
# The statistics that are mapped first, and whether on a logarithmic scale.
FIRST_MAPS = {
    ("motion", "speed"): True,
    ("motion", "distance"): False,
    ("motion", "cosine"): False,
    ("health", "rms"): True,
    ("logit_scale", "largest"): True,
    ("spectrum", "effective_rank"): False,
    ("probed_rank", "effective_rank"): False,
}


def page(result: Result) -> Iterator[Part]:
    summary = terrain.summary(result)
    lines, findings = summary["timeline"], summary["findings"]
    yield Figure(
        "timeline",
        "The run over time",
        "Motion is the median over the matrices that move. Dashed is a random walk. A cross marks findings.",
        [View("curves", "Each point is a checkpoint.", list(_curves(lines, findings)))],
    )
    mapped = dict.fromkeys([*FIRST_MAPS, *terrain.headlines(terrain.at_step(result))])
    run = terrain.histories(result, [*mapped, ("motion", "change")])
    # A finding about a gain or a bias is marked at its layer too.
    places = {row.tensor: _place(row) for row in run["motion", "change"].rows}
    yield Figure(
        "steps",
        "Step by layer",
        "A cell is the mean over a layer's matrices, or its largest head. A cross marks findings.",
        [_map_view(run[key], key, findings, places) for key in mapped if key in result.statistics],
    )
    names = ["loss", "speed", "speed_chance", "distance", "distance_chance", "cosine"]
    yield Table(
        "Checkpoints",
        ["checkpoint", "findings", "step", *(name.partition("_")[2] or name for name in names)],
        [
            [
                line["checkpoint"],
                ", ".join(f"{kind} ({count})" for kind, count in line["findings"].items()),
                f"{line['step']:,}",
                *(format_number(line[name]) for name in names),
            ]
            for line in lines
        ],
        words=2,
    )


def _curves(lines: Sequence[Json], findings: Sequence[Finding]) -> Iterator[Lines]:
    steps = [line["step"] for line in lines]
    at_step = defaultdict(list)
    for finding in findings:
        if finding["step"] is not None:
            at_step[finding["step"]].append(finding)
    for title, name, logarithmic in CURVES:
        values = {line["step"]: (line[name] or None) if logarithmic else line[name] for line in lines}
        if any(value is not None for value in values.values()):
            chance = [line[f"{name}_chance"] for line in lines] if f"{name}_chance" in lines[0] else []
            series = Series("this run", steps, list(values.values()), chance=chance)
            marks = [Mark(step, values.get(step), _named(found)) for step, found in at_step.items()]
            yield Lines(title, [series], "step", marks=marks, log_y=logarithmic)


def _named(findings: Sequence[Finding]) -> str:
    more = f", and {len(findings) - 1} more" if len(findings) > 1 else ""
    return f"{findings[0]['kind']} in {findings[0]['tensor']}{more}"


def _map_view(series: History, key: Key, findings: Sequence[Finding], places: Mapping[str, Place]) -> View:
    matrices = [index for index, row in enumerate(series.rows) if len(series.latest.shape(row)) > 1]
    stacks: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index in sorted(matrices, key=lambda index: _depth(series.rows[index])):
        stack, layer = _place(series.rows[index])
        stacks[stack][layer].append(index)
    steps, panels = series.steps.tolist(), []
    for stack, layers in stacks.items():
        cells = defaultdict(list)
        for finding in findings:
            its_stack, layer = places.get(finding["tensor"], (None, ""))
            if its_stack == stack and layer in layers and finding["step"] in steps:
                cells[steps.index(finding["step"]), list(layers).index(layer)].append(finding)
        marks = [Mark(column, row, _named(found)) for (column, row), found in cells.items()]
        panels.append(_map(stack, series, layers, key, marks))
    known = [panel for panel in panels if np.isfinite(np.asarray(panel.z)).any()]
    return View(" ".join(key), series.latest.statistics[key].meaning, known)


def _depth(row: Row) -> tuple[bool, int]:
    return row.layer is None and row.kind != "embedding", -1 if row.layer is None else row.layer


def _place(row: Row) -> Place:
    stack = " ".join(filter(None, [row.component, row.stack])) or "model"
    return stack, row.kind if row.layer is None else str(row.layer)


def _map(stack: str, series: History, layers: dict[str, list[int]], key: Key, marks: list[Mark]) -> Heat:
    parts = [np.ma.masked_invalid(series.values[:, columns]) for columns in layers.values()]
    reduce = np.ma.max if key[0] == "logit_scale" else np.ma.mean
    cells = np.ma.vstack([reduce(part, axis=1) for part in parts])
    logarithmic = FIRST_MAPS.get(key, False)
    if logarithmic:
        cells = np.ma.log10(cells)
    return Heat(
        stack,
        cells.filled(np.nan).tolist(),
        "step",
        "layer",
        f"log₁₀ {key[1]}" if logarithmic else key[1],
        rows=list(layers),
        columns=[f"{step:,}" for step in series.steps],
        range=(float(cells.min()), float(cells.max())) if logarithmic and cells.count() else None,
        marks=marks,
    )
