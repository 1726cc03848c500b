"""An audit as JSON, as Markdown and on a terminal."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from statistics import fmean

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

import terrain
from terrain import Json, escape_markdown

from .auditing import Audit
from .claims import BATTERY, VERSUS
from .judging import AT_CHANCE, BEYOND, NOT_MEASURED, NOT_REPRODUCED, Judgement, Part

HEADER = ["§", "Claim", "Paper", "Measured", "Chance", "Reading"]
STYLES = {BEYOND: "green", AT_CHANCE: "cyan", NOT_REPRODUCED: "yellow", NOT_MEASURED: "dim"}
TABLE_WIDTH = 140
WIDTHS = {"Measured": 18, "Chance": 18, "Reading": 36}
RULE = (
    "A claim is reproduced if every model at hand meets the paper's figure within the tolerance. It is beyond "
    "chance if most of the values behind it are, on the side that the claim needs."
)
_number = partial(terrain.format_number, extra_digits=1)  # one more than the paper gives


def as_data(audit: Audit) -> Json:
    claims = [_claim_data(judgement) for judgement in audit.judgements]
    return {"counts": audit.counts, "claims": claims, "commands": audit.commands}


def _claim_data(judgement: Judgement) -> Json:
    claim, parts = judgement.claim, judgement.parts
    return {
        "id": claim.id,
        "section": claim.section,
        "claim": claim.text,
        "paper": claim.paper,
        "tolerance": claim.tolerance,
        "measured": fmean(part.value for part in parts) if parts else None,
        "chance": fmean(part.chance for part in parts) if parts else None,
        "reading": judgement.reading,
        "missing": judgement.missing,
        "parts": [asdict(part) | {"reproduced": part.meets(claim)} for part in parts],
        "beside": {label: [asdict(part) for part in found] for label, found in judgement.beside.items()},
        "notes": judgement.notes,
    }


def _span(*values: float) -> str:
    low, high = _number(min(values)), _number(max(values))
    return low if low == high else f"{low} to {high}"


def _names(subjects: Sequence[str]) -> str:
    return ", ".join("the fusion battery" if subject == BATTERY else subject for subject in subjects)


def _cells(judgement: Judgement) -> list[str]:
    claim, parts, reading = judgement.claim, judgement.parts, judgement.reading
    numbers = ["–", "–"]
    if parts:
        ends = [end for part in parts for end in (part.low, part.high)]
        numbers = [_span(*ends), _span(*(part.chance for part in parts))]
    if reading == NOT_MEASURED:
        reading += f": needs {_names(judgement.missing) or 'BERT-large and DINOv2-large'}"
    if qualifiers := "; ".join(_qualifiers(judgement)):
        reading += f" ({qualifiers})"
    return [claim.section, claim.text, claim.paper, *numbers, reading]


def _qualifiers(judgement: Judgement) -> Iterator[str]:
    parts, measure = judgement.parts, judgement.claim.measure
    if judgement.reading == AT_CHANCE and measure.side == "above":
        if all(round(part.value - part.chance, 2) < 0 for part in parts):
            yield "chance is higher"
        elif above := sum(part.above for part in parts):
            yield f"{above} of {sum(part.count for part in parts)} values are above it"
    if parts and judgement.missing:
        noun = "pairs" if VERSUS in measure.on[0] else "models"
        yield f"{len(parts)} of {len(measure.on)} {noun} at hand"
    yield from dict.fromkeys(judgement.caveats)


def _beside(judgement: Judgement) -> Iterator[str]:
    for label, parts in judgement.beside.items():
        subjects = [part.subject for part in parts]
        each = [f"{_number(part.value)} (chance {_number(part.chance)})" for part in parts]
        if judgement.missing or subjects != list(judgement.claim.measure.on[:1]):  # it is not plain whose
            each = [f"{subject} {figures}" for subject, figures in zip(subjects, each, strict=True)]
        yield f"{label[0].upper()}{label[1:]}: {', '.join(each)}."


def _part_line(judgement: Judgement, part: Part) -> str:
    verb = "meets" if part.meets(judgement.claim) else "misses"
    values = "values" if part.count > 1 else "value"
    return (
        f"{_names([part.subject])}: {_span(part.low, part.high)} {verb} the figure; chance is "
        f"{_number(part.chance)}. Of {part.count} {values}, {part.above} above chance "
        f"and {part.below} below."
    )


def _tally(audit: Audit) -> str:
    counts = ", ".join(f"{count} {reading}" for reading, count in audit.counts.items())
    return f"{len(audit.judgements)} claims: {counts}."


def as_markdown(audit: Audit) -> str:
    rows = [HEADER, ["---"] * len(HEADER), *(map(escape_markdown, _cells(j)) for j in audit.judgements)]
    blocks = [
        "# The paper's claims beside measurement",
        f"{_tally(audit)} {RULE}",
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        "## The evidence for each",
    ]
    for judgement in audit.judgements:
        claim = judgement.claim
        lines = [*(_part_line(judgement, part) for part in judgement.parts), *_beside(judgement)]
        lines += [f"Not at hand: {_names(judgement.missing)}."] if judgement.missing else []
        within = f" ± {claim.tolerance:g}" if claim.tolerance else ""
        blocks += [
            f"### {claim.section} {escape_markdown(claim.text)}",
            f"Paper: {escape_markdown(claim.paper)}{within}. Reading: **{judgement.reading}**.",
            "\n".join(f"- {escape_markdown(line)}" for line in [*lines, *judgement.notes]),
        ]
    if audit.commands:
        blocks += [
            "## To measure the rest",
            "\n".join(f"    {terrain.plain(line)}" for line in audit.commands),
        ]
    return "\n\n".join(blocks) + "\n"


def show(audit: Audit) -> None:
    """A table where the screen is wide enough, and otherwise a paragraph for each claim."""
    screen = Console(highlight=False)
    wide = screen.width >= TABLE_WIDTH
    table = Table(
        box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0), show_header=wide
    )
    for title in HEADER if wide else HEADER[:2]:
        table.add_column(title, overflow="fold", min_width=3, max_width=WIDTHS.get(title))
    told: set[str] = set()
    for judgement in audit.judgements:
        cells = [Text(terrain.plain(cell)) for cell in _cells(judgement)]
        section, claim, paper, measured, chance, reading = cells
        reading.stylize(STYLES[judgement.reading])
        if not wide:
            numbers = f", measured {measured}, chance {chance}" if judgement.parts else ""
            claim.append(f"\n  paper {paper}{numbers}\n  ").append(reading)
        for line in _remarks(judgement, told):
            claim.append(f"\n  {terrain.plain(line)}", "dim")
        table.add_row(*(cells if wide else [section, claim]))
    screen.print(table)
    screen.print(Text(f"\n{_tally(audit)}", "bold"))


def _remarks(judgement: Judgement, told: set[str]) -> Iterator[str]:
    """What qualifies a measured row. A note that several rows share is given once."""
    if judgement.parts:
        if len(judgement.claim.measure.on) > 1:
            yield f"On {_names([part.subject for part in judgement.parts])}."
        yield from _beside(judgement)
        yield from (note for note in judgement.notes if note not in told)
        told.update(judgement.notes)
