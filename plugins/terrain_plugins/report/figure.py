"""What the page's script draws. Panels are plain data, and `assets/draw.js` gives them to plotly."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

Panel = dict[str, Any]


@dataclass(frozen=True)
class View:
    """One choice in a figure's menu."""

    label: str
    caption: str
    panels: list[Panel]


@dataclass(frozen=True)
class Figure:
    """`guide` says how to read it."""

    name: str
    title: str
    guide: str
    views: list[View]


def figure(name: str, title: str, guide: str, views: Iterable[View]) -> list[Figure]:
    """The figure, or none if it would be empty."""
    shown = [view for view in views if view.panels]
    return [Figure(name, title, guide, shown)] if shown else []
