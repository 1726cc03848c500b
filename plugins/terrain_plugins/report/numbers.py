"""Which statistics a report shows, and how it writes their numbers."""

from collections.abc import Sequence

import terrain
from terrain import Result, Row, Statistic

Key = tuple[str, str]  # a metric, and one of its statistics


def ordered_keys(result: Result) -> list[Key]:
    """Every statistic that has a value, the headlines first."""
    keys = dict.fromkeys([*terrain.headlines(result), *result.statistics])
    return [key for key in keys if terrain.measured(result, *key)]


def name(key: Key) -> str:
    return " · ".join(key)


def kind_name(kind: str) -> str:
    return {"cross_attention": "cross-attention", "mlp": "MLP", "conv": "convolution"}.get(kind, kind)


def matrices(result: Result, rows: Sequence[Row]) -> list[Row]:
    """Without biases and norm gains, unless there is nothing else."""
    return [row for row in rows if row.kind != "other" or len(result.shape(row)) > 1] or list(rows)


def gap(value: float | None, chance: float | None, statistic: Statistic) -> float | None:
    """Value less chance: as a share of chance for statistics, such as ranks, that grow with the shape."""
    if value is None or chance is None:
        return None
    if statistic.relative:
        return (value - chance) / abs(chance) if chance else None
    return value - chance


def mean_gap(rows: Sequence[Row], statistic: Statistic) -> float | None:
    gaps = [found for row in rows if (found := gap(row.value, row.chance, statistic)) is not None]
    return sum(gaps) / len(gaps) if gaps else None


def rounded(value: float | None, digits: int = 4) -> float | None:
    """Short in JSON. NaN becomes None."""
    return None if value is None or value != value else float(f"{value:.{digits}g}")


def number(value: float | None) -> str:
    if value is None:
        return "–"
    size = abs(value)
    if size >= 1e5 or 1e-12 < size < 5e-4:
        return f"{value:.1e}".replace("-", "−")
    return f"{value:z.{0 if size >= 100 else 1 if size >= 10 else 2 if size >= 2 else 3}f}".replace("-", "−")


def signed(value: float | None, statistic: Statistic) -> str:
    """A gap, as `gap` gives it."""
    if value is None:
        return "–"
    if statistic.relative:
        return f"{value:+z,.1%}".replace("-", "−")
    return (f"{value:+z.3f}" if abs(value) < 10 else f"{value:+.3g}").replace("-", "−")
