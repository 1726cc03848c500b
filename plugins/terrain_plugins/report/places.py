"""Where a row lies on a depth axis. A UNet's down, mid and up stacks make one axis."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import terrain
from terrain import Result, Row

from .gaps import MAIN_KINDS, kind_name
from .panels import Zone

PATH = ("down", "mid", "up")
KINDS = (*MAIN_KINDS, "embedding", "other")


@dataclass(frozen=True)
class Strand:
    """The layers of one kind in one stack. `stack` is None for a UNet's whole path."""

    component: str | None
    stack: str | None
    kind: str

    @property
    def title(self) -> str:
        return " ".join(filter(None, [self.component, self.stack, kind_name(self.kind)]))


class Depths:
    """The strands of one result."""

    def __init__(self, result: Result) -> None:
        places = result.table.group_by(["component", "stack", "kind"], use_threads=False)
        found = places.aggregate([("layer", "max")]).to_pylist()
        self._lengths: dict[tuple[str | None, str], dict[str | None, int]] = defaultdict(dict)
        stacks = defaultdict(set)
        for place in found:
            if place["layer_max"] is not None:
                self._lengths[place["component"], place["kind"]][place["stack"]] = place["layer_max"] + 1
                stacks[place["component"]].add(place["stack"])
        self.unets = {component for component, names in stacks.items() if {"down", "up"} <= names}
        self._order = list(dict.fromkeys((place["component"], place["stack"]) for place in found))

    def _on_path(self, row: Row) -> bool:
        return row.component in self.unets and row.stack in PATH

    def strands(self, rows: Iterable[Row]) -> dict[Strand, list[Row]]:
        """The rows that have a layer, by stack and then by kind."""
        groups = terrain.grouped(
            (row for row in rows if row.layer is not None),
            lambda row: (row.component, None if self._on_path(row) else row.stack, row.kind),
        )

        def order(place: tuple[str | None, str | None, str]) -> tuple[int, int]:
            component, stack, kind = place
            start = component, stack or "down"  # a UNet's path stands where its first stack does
            position = self._order.index(start) if start in self._order else -1
            return position, KINDS.index(kind)

        return {Strand(*place): groups[place] for place in sorted(groups, key=order)}

    def x(self, row: Row) -> int:
        before = PATH[: PATH.index(row.stack or "")] if self._on_path(row) else ()
        lengths = self._lengths[row.component, row.kind]
        return (row.layer or 0) + sum(lengths.get(stack, 0) for stack in before)

    def zones(self, strand: Strand) -> list[Zone]:
        """Where each part of a UNet's path starts and ends. Any other strand has none."""
        if strand.stack is not None or strand.component not in self.unets:
            return []
        zones, start = [], 0
        for stack in PATH:
            if length := self._lengths[strand.component, strand.kind].get(stack):
                zones.append(Zone(stack, start - 0.5, start + length - 0.5))
                start += length
        return zones

    def x_title(self, strand: Strand) -> str:
        return "block, in order of execution" if self.zones(strand) else "layer"
