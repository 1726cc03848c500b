"""Drawing on a terminal. All text goes through `plain`, and none is read as markup."""

import os
from collections.abc import Iterable, Sequence
from statistics import fmean

from rich.console import Console
from rich.table import Table
from rich.text import Text

from terrain.aliases import Json
from terrain.formatting import first_few, format_number
from terrain.terminal import plain

_BARS = "▁▂▃▄▅▆▇█"
_SPARKLINE_WIDTH = 6
number = format_number


def console() -> Console:
    """As wide as the terminal; a file or pipe gets 80 columns, or as many as `COLUMNS` says."""
    screen = Console(highlight=False, markup=False, emoji=False)
    if not screen.is_terminal and "COLUMNS" not in os.environ:
        screen.width = 80
    return screen


def told_apart(value: float | None, chance: float | None) -> tuple[str, str]:
    """A value and its chance level, with as many more digits as it takes for them to differ, up to three."""
    pairs = ((number(value, extra_digits=more), number(chance, extra_digits=more)) for more in range(4))
    return next((pair for pair in pairs if pair[0] != pair[1]), (number(value), number(chance)))


def beside(value: float | None, chance: float | None) -> str:
    return " / ".join(told_apart(value, chance))


def text(content: object, style: str = "") -> Text:
    return content if isinstance(content, Text) else Text(plain(content), style)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    grid = Table(box=None, pad_edge=False, header_style="bold", show_header=any(header))
    for title in header:
        grid.add_column(text(title), overflow="fold")
    for row in rows:
        grid.add_row(*map(text, row))
    return grid


def hanging(mark: Text, body: Text) -> Table:
    """An item of a list. Its further lines are indented, so that the next item's mark stands out."""
    grid = Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    grid.add_row(mark, body)
    return grid


def count(amount: int) -> str:
    if amount >= 1e9:
        return f"{amount / 1e9:.2f}B"
    return f"{amount / 1e6:.1f}M" if amount >= 1e6 else f"{amount:,}"


def sparkline(values: Sequence[float | None], least_range: float) -> str:
    """First layer to last. A range under `least_range` is drawn that much flatter, so noise is no trend.

    A layer without a value keeps its place, as a dot.
    """
    if sum(value is not None for value in values) < 2:
        return ""
    bins = min(_SPARKLINE_WIDTH, len(values))
    parts = (values[i * len(values) // bins : (i + 1) * len(values) // bins] for i in range(bins))
    known = ([value for value in part if value is not None] for part in parts)
    means = {i: fmean(part) for i, part in enumerate(known) if part}
    low = min(means.values())
    span = max(max(means.values()) - low, least_range) or 1
    bars = {i: _BARS[round((mean - low) / span * (len(_BARS) - 1))] for i, mean in means.items()}
    return "".join(bars.get(i, "·") for i in range(bins))


def model_line(model: Json, advise: bool = True) -> Text:
    """A model's name, and what was read."""
    files, adapters, parameters = model["files"], model["adapters"], model["parameters"]
    facts = [f"{count(parameters)} parameters" + (" in a low-rank update" if model["update"] else "")]
    facts += ["freshly initialised"] if model["untrained"] else []
    facts += ["norms folded in"] if model.get("view") == "folded" else []
    facts += [f"layers {model['layers']} only"] if model.get("layers") else []
    facts += [f"adapter {', '.join(adapters)}"] if adapters else []
    facts += [first_few(files, 1)] if files else []
    # A scale that went into its weight was read, so to count it as skipped would be a false alarm.
    skipped = [why for why in model["skipped"].values() if ", applied to " not in why]
    facts += [
        f"{len(keys)} {state}" for state, keys in (("tied", model["tied"]), ("skipped", skipped)) if keys
    ]
    line = text(model["name"], "bold") + text("  " + " · ".join(facts), "not bold")
    for warning in model.get("warnings") or ():
        line.append(f"\n{plain(warning)}", "not bold yellow")
    if inferred := model.get("inferred_heads"):
        line.append(
            f"\nThe head count ({', '.join(map(str, inferred))}) is inferred from a published model of these "
            "shapes. If this one differs, give --heads.",
            "not bold yellow",
        )
    if not adapters and advise:
        line.append(
            "\nNo adapter matched, so each weight is a plain matrix, without roles or heads. "
            "To write one: terrain plugin new NAME --from MODEL",
            "not bold yellow",
        )
    return line
