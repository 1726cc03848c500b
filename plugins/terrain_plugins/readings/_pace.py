"""Findings in how weights move: a jump, a restart, and a weight that stands still."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from terrain import Finding, History, Row, format_number
from terrain_plugins.readings._tensors import SMALLEST_SIDE, Notice, Tensors

JUMP = 3  # times the recent pace
VECTOR_JUMP = 10  # the same for a gain or a bias, whose pace is less steady
RECORD = 1.5  # times the fastest pace so far, to which a cyclic schedule returns
RECENT = 2  # intervals
# Over a longer gap a weight moves at most in proportion. Over a shorter one, noise hardly shrinks.
GAP_POWERS = np.array([[1], [0.25]])
RETURN = 0.75  # of the distance to the checkpoint before; a run that goes on has more than 1
AT_REST = 1e-9  # relative to the weight; imprints that two devices made of one weight may differ by less
CREEP = 1e-3  # of the neighbours' change, as weight decay alone gives
IDLE_START = 50  # steps at the start of a live run, of which a loss scaler may skip every one

Floats = NDArray[np.float64]
Histories = Mapping[tuple[str, str], History]


class Motion:
    """The rms change of each trained tensor over each interval between checkpoints."""

    def __init__(self, run: Histories) -> None:
        self.run, self.change = run, run["motion", "change"]
        self.steps, self.rows, self.tensors = self.change.steps, self.change.rows, Tensors(self.change.latest)
        self.gaps = self.steps[:, None] - self.change.other_steps
        relative = run["motion", "speed"].values * self.gaps
        self.values = np.where(relative < AT_REST, 0, self.change.values)
        self.trained = np.array([not self.tensors.is_statistic(row) for row in self.rows], bool)
        self.matrices = self.trained & np.array([self.tensors.is_matrix(row) for row in self.rows], bool)

    def since(self, line: int, column: int) -> int:
        """The step at which an interval starts."""
        return int(self.change.other_steps[line, column])

    def usual(self, values: Floats) -> float:
        """The median over the matrices that move, or over all tensors if no matrix does."""
        moving = self.trained & (values > 0)
        chosen = values[moving & self.matrices] if (moving & self.matrices).any() else values[moving]
        return float(np.median(chosen)) if len(chosen) else 0.0


class _Pace:
    """How far each tensor's earlier changes say that it may move next."""

    def __init__(self, count: int) -> None:
        # Of its latest changes, the newest first: their sizes, their numbers of steps, and their middle steps.
        self.recent = np.full((3, RECENT, count), np.nan)
        self.records = np.full((len(GAP_POWERS), count), np.nan)

    def add(self, change: Floats, gaps: Floats, middles: Floats) -> None:
        """A change that is NaN does not count."""
        newest = np.array([change, gaps, middles])[:, None]
        shifted = np.concatenate([newest, self.recent[:, :-1]], axis=1)
        self.recent = np.where(np.isfinite(change), shifted, self.recent)
        self.records = np.fmax(self.records, change / gaps**GAP_POWERS)

    def allowed(self, gaps: Floats) -> Floats:
        """Over so many steps, going by each of the recent changes."""
        changes, their_gaps, _ = self.recent
        return changes * ((gaps / their_gaps) ** GAP_POWERS[:, None]).max(axis=0)

    def warming(self, gaps: Floats, middles: Floats) -> Floats:
        """Going by the last change, under a warm-up: the rate grows in proportion to the step."""
        *_, their_middles = self.recent
        return self.allowed(gaps)[0] * middles / their_middles[0]

    def record(self, gaps: Floats) -> Floats:
        """Going by the fastest change so far."""
        return (self.records * gaps**GAP_POWERS).max(axis=0)


def jumps(motion: Motion) -> Iterator[Finding]:
    """Only the first of consecutive ones is reported, and none counts towards the pace."""
    sizes = np.array([np.prod(motion.change.latest.shape(row)) for row in motion.rows])
    pace, before = _Pace(len(motion.rows)), np.zeros(len(motion.rows), bool)
    limits = np.where(motion.matrices, JUMP, VECTOR_JUMP)
    for now, step in enumerate(motion.steps):
        change, gaps = motion.values[now], motion.gaps[now]
        middles, allowed = step - gaps / 2, pace.allowed(gaps)
        recent = np.fmax.reduce([*allowed, pace.warming(gaps, middles)])
        fast = (change > limits * recent) & (change > RECORD * pace.record(gaps)) & (recent > 0)
        # A tensor that hardly moved may catch up with the others, as it does on leaving a plateau.
        fast &= motion.trained & (sizes >= SMALLEST_SIDE) & (change > RECORD * motion.usual(recent))
        fast &= now >= 2
        ratios = change / allowed[0]
        for index in sorted(
            np.flatnonzero(fast & ~before).tolist(), key=lambda i: (not motion.matrices[i], -ratios[i])
        ):
            since, ratio = motion.since(now, index), format_number(ratios[index])
            text = f"since step {since:,} it moved {ratio} times as far as its pace explains."
            yield Finding("jump", motion.rows[index].tensor, text, step=int(step))
        pace.add(np.where(fast, np.nan, change), gaps, middles)
        before = fast


def restarts(motion: Motion) -> Iterator[Finding]:
    """Most matrices are nearer to an older checkpoint than to the one before."""
    ratio = motion.run["motion", "return_ratio"]
    for now, step in enumerate(motion.steps):
        known = np.flatnonzero(motion.matrices & (motion.values[now] > 0) & np.isfinite(ratio.values[now]))
        back = known[ratio.values[now, known] < RETURN]
        if 2 * len(back) > len(known):
            steps, counts = np.unique(ratio.other_steps[now, back], return_counts=True)
            nearest = back[ratio.values[now, back].argmin()]
            older = int(steps[counts.argmax()])
            text = (
                f"{len(back)} of {len(known)} matrices are nearer to step {older:,} than to "
                f"step {motion.since(now, nearest):,}: the run went back to earlier weights."
            )
            yield Finding("restart", motion.rows[nearest].tensor, text, step=int(step))


def standstills(motion: Motion) -> Iterator[Finding]:
    """Intervals in which nothing moved, as when the rate has decayed to zero, and a run that never moved."""
    distance = motion.run["motion", "distance"].values
    away = (((distance > AT_REST) | (motion.values > 0)) & motion.trained).any(axis=1)
    live = motion.change.latest.metadata["steps"][0]["origin"] == "memory"
    for now, step in enumerate(motion.steps):
        change = motion.values[now]
        if len(known := np.flatnonzero(motion.trained & np.isfinite(change))) and not change[known].any():
            if now >= 2 and not away[: now + 1].any() and not (live and step < IDLE_START):
                text = f"no weight has moved since the first checkpoint, at step {motion.steps[0]:,}."
                yield Finding("frozen", "the model", text, step=int(step))
            else:
                text = f"no weight has changed since step {motion.since(now, int(known[0])):,}."
                yield Notice("standstill", "the model", text, step=int(step))


def frozen(motion: Motion, too_fast: Sequence[Finding]) -> Iterator[Finding]:
    """Matrices only: in a 16-bit type, a small update leaves a norm's gain as it was."""
    tensors, rows, sound = motion.tensors, motion.rows, _without(motion, too_fast)
    creeping = motion.values < CREEP * _beside(sound, rows)
    stacks = defaultdict(list)
    for index in np.flatnonzero(motion.matrices):
        if tensors.is_layer(rows[index]) or tensors.is_table(rows[index]):
            stacks[rows[index].component, rows[index].stack].append(index)
    layered = any(row.layer is not None for row in rows)
    for (now, step), members in product(enumerate(motion.steps), stacks.values()):
        change = motion.values[now]
        if not change[members].any() and (change > 0).any():
            text = f"its whole stack has stood still since step {motion.since(now, members[0]):,}."
            yield Notice("frozen", rows[members[0]].tensor, text, step=int(step))
        suspects = np.array(members)[(change[members] == 0) | creeping[now, members]]
        if not len(suspects):
            continue
        moving_roles = {(rows[index].kind, rows[index].role) for index in members if change[index] > 0}
        most_move = 2 * np.count_nonzero(change[members] > 0) >= len(members)
        for index in suspects:
            row = rows[index]
            if change[index] == 0 and (most_move or (row.kind, row.role) in moving_roles):
                how = "has not moved"
            elif creeping[now, index]:
                how = "has next to no motion"
            else:
                continue
            text = f"it {how} since step {motion.since(now, index):,}, while its neighbours move."
            # A head or a pooler that the loss does not reach stands still in a healthy run.
            spare = layered and row.layer is None and row.kind != "embedding"
            yield (Notice if spare else Finding)("frozen", row.tensor, text, step=int(step))


def _without(motion: Motion, too_fast: Sequence[Finding]) -> Floats:
    """The changes, less those of a jump and those since a runaway: beside them, any weight seems to creep."""
    changes, names = motion.values.copy(), np.array([row.tensor for row in motion.rows])
    for finding in too_fast:
        step = finding.step or 0
        when = motion.steps == step if finding.kind == "jump" else motion.steps >= step
        changes[np.ix_(when, names == finding.tensor)] = np.nan
    return changes


def _beside(changes: Floats, rows: Sequence[Row]) -> Floats:
    """For each cell, the larger change of the same role in the two adjacent layers; or else zero."""
    columns, beside = {row.address: index for index, row in enumerate(rows)}, np.zeros_like(changes)
    for (index, row), offset in product(enumerate(rows), (-1, 1)):
        if row.layer is not None and (other := row.address._replace(layer=row.layer + offset)) in columns:
            beside[:, index] = np.fmax(beside[:, index], changes[:, columns[other]])
    return beside
