"""A probe on one screen: the answers, and then each stack's means."""

from terrain.cli.screen import console, model_line, table, text
from terrain.cli.summary_view import mean_cell, where_stored
from terrain.results.readings import conclude
from terrain.results.result import Result, Row
from terrain.results.summary import grouped, headlines, measured

_STACKS_IN_A_TABLE = 2


def print_probe(result: Result) -> None:
    screen = console()
    for model in result.metadata["models"]:
        screen.print(model_line(model, advise=False))
    for index, remark in enumerate(conclude(result).remarks):
        screen.print(text(remark, "" if index else "bold"))
    scopes = {name: about["on"] for name, about in result.metadata["metrics"].items()}
    keys = [key for key in headlines(result) if scopes[key[0]] != "layer_pairs"]
    several = len(result.metadata["models"]) > 1

    def label(row: Row) -> str:
        kind = "conv" if row.kind == "conv" else None
        parts = (row.model if several else None, row.component, row.stack, kind)
        return " ".join(filter(None, parts))

    groups = {key: grouped(measured(result, *key), label) for key in keys}
    stacks = list(dict.fromkeys(stack for key in keys for stack in groups[key]))
    if stacks:
        screen.print("")
        screen.print(
            text("Mean / chance, ↑↓ where most layers are beyond it, and the trend with depth", "dim")
        )
    for start in range(0, len(stacks), _STACKS_IN_A_TABLE):
        shown = stacks[start : start + _STACKS_IN_A_TABLE]
        lines = (
            [
                " ".join(key),
                *(mean_cell(groups[key].get(stack, []), result.statistics[key]) for stack in shown),
            ]
            for key in keys
        )
        screen.print(table(["", *shown], lines))
    if stacks:
        screen.print(text("`terrain explain STATISTIC` says what each row means.", "dim"))
    for line in where_stored(result):
        screen.print(line)
