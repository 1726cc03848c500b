"""What a page plugin is: it lays out one kind of result for a report."""

from collections.abc import Iterable
from typing import Protocol, runtime_checkable

from terrain import registry
from terrain.results.result import Result


@runtime_checkable
class Page(Protocol):
    """A plain function that yields sentences, tables and figures. It needs no decorator."""

    def __call__(self, result: Result, /) -> Iterable[object]: ...


def pages() -> registry.Group[Page]:
    """Every plugin of the group `terrain.pages`."""
    return registry.plugins(Page)  # type: ignore[type-abstract]  # it is only tested for, never made


def page_of(command: str) -> Page | None:
    """Find the plugin that lays out one kind of result. A broken one raises `TerrainError`, with the cause.

    Args:
        command: The `command` in the result's metadata, such as "profile".

    Returns:
        Its function, or None if no package has a page of that name.

    Example:
        parts = list(terrain.page_of("profile")(result))
    """
    return pages()[command].value if command in registry.claims("page") else None
