"""A report's figures in Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import plotly.graph_objects as go

from terrain import TerrainError

from .drawing.views import drawn_views
from .inputs import Given, gather
from .page import html
from .parts import Figure
from .sections import Section, section
from .zoo import overview


@dataclass(frozen=True, repr=False)
class Chart:
    """One figure of a report. As the last value in a notebook's cell it shows with its menus, offline.

    >>> figures("t5-small")["heads"].menu
    """

    subject: str
    figure: Figure

    @property
    def menu(self) -> dict[str, list[str]]:
        """The titles of each view's panels, by the view's label."""
        return {view.label: [panel.title for panel in view.panels] for view in self.figure.shown}

    def plot(
        self, view: str | None = None, panel: str | None = None, layer: str | int | None = None
    ) -> go.Figure:
        """One panel as a plotly figure, with its title and legend.

        `view` and `panel` are names from `menu`, by default the first. `layer` leaves one spectrum of many.

        >>> figures("t5-small")["spectra"].plot("encoder MLP", "up", layer=3).show()
        """
        views = drawn_views(self.figure, self.subject)
        chosen = views[_index("view", view, [each["label"] for each in views])]
        drawn = chosen["panels"][_index("panel", panel, [each["title"] for each in chosen["panels"]])]
        figure = go.Figure(drawn["traces"], drawn["layout"] | {"template": "none"})
        figure.update_layout(drawn["standalone"])
        if layer is not None:
            place = f"layer {layer}" if isinstance(layer, int) else layer
            places: list[list[str]] = [
                trace.meta.get("places", []) if trace.meta else [] for trace in figure.data
            ]
            _index("layer", place, list(dict.fromkeys(each for own in places for each in own)))
            figure.data = [trace for trace, own in zip(figure.data, places, strict=True) if place in own]
            figure.update_traces(visible=True, showlegend=True)
        return figure

    def _repr_html_(self) -> str:
        page = html({"figure": Section(self.subject, parts=[self.figure])}, None, embedded=True)
        return f'<iframe srcdoc="{escape(page)}" style="width: 100%; height: 640px; border: 0"></iframe>'

    def __repr__(self) -> str:
        return f"<Chart {self.figure.title!r} of {self.subject or 'several results'}>"


def figures(*results: Given) -> dict[str, Chart]:
    """Get a report's figures without writing it.

    Args:
        results: What `write_report` takes: results, files, folders or names in `profiles/`.

    Returns:
        The figures of one result, or those that set several side by side, by name.

    Example:
        figures("t5-small")["heads"].plot("ov · positivity", "decoder attention")
    """
    chosen = gather(results, on_skip=lambda message: None)
    label, first = next(iter(chosen.items()))
    made = overview(chosen) if len(chosen) > 1 else section(label, first)
    if made.trouble:
        raise TerrainError(f"{made.label}: {made.trouble}")
    subject = "" if len(chosen) > 1 else label
    return {figure.name: Chart(subject, figure) for figure in made.figures}


def _index(noun: str, name: str | None, names: Sequence[str]) -> int:
    if name is not None and name not in names:
        raise TerrainError(f"there is no {noun} {name!r}. Choose from: {', '.join(names) or 'none'}")
    return 0 if name is None else names.index(name)
