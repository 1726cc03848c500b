"""Is anything broken? Each check names a tensor, and says what is wrong with it."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median_low

from terrain import Conclusions, Finding, Result, Row, grouped, measured, reading

FLOAT16_MAX = 65504
COLLAPSE = 0.1  # of the effective rank that chance gives
SMALLEST_SIDE = 16  # for a rank to collapse
JUMP = 3  # times the neighbours' scale
STEPS = 8  # times the usual change from one layer to the next


@reading
def findings(result: Result) -> Conclusions | None:
    """Signs of damage in a profile."""
    if result.metadata.get("command") != "profile":
        return None
    checks = [extreme_values]
    if not result.metadata["models"][0]["update"]:  # a LoRA has low rank and idle rows by design
        checks += [dead_units, duplicated_neurons, duplicated_layers, collapsed_ranks, stray_layers]
    return Conclusions(findings=[finding for check in checks for finding in check(result)])


def extreme_values(result: Result) -> Iterator[Finding]:
    for row in measured(result, "health", "nonfinite"):
        if row.value:
            text = f"NaN or infinity stands for {row.value:,.0f} of its values, and spreads to every output."
            yield Finding("nonfinite", row.tensor, text)
    for row in measured(result, "health", "max_abs"):
        if (row.value or 0) > FLOAT16_MAX:
            text = (
                f"its largest value, {row.value:.3g}, overflows float16: a half-precision copy would break."
            )
            yield Finding("fp16 overflow", row.tensor, text)


def dead_units(result: Result) -> Iterator[Finding]:
    """Whole heads first, and then the neurons that those do not explain. O has its heads in columns."""
    sizes = head_sizes(result)
    for statistic in ("dead_rows", "dead_columns"):
        for row in measured(result, "dead_neurons", statistic):
            if not row.value or not has_neurons(result, row):
                continue
            dead = [int(index) for index in result.values(row)]
            size = (
                sizes.get(row.address._replace(role=""))
                if (row.role == "o") == (statistic != "dead_rows")
                else None
            )
            heads = (
                [head for head, n in Counter(index // size for index in dead).items() if n == size]
                if size
                else []
            )
            if heads:
                text = f"next to no weight for {listed('head', heads)}, so attention there adds nothing."
                yield Finding("dead heads", row.tensor, text)
            if statistic == "dead_rows" and (dead := [i for i in dead if not size or i // size not in heads]):
                text = f"next to no weight for {listed('neuron', dead)}, whose output ignores the input."
                yield Finding("dead neurons", row.tensor, text)


def head_sizes(result: Result) -> dict[object, int]:
    """By block, from the rows that `qk` has for each head."""
    heads = grouped(result.rows("qk", "effective_rank"), lambda row: row.address._replace(role=""))
    return {
        at: result.shape(rows[0])[0] // len(rows) for at, rows in heads.items() if rows[0].head is not None
    }


def duplicated_neurons(result: Result) -> Iterator[Finding]:
    dead = {row.address: row for row in measured(result, "dead_neurons", "dead_rows")}
    for row in measured(result, "health", "duplicate_rows"):
        if row.value and has_neurons(result, row) and math.prod(result.shape(row)[1:]) >= SMALLEST_SIDE:
            zeros = set(result.values(dead[row.address]) if row.address in dead else ())
            if copies := [int(index) for index in result.values(row) if index not in zeros]:
                text = f"an earlier neuron is repeated by {listed('neuron', copies)}, adding nothing new."
                yield Finding("duplicated neurons", row.tensor, text)


def duplicated_layers(result: Result) -> Iterator[Finding]:
    """Equal sketches mean equal Gram matrices: the same weights, in some order and at some scale."""
    first: dict[object, Row] = {}
    copies = defaultdict(list)
    for row in result.rows("sketch", "gram"):
        if len(values := result.array(row)) and min(result.shape(row)[:2]) >= SMALLEST_SIDE:
            sketch = hashlib.sha256(values.data).digest()
            original = first.setdefault((row.component, row.kind, row.role, row.expert, sketch), row)
            if original is not row:
                copies[row.component, row.stack, row.layer, original.stack, original.layer].append(
                    (row, original)
                )
    for (row, original), *others in copies.values():
        more = f", and {len(others)} more of this layer's matrices are copies too" if others else ""
        yield Finding("duplicated layers", row.tensor, f"it is a copy of {original.tensor}{more}.")


def collapsed_ranks(result: Result) -> Iterator[Finding]:
    ranks = {row.address: row.value for row in measured(result, "spectrum", "rank")}
    for row in measured(result, "spectrum", "effective_rank"):
        used, chance = row.value or 0, row.chance or 0
        if (
            has_neurons(result, row)
            and chance >= SMALLEST_SIDE
            and min(used, ranks[row.address] or 0) < COLLAPSE * chance
        ):
            text = (
                f"its effective rank is {used:.3g} where chance gives {chance:.3g}, "
                "so it passes on only a sliver of its input."
            )
            yield Finding("rank collapse", row.tensor, text)


def stray_layers(result: Result) -> Iterator[Finding]:
    """A scale that jumps away from both neighbours and back. The ends of a stack often differ by design."""
    rows = (r for r in measured(result, "spectrum", "frobenius_norm") if r.value and r.layer is not None)
    for series in grouped(rows, lambda row: row.address._replace(layer=None)).values():
        series.sort(key=lambda row: row.layer or 0)
        if len(series) < 4 or not has_neurons(result, series[0]):
            continue
        scales = [math.log((row.value or 1) / math.sqrt(math.prod(result.shape(row)))) for row in series]
        usual = median_low(abs(b - a) for a, b in pairwise(scales))
        for index, row in enumerate(series):
            near = sorted(range(len(series)), key=lambda other: abs(other - index))[1:3]
            gaps = [scales[index] - scales[other] for other in near]
            gap = min(gaps, key=abs)
            end = index in (0, len(series) - 1)
            if gaps[0] * gaps[1] > 0 and abs(gap) > max(math.log(JUMP) * (2 if end else 1), STEPS * usual):
                size = f"{math.exp(abs(gap)):.3g} times {'larger' if gap > 0 else 'smaller'}"
                text = f"its weights are {size} than in the layers beside it, as after a bad merge or update."
                yield Finding("stray layer", row.tensor, text)


def has_neurons(result: Result, row: Row) -> bool:
    """Unused tokens and positions are normal in an embedding table, and so is a mask token of zeros."""
    return row.kind != "embedding" and result.shape(row)[0] > 1


def listed(noun: str, indices: Sequence[int]) -> str:
    if len(indices) == 1:
        return f"{noun} {indices[0]}"
    return f"{len(indices)} {noun}s ({', '.join(map(str, indices[:4]))}{', …' if indices[4:] else ''})"
