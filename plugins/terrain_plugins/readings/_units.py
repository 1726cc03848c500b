"""Neurons, heads, experts and layers that are dead, or copies of others."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

from terrain import Finding, Row, grouped, measured
from terrain_plugins.readings._tensors import BLOCK_ROLES, SMALLEST_SIDE, Notice, Tensors, listed

COLLAPSE = 0.1  # of the effective rank that chance gives
REPEATED = 0.45  # of a table, which may be padded
FILLED = 0.9  # of a table, if they repeat one row
FEW_LEVELS = 1.5  # a matrix whose peak is lower holds little but signs, and shares its moments with any other


def dead_units(tensors: Tensors) -> Iterator[Finding]:
    """Whole heads first, and then the neurons that those do not explain. O has its heads in columns."""
    sizes = _head_sizes(tensors)
    for side in ("rows", "columns"):
        for row in _idle(tensors, side):
            if not row.value or not tensors.is_layer(row) or tensors.value("max_abs", row) == 0:
                continue
            dead = [int(index) for index in tensors.result.values(row)]
            kind = _gravity(row) if _cut_out(tensors, row, len(dead)) else Notice
            in_heads = row.role in ("q", "k", "v") if side == "rows" else row.role == "o"
            if in_heads and (size := sizes.get(row.address._replace(role=""))):
                heads = [head for head, n in Counter(index // size for index in dead).items() if n == size]
                dead = [index for index in dead if index // size not in heads]
                if heads:
                    text = f"next to no weight for {listed('head', heads)}, so attention there adds nothing."
                    yield kind("dead heads", row.tensor, text)
            if side == "rows" and dead:
                text = f"next to no weight for {listed('neuron', dead)}, whose output ignores the input."
                yield kind("dead neurons", row.tensor, text)


def _idle(tensors: Tensors, side: str) -> list[Row]:
    return tensors.rows(f"idle_{side}") or measured(tensors.result, "dead_neurons", f"dead_{side}")


def _cut_out(tensors: Tensors, row: Row, idle: int) -> bool:
    """Weight decay lets some units fade in healthy models, but it leaves no exact zeros, and spares most."""
    zeros = tensors.value("zero_lines", row)
    return zeros is None or zeros >= idle or (row.value or 0) > 0.5


def _gravity(row: Row) -> type[Finding]:
    """Weight decay before a batch norm leaves dead filters in most convolutional networks."""
    return Notice if row.kind == "conv" else Finding


def _head_sizes(tensors: Tensors) -> dict[object, int]:
    """By block. A result that does not list them may have a row of `qk` for each head."""
    if "head_sizes" in tensors.model:
        sizes, rows = tensors.model["head_sizes"], tensors.result.rows("health", "nonfinite")
        rows = rows or tensors.result.rows("dead_neurons", "dead_rows")
        return {row.address._replace(role=""): sizes[row.tensor] for row in rows if row.tensor in sizes}
    heads = grouped(tensors.result.rows("qk", "effective_rank"), lambda row: row.address._replace(role=""))
    return {
        at: tensors.result.shape(rows[0])[0] // len(rows)
        for at, rows in heads.items()
        if rows[0].head is not None
    }


def duplicated_neurons(tensors: Tensors) -> Iterator[Finding]:
    result, idle = tensors.result, {row.address: row for row in _idle(tensors, "rows")}
    for row in tensors.rows("duplicate_rows"):
        if row.value and tensors.is_layer(row) and math.prod(result.shape(row)[1:]) >= SMALLEST_SIDE:
            zeros = set(result.values(idle[row.address]) if row.address in idle else ())
            if copies := [int(index) for index in result.values(row) if index not in zeros]:
                text = f"an earlier neuron is repeated by {listed('neuron', copies)}, adding nothing new."
                outputs, inputs = result.shape(row)[:2]
                all_alike = len(copies) == outputs - 1 and inputs > 1  # a depthwise blur is so by design
                yield (Finding if all_alike else _gravity(row))("duplicated neurons", row.tensor, text)


def repeated_tokens(tensors: Tensors) -> Iterator[Finding]:
    """Unused tokens may share a row. Half of a table does where one shard was saved for all."""
    for row in tensors.rows("duplicate_rows"):
        share = (row.value or 0) - (tensors.value("idle_rows", row) or 0)
        if share > REPEATED and tensors.is_table(row) and tensors.result.shape(row)[1] >= SMALLEST_SIDE:
            text = f"{share:.0%} of its rows repeat an earlier one, so those tokens cannot be told apart."
            # Added tokens all start as the mean of the old ones, and may outnumber those.
            added = "one and the same" in (row.note or "") and share < FILLED
            yield (Notice if added else Finding)("duplicated tokens", row.tensor, text)


def copies(tensors: Tensors) -> Iterator[Finding]:
    """One finding for each layer, or expert, that repeats an earlier one."""
    first: dict[Hashable, Row] = {}
    repeats: dict[Hashable, dict[object, tuple[Row, Row]]] = defaultdict(dict)
    for row, mark in _marks(tensors):
        if _is_large_layer(tensors, row):
            original = first.setdefault((row.component, row.kind, row.role, mark), row)
            if original is not row:
                place = row.component, row.stack, row.layer, row.expert, original.stack, original.layer
                repeats[place].setdefault(row.address, (row, original))
    for (row, original), *others in (matrices.values() for matrices in repeats.values()):
        if (row.stack, row.layer) == (original.stack, original.layer) and row.expert is not None:
            text = f"expert {row.expert} is a copy of expert {original.expert}, so routing gains nothing."
            yield Finding("identical experts", row.tensor, text)
        else:
            more = f", and {len(others)} more of this layer's matrices are copies too" if others else ""
            yield Finding("duplicated layers", row.tensor, f"it is a copy of {original.tensor}{more}.")


def copied_roles(tensors: Tensors) -> Iterator[Finding]:
    """A conversion that writes one tensor under two names, such as Q for K or the gate for the up."""
    first: dict[Hashable, Row] = {}
    for row, mark in _marks(tensors):
        if row.role in BLOCK_ROLES and row.kind != "other" and _is_large_layer(tensors, row):
            original = first.setdefault((row.address._replace(role=""), mark), row)
            if original.tensor != row.tensor:
                yield Finding("duplicated layers", row.tensor, f"it is a copy of {original.tensor}.")


def _is_large_layer(tensors: Tensors, row: Row) -> bool:
    return tensors.is_layer(row) and min(tensors.result.shape(row)[:2]) >= SMALLEST_SIDE


def _marks(tensors: Tensors) -> Iterator[tuple[Row, Hashable]]:
    """Equal sketches mean the same weights at some scale; three equal moments, the same in some order."""
    for row in tensors.rows("peak"):
        if (row.value or 0) > FEW_LEVELS:
            yield row, tuple(f"{tensors.value(name, row):.11e}" for name in ("rms", "max_abs", "peak"))
    for row in tensors.result.rows("sketch", "gram"):
        if len(values := tensors.result.array(row)):
            yield row, hashlib.sha256(values.data).digest()


def collapsed_ranks(tensors: Tensors) -> Iterator[Finding]:
    ranks = {row.address: row.value for row in measured(tensors.result, "spectrum", "rank")}
    for row in measured(tensors.result, "spectrum", "effective_rank"):
        used, chance = row.value or 0, row.chance or 0
        collapsed = chance >= SMALLEST_SIDE and min(used, ranks[row.address] or 0) < COLLAPSE * chance
        if collapsed and tensors.is_layer(row):
            text = (
                f"its effective rank is {used:.3g} where chance gives {chance:.3g}, "
                "so it passes on only a sliver of its input."
            )
            yield _gravity(row)("rank collapse", row.tensor, text)


CHECKS = [dead_units, duplicated_neurons, copies, copied_roles, collapsed_ranks]
