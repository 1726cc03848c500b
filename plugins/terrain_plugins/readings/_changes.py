"""What differs between two versions of a model: nothing, rounding, quantisation or real changes."""

from collections import Counter
from statistics import fmean, median

from terrain import Json, Result, Row, beside_chance, format_number, format_percent, measured

HALF_PRECISION = 1.01 * 2.0**-8  # the most that rounding to 16 bits moves a value
ARITHMETIC = 1e-6  # what float32 sums leave, as when a LoRA is merged and taken out again
QUANTISED = 1.5  # times a type's precision: error feedback, as in GPTQ, moves weights more than rounding does


def changed_rows(result: Result) -> list[Row]:
    """The `relative_change` of every pair that is not shown to be the same, up to rounding. It may be null."""
    same = {row.address for row in result.rows("delta", "changed_share") if row.value == 0}
    rows = [row for row in result.rows("delta", "relative_change") if row.address not in same]
    steps = {row.address: row.value or 0 for row in measured(result, "delta", "largest_step")}
    slight = [row for row in rows if steps.get(row.address, 1) <= HALF_PRECISION]
    rounded = {row.address for row in slight if (row.value or 0) < ARITHMETIC}
    if _passed_through_16_bits(result, slight):
        rounded = {row.address for row in slight}
    # Aligning a weight by a rotation or a scale takes arithmetic, which rounds.
    slack = result.metadata.get("alignment", {}).get("rounding", {})
    rounded |= {
        row.address for row in rows if row.value is not None and row.value <= slack.get(str(row.address), -1)
    }
    return [row for row in rows if row.address not in rounded]


def _passed_through_16_bits(result: Result, slight: list[Row]) -> bool:
    """Such rounding touches most matrices, and unlike a scaling it leaves their norms alone."""
    ratios = {row.address: row.value or 0 for row in measured(result, "delta", "norm_ratio")}
    matrices = [row for row in measured(result, "delta", "relative_change") if row.chance]
    unbiased = [row for row in slight if row.chance and abs(ratios[row.address] - 1) < (row.value or 0) / 2]
    return 2 * len(unbiased) > len(matrices)


def quantised(result: Result, changed: list[Row]) -> bool:
    """Every change is in a quantised tensor, and is about what that type's precision explains."""
    errors = {row.address: row for row in measured(result, "delta", "quantisation_error")}
    if not changed or any(row.address not in errors for row in changed):
        return False
    excess = [(row.value or 0) / row.chance for row in errors.values() if row.chance]
    # A few tensors may round badly, but one far past that was trained, as by a LoRA on Q and V alone.
    return bool(excess) and median(excess) <= QUANTISED and max(excess) <= 2 * QUANTISED


def changes(result: Result, changed: list[Row]) -> list[Json]:
    """For the JSON, the most changed first. A change that has no size has a note, and leads."""
    ranks = {row.address: row for row in measured(result, "delta", "rank")}
    errors = {row.address: row.value for row in measured(result, "delta", "quantisation_error")}
    found = []
    for row in changed:
        rank = ranks.get(row.address)
        found.append(
            {
                "tensor": row.tensor,
                **row.address._asdict(),
                "matrix": len(result.shape(row)) > 1,
                "relative_change": errors.get(row.address, row.value),
                "rank": rank and int(rank.value or 0),
                "full_rank": rank and int(rank.chance or 0),
                "note": row.note,
            }
        )
    return sorted(found, key=lambda change: -(change["relative_change"] or float("inf")))


def describe_changes(result: Result, found: list[Json]) -> list[str]:
    return [*_describe_merge(result), *(_describe_sizes(result, found) if found else ())]


def _describe_merge(result: Result) -> list[str]:
    """With a base: do the two changes pull against each other?"""
    rows = [row for row in measured(result, "merge", "cosine") if len(result.shape(row)) > 1]
    if not rows:
        return []
    found = beside_chance(rows)
    agree, oppose, half = found["above"], found["below"], len(rows) / 2
    if oppose > half:
        answer = "pull against each other"
    elif agree > half:
        answer = "point the same way"
    else:
        answer = "are mixed" if agree + oppose > half else "are mostly independent"
    line = (
        f"Their changes from the base {answer}: of the {len(rows)} matrices that both changed, {agree} agree "
        f"and {oppose} conflict beyond chance (mean cosine {format_number(found['value'])}, chance 0)."
    )
    if oppose:
        worst = min((row for row in rows if row.beyond == -1), key=lambda row: row.value or 0)
        line += f" The worst conflict is in {worst.tensor} ({format_number(worst.value)})."
    return [line]


def _describe_sizes(result: Result, found: list[Json]) -> list[str]:
    pairs = Counter(len(result.shape(row)) > 1 for row in result.rows("delta", "changed_share"))
    count = sum(change["matrix"] for change in found)
    line = f"{count} of the {pairs[True]} paired matrices "
    line += f"and {len(found) - count} of the {pairs[False]} vectors changed"
    sized = [change for change in found if change["relative_change"]]
    matrices = [change for change in sized if change["matrix"]]
    if matrices:
        line += (
            f", the matrices by {format_percent(fmean(c['relative_change'] for c in matrices))} on average"
        )
    if sized:
        top = (matrices or sized)[0]
        line += f"; most of all {top['tensor']}, by {format_percent(top['relative_change'])}"
    lines = [f"{line}."]
    if ranked := [change for change in matrices if change["rank"]]:
        [(rank, count)] = Counter(change["rank"] for change in ranked).most_common(1)
        all_low = len(ranked) == len(found) and all(4 * c["rank"] <= c["full_rank"] for c in ranked)
        if all_low and 2 * count > len(ranked):
            roles = ", ".join(sorted({change["role"] for change in ranked if change["rank"] == rank}))
            lines.append(f"The change has rank {rank} in {count} of them ({roles}), as a merged LoRA has.")
        else:
            share = median(change["rank"] / change["full_rank"] for change in ranked)
            lines.append(
                f"The median change has at least {format_percent(share)} of full rank. "
                "Its true rank may be far higher, since rounding noise hides the weaker directions."
                if share < 0.9
                else "The median change has about full rank."
            )
    return lines


def describe_errors(found: list[Json]) -> list[str]:
    errors = [change["relative_change"] for change in found]
    worst = ", ".join(
        f"{change['tensor']} {format_percent(change['relative_change'])}" for change in found[:3]
    )
    usual = format_percent(median(errors))
    return [f"{len(found)} tensors are quantised, with a median error of {usual}. Worst: {worst}."]
