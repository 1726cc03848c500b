"""Reports as Markdown and as CSV. A user's text is neither markup nor a formula in them."""

import csv
import io
import re
from collections.abc import Iterator

import terrain

from .content import CHANCE, Account, Table, account, gaps_table, split
from .zoo import Zoo

# An underscore inside a word is no emphasis, and tensor names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]|~#$!]|(?<![^\W_])_|_(?![^\W_])|(?<=:)/(?=/)|(?<=www)\.")
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@]")


def markdown(results: Zoo) -> str:
    accounts = [account(label, result) for label, result in results.items()]
    blocks = []
    if len(accounts) > 1:
        blocks += [f"# {len(accounts)} results"]
        blocks += _table(
            Table(
                "Verdicts and findings",
                ["result", "verdict or findings"],
                [[a.label, a.lead] for a in accounts],
                2,
            ),
            2,
        )
        for noun, zoo in split(results).items():
            blocks += _table(gaps_table(zoo, f"The {noun}' mean gaps to chance"), 2) if len(zoo) > 1 else []
    for each in accounts:
        blocks += _section(each, 1 + (len(accounts) > 1))
    return "\n\n".join([*blocks, CHANCE]) + "\n"


def _section(each: Account, level: int) -> Iterator[str]:
    yield f"{'#' * level} {escaped(each.label)}"
    yield f"**{escaped(each.lead)}**"
    yield "\n".join(f"- {escaped(line)}" for line in [*each.cautions, *each.remarks, *each.models])
    for table in [*each.first, *each.details]:
        yield from _table(table, level + 1)


def _table(table: Table, level: int) -> list[str]:
    rule = ["---" if column < table.words else "--:" for column in range(len(table.header))]
    lines = [map(escaped, table.header), rule, *(map(escaped, row) for row in table.rows)]
    return [f"{'#' * level} {escaped(table.title)}", "\n".join(f"| {' | '.join(line)} |" for line in lines)]


def escaped(text: str) -> str:
    text = _MARKUP.sub(r"\\\g<0>", terrain.plain(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def csv_table(results: Zoo) -> str:
    """Every row of every result, without the lists in `values`."""
    columns = list(dict.fromkeys(n for r in results.values() for n in r.table.column_names if n != "values"))
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow(map(_cell, ["result", *columns]))
    for label, result in results.items():
        table = result.table
        cells = [table[n].to_pylist() if n in table.column_names else [None] * len(table) for n in columns]
        writer.writerows(map(_cell, (label, *row)) for row in zip(*cells, strict=True))
    return out.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, list):
        return "x".join(map(str, value))
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
