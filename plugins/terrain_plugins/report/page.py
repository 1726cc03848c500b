"""The HTML page: words and tables as markup, figures as data, and plotly to draw them."""

import base64
import gzip
import json
from functools import cache
from importlib.resources import files

import jinja2

import terrain
from terrain import Result

from .content import CHANCE, account, gaps_table, split
from .depth import depth_figure
from .figure import Figure
from .maps import change_figure, heads_figure, similarity_figure
from .places import Depths
from .spectra import spectra_figure
from .zoo import Zoo, zoo_figures


def html(results: Zoo) -> str:
    accounts = [account(label, result) for label, result in results.items()]
    zoos = {noun: zoo for noun, zoo in split(results).items() if len(zoo) > 1}
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template.filters["data"] = _data
    return template.from_string(_asset("page.html")).render(
        title=accounts[0].label if len(accounts) == 1 else f"{len(accounts)} results",
        sections=[(each, figures(results[each.label], each.verdict)) for each in accounts],
        overview=[figure for noun, zoo in zoos.items() for figure in zoo_figures(zoo, noun)],
        gaps=[gaps_table(zoo, f"The {noun}' mean gaps to chance") for noun, zoo in zoos.items()],
        chance=CHANCE,
        version=terrain.__version__,
        style=_asset("page.css"),
        script=_asset("draw.js") + _asset("page.js"),
        plotly=_plotly(),
    )


def figures(result: Result, verdict: str | None) -> list[Figure]:
    depths = Depths(result)
    return [
        *change_figure(result, depths, verdict),
        *depth_figure(result, depths),
        *spectra_figure(result, depths),
        *heads_figure(result, depths),
        *similarity_figure(result, depths),
    ]


def _data(figure: Figure) -> str:
    views = [{"caption": view.caption, "panels": view.panels} for view in figure.views]
    return _packed(json.dumps(views, separators=(",", ":"), allow_nan=False))


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


@cache
def _plotly() -> str:
    from plotly.offline import get_plotlyjs

    return _packed(get_plotlyjs())


def _packed(text: str) -> str:
    """For the browser to unpack. It makes a page a third of the size, and no name in it can become markup."""
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()
