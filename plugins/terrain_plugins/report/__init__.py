"""`terrain report`: stored results as a page, as Markdown or as CSV."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .writing import write_report

__all__ = ["write_report"]


def __getattr__(name: str) -> Any:
    """`terrain --help` imports this package, so the work is imported only when it is asked for."""
    if name == "write_report":
        from .writing import write_report

        return write_report
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
