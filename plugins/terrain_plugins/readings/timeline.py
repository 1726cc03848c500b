"""When and where did a run break? Findings in time, and a line of figures for each step."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from terrain import Conclusions, Finding, History, Json, Result, histories, reading
from terrain_plugins.readings import _growth, _pace
from terrain_plugins.readings._pace import Histories
from terrain_plugins.readings._tensors import Notice

EVENTS = ("jump", "restart", "unread", "standstill")  # these can recur; any other is reported where it starts
# A cause comes before its effects, within a step.
ORDER = ("nonfinite", "restart", "rank collapse", "jump", "runaway logits", "runaway norm")
AS_INITIALISED = ("zero", "duplicated layers", "identical experts", "duplicated neurons", "stray norm")
WATCHED = [
    *(("motion", name) for name in ("change", "speed", "distance", "cosine", "return_ratio")),
    *(("health", name) for name in ("rms", "max_abs", "nonfinite")),
    *((metric, "effective_rank") for metric in ("spectrum", "probed_rank")),
    ("logit_scale", "largest"),
]
Floats = NDArray[np.float64]


@reading
def timeline(result: Result) -> Conclusions | None:
    """Findings in a tracked run. Each rests only on the checkpoints up to its own."""
    if result.metadata.get("command") != "track":
        return None
    conclusions = Conclusions(checked=_looked_at(result))
    run = histories(result, WATCHED)
    with np.errstate(all="ignore"):
        found = _first_of_each(_in_time(result, run))
    for finding in found:
        (conclusions.notices if isinstance(finding, Notice) else conclusions.findings).append(finding)
    ignore = result.metadata.get("ignore", ())
    shown = [
        finding
        for finding in conclusions.findings
        if not any(finding.kind == kind and fnmatchcase(finding.tensor, glob) for kind, glob in ignore)
    ]
    conclusions.remarks = [_answer(result, shown)]
    if result.metadata.get("numbered"):
        conclusions.remarks.append(
            "Not every checkpoint has a step, so they are numbered in the order given."
        )
    conclusions.data = {
        "first_trouble": next((finding.step for finding in shown if finding.step is not None), None),
        "timeline": _lines(result, run, shown),
    }
    return conclusions


def _in_time(result: Result, run: Histories) -> list[Finding]:
    motion = _pace.Motion(run)
    restarts = [*_pace.restarts(motion), *_saved_again(result, motion)]
    returned = {finding.step for finding in restarts}
    jumps, runaways = list(_pace.jumps(motion)), list(_growth.runaway_norms(run["health", "rms"]))
    found = [
        *{finding.step: finding for finding in restarts[::-1]}.values(),
        *_growth.collapsing_ranks(run),
        *(finding for finding in jumps if finding.step not in returned),
        *_growth.runaway_logits(run["logit_scale", "largest"]),
        *runaways,
        *_pace.frozen(motion, [*jumps, *runaways]),
        *_pace.standstills(motion),
        *_of_each_checkpoint(result.metadata["steps"]),
        *_left_out(result),
        *_without_motion(result, run["motion", "change"]),
    ]

    def order(finding: Finding) -> tuple[float, int]:
        step = np.inf if finding.step is None else finding.step
        return step, ORDER.index(finding.kind) if finding.kind in ORDER else len(ORDER)

    return sorted(found, key=order)


def _first_of_each(found: Sequence[Finding]) -> list[Finding]:
    """A NaN spreads to every tensor, so only the first step that has any counts."""
    first_nan = next((finding.step for finding in found if finding.kind == "nonfinite"), None)
    firsts: dict[object, Finding] = {}
    for finding in found:
        if finding.kind != "nonfinite" or finding.step == first_nan:
            when = finding.step if finding.kind in EVENTS else None
            firsts.setdefault((type(finding), finding.kind, finding.tensor, when), finding)
    return list(firsts.values())


def _of_each_checkpoint(steps: Sequence[Json]) -> Iterator[Finding]:
    """What `check` finds. Models start with zeros and copies by design, so at step 0 those are no fault."""
    for step in steps:
        for record in (*step["findings"], *step["mismatches"]):
            if step["step"] or record["kind"] not in AS_INITIALISED:
                yield replace(Finding(**record), step=step["step"])
            elif len(steps) == 1:
                yield replace(Notice(**record), step=0)
        yield from (replace(Notice(**record), step=step["step"]) for record in step["notices"])


def _saved_again(result: Result, motion: _pace.Motion) -> Iterator[Finding]:
    """The first of a stretch of steps that the run has reached twice."""
    steps, measured = result.metadata["steps"], motion.steps.tolist()
    for before, step in pairwise(steps):
        if step["replaces"] and not before["replaces"] and step["step"] in measured:
            changes = np.nan_to_num(motion.values[measured.index(step["step"])]) * motion.matrices
            text = (
                f"the earlier {step['replaces']} was replaced: the run restarted from a checkpoint before it, "
                "or the weights were edited."
            )
            yield Finding("restart", motion.rows[changes.argmax()].tensor, text, step=step["step"])


def _left_out(result: Result) -> Iterator[Finding]:
    for save in result.metadata.get("left_out", ()):
        if save.get("gone"):
            text = "it could not be read, and has since been deleted, so nothing is known of it."
            yield Notice("unread", save["name"], text, step=save["step"])
        elif save["trouble"]:
            text = f"this checkpoint could not be read ({save['trouble']})."
            yield Finding("unread", save["name"], text, step=save["step"])
        else:
            yield Notice(
                "no step", save["name"], "nothing says at which step it was saved, so it is left out."
            )


def _without_motion(result: Result, change: History) -> Iterator[Finding]:
    """A step after the first that was compared with none. Its silence is no evidence."""
    alone = set(change.steps[np.isnan(change.other_steps).all(axis=1)].tolist())
    for before, step in pairwise(result.metadata["steps"]):
        if step["step"] in alone and change.rows and not step["mismatches"]:  # it may have lost every weight
            text = (
                f"{before['name']} and its imprints in .terrain/ are gone, so a jump or restart "
                "here or at the next checkpoint cannot be seen."
            )
            yield Notice("no motion", step["name"], text, step=step["step"])


def _looked_at(result: Result) -> list[str]:
    count, kinds = len(result.metadata["steps"]), result.metadata["only"]
    if not count or result.failures:
        return []
    model = result.metadata["models"][0]
    part = f"the {' and '.join(kinds)} weights" if kinds else "every weight"
    part += f" in layers {model['layers']}" if model.get("layers") else ""
    read = f"Read {part} of {count:,} checkpoint{'s' if count > 1 else ''}, for NaN and other damage"
    if count == 1:
        return [f"{read}. Motion takes two."]
    if count == 2:
        return [f"{read}, and for collapse, runaway growth and frozen layers. Jumps and restarts take three."]
    return [
        f"{read}, collapse, runaway growth and frozen layers; and from the third on for jumps and restarts."
    ]


def _answer(result: Result, findings: Sequence[Finding]) -> str:
    steps = [step["step"] for step in result.metadata["steps"]]
    if not findings:
        span = f"from step {steps[0]:,} to {steps[-1]:,}" if len(steps) > 1 else f"at step {steps[0]:,}"
        return f"Not checked in full {span}." if result.failures else f"No sign of trouble {span}."
    first = findings[0]
    others = len({f.tensor for f in findings if (f.step, f.kind) == (first.step, first.kind)}) - 1
    what = f"{first.kind} in {first.tensor}" + (f" and {others:,} more" if others else "")
    if first.step is None:
        return f"Trouble at an unknown step: {what}."
    before = [step for step in steps if step < first.step]
    when = f"between steps {before[-1]:,} and {first.step:,}" if before else f"by step {first.step:,}"
    return f"Trouble starts {when}: {what}."


def _lines(result: Result, run: Histories, findings: Sequence[Finding]) -> list[Json]:
    """Motion is the median over the matrices that move."""
    figures: dict[str, list[float | None]] = {}
    change = run["motion", "change"]
    matrices = np.array([len(change.latest.shape(row)) > 1 for row in change.rows], bool)
    moving = (change.values > 0) & (matrices if matrices.any() else True)
    # Where nothing moves the speed is zero, and not unknown.
    moving |= ~moving.any(axis=1, keepdims=True)
    for name in ("speed", "distance", "cosine"):
        series = run["motion", name]
        figures[name] = _over_weights(np.where(moving, series.values, np.nan), np.median)
        figures[f"{name}_chance"] = _over_weights(np.where(moving, series.chances, np.nan), np.median)
    figures["logit_scale"] = _over_weights(run["logit_scale", "largest"].values, np.max)
    # The two ranks differ, so one of them makes the whole curve: that which more steps have.
    ranks = (run[metric, "effective_rank"] for metric in ("spectrum", "probed_rank"))
    rank = max(ranks, key=lambda series: np.isfinite(series.values).any(axis=1).sum())
    figures["least_rank_share"] = _over_weights(rank.values / rank.chances, np.min)
    figures["max_abs"] = _over_weights(run["health", "max_abs"].values, np.max)
    figures["nonfinite"] = _over_weights(run["health", "nonfinite"].values, np.sum)
    line_of = {step: line for line, step in enumerate(change.steps.tolist())}
    return [
        {
            "step": step["step"],
            "checkpoint": step["name"],
            "loss": step["loss"],
            "learning_rate": step["learning_rate"],
            **{
                name: cells[line_of[step["step"]]] if step["step"] in line_of else None
                for name, cells in figures.items()
            },
            "findings": dict(Counter(finding.kind for finding in findings if finding.step == step["step"])),
        }
        for step in result.metadata["steps"]
    ]


def _over_weights(values: Floats, reduce: Callable[[Floats], np.floating]) -> list[float | None]:
    known = (line[np.isfinite(line)] for line in values)
    return [float(reduce(line)) if len(line) else None for line in known]
