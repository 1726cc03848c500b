"""Under a result's tables: what is unusual, where the extremes are, and what is at chance."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from terrain.aliases import Json
from terrain.cli.screen import beside, console, number, table, text
from terrain.results.odd_ones import OddOne
from terrain.results.result import Result, Row
from terrain.results.summary import beside_chance, furthest, measured

Key = tuple[str, str]
_MOST_UNUSUAL = 4
_WIDEST_TITLE = 20


def standing_out(result: Result, keys: Sequence[Key], data: Json) -> Iterator[RenderableType]:
    if len(unusual := data.get("unusual") or []) > 1:
        rows = [
            [
                each["place"],
                title((each["metric"], each["statistic"])),
                *(number(each[key]) for key in ("value", "neighbours", "chance")),
            ]
            for each in unusual[:_MOST_UNUSUAL]
        ]
        yield text("")
        yield table(["Most unusual", "", "value", "neighbours", "chance"], rows)
    extremes, level = [], []
    for key in keys:
        rows_of_key = measured(result, *key)
        group = beside_chance(rows_of_key)
        beyond = group["above"] + group["below"]
        extreme = furthest(rows_of_key, result.statistics[key])
        # Where most are beyond chance the table's arrows say so. Heads differ, and the furthest is news.
        if extreme and (2 * beyond < group["count"] or extreme.head is not None):
            where = f"{beside(extreme.value, extreme.chance)} at {_place(extreme)}"
            extremes.append([title(key), f"{beyond} of {group['count']}", where])
        elif not extreme and group["chance"] is not None and key[0] != "health":
            level.append(title(key))
    if extremes:
        yield text("")
        yield table(["Beyond chance", "", "furthest, and its chance"], extremes)
    if level:
        yield text(f"At chance everywhere: {', '.join(level)}")


def print_odd_ones(results: Sequence[Result], found: Sequence[Sequence[OddOne]]) -> None:
    """After several profiles: where each model departs from all the others."""
    screen = console()
    screen.print(text(""))
    screen.print(text(f"Among these {len(results)} models", "bold"))
    for result, departures in zip(results, found, strict=True):
        if departures:
            top = departures[0]
            own, others = beside(top["value"], top["chance"]), beside(top["others"], top["others_chance"])
            more = f"; {len(departures) - 1} more in --json" if len(departures) > 1 else ""
            where = f"{title((top['metric'], top['statistic']))} of {top['place']}"
            screen.print(text(f"{result.name}: {where} is {own}, and the others' {others}{more}."))
    if any(found):
        screen.print(text("Each figure is the mean over the layers / chance, as in the tables.", "dim"))
    else:
        screen.print(text("None stands apart in a role and statistic that three of them have."))


def title(key: Key) -> str:
    """As `--show` and `explain` take it. The metric is named too, where that fits a column."""
    return ".".join(key) if len(".".join(key)) <= _WIDEST_TITLE else key[1]


def _place(row: Row) -> str:
    if row.head is None:
        return str(row.address)
    source = "" if row.other_head is None else f", from {row.other_layer}.{row.other_head}"
    kind = "cross " if row.kind == "cross_attention" else ""
    return " ".join(filter(None, [row.component, row.stack, f"{kind}head {row.layer}.{row.head}{source}"]))
