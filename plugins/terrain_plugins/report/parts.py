"""What a page is made of. A kind of result yields these; see `kinds/`."""

from collections.abc import Sequence
from dataclasses import dataclass

from .panels import Panel


@dataclass(frozen=True)
class Table:
    """Rows of text. The first `words` columns hold words, and the rest numbers.

    `note` stands under the title. A `folded` table is closed until it is clicked, and comes last.

    >>> Table("Loss", ["step", "loss"], [["100", "2.31"]])
    """

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    words: int = 1
    note: str = ""
    folded: bool = False


@dataclass(frozen=True)
class View:
    """One choice in a figure's menu: panels side by side, and perhaps a `table` of their numbers.

    >>> View("loss", "As the trainer logged it", [Lines("training", [Series("loss", [1, 2], [2.3, 1.9])])])
    """

    label: str
    caption: str
    panels: Sequence[Panel]
    table: Table | None = None


@dataclass(frozen=True)
class Figure:
    """A menu of views. `name` stands for it in links and file names, and `guide` says how to read it.

    A view without panels is left out, and so is a figure without views.

    >>> Figure("loss", "The loss", "Lower is better.", [view])
    """

    name: str
    title: str
    guide: str
    views: Sequence[View]

    @property
    def shown(self) -> list[View]:
        """The views that have panels."""
        return [view for view in self.views if view.panels]


Part = str | Table | Figure  # a string is a sentence for the top of the page
