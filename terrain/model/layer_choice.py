"""Which layers `--layers` picks."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral

from terrain.errors import TerrainError
from terrain.model.sites import Site

type Layers = int | str | Iterable[int] | None
type Place = tuple[str | None, str | None, int | None]  # a component, a stack and a layer

_SPAN = re.compile(r"(-?[0-9]{1,6})(?:-(-?[0-9]{1,6}))?")


@dataclass(frozen=True)
class LayerRanges:
    """Runs of layers, each with its first and its last. A negative number counts from the end of its stack."""

    runs: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, layers: int | str | Iterable[int]) -> LayerRanges:
        """From "0-3,7,-1", a number, or several. Neighbouring numbers are joined, so a choice has one name."""
        runs = _runs(layers)
        if not runs:
            raise TerrainError(f"layers are numbers and ranges, as in 0-3,7,-1, and not {layers!r:.60}")
        joined: list[tuple[int, int]] = []
        for first, last in sorted(set(runs), key=lambda run: (run[0] < 0, run)):
            if joined and _continues(joined[-1], first, last):
                joined[-1] = joined[-1][0], max(joined[-1][1], last)
            else:
                joined.append((first, last))
        return cls(tuple(joined))

    def __str__(self) -> str:
        return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in self.runs)

    def places(self, sites: Sequence[Site]) -> frozenset[Place]:
        """The layers of every stack that the runs cover. A run that covers none is an error."""
        stacks: dict[tuple[str | None, str | None], set[int]] = defaultdict(set)
        for site in sites:
            if site.layer is not None:
                stacks[site.component, site.stack].add(site.layer)
        chosen: set[Place] = set()
        for run in self.runs:
            found: set[Place] = set()
            for stack, numbers in stacks.items():
                first, last = (n if n >= 0 else max(numbers) + 1 + n for n in run)
                found |= {(*stack, number) for number in numbers if first <= number <= last}
            if not found:
                deepest = max(map(max, stacks.values()), default=None)
                has = "it has no numbered layers" if deepest is None else f"its layers are 0 to {deepest}"
                raise TerrainError(f"there is no layer {LayerRanges((run,))}; {has}")
            chosen |= found
        return frozenset(chosen)


def _runs(layers: int | str | Iterable[int]) -> list[tuple[int, int]]:
    """The first and last layer of each part. It is empty if any part is not a number or a range."""
    if isinstance(layers, str):
        runs = []
        for part in layers.split(","):
            if not (span := _SPAN.fullmatch(part.strip())):
                return []
            runs.append((int(span[1]), int(span[2] or span[1])))
        return runs
    numbers = list(layers) if isinstance(layers, Iterable) else [layers]
    # A mask of booleans is no list of layers.
    if any(isinstance(n, bool) or not isinstance(n, Integral) for n in numbers):
        return []
    return [(int(n), int(n)) for n in numbers]


def _continues(before: tuple[int, int], first: int, last: int) -> bool:
    """Whether a run touches the one before, and both count from the same end of the stack."""
    same_end = len({n < 0 for n in (*before, first, last)}) == 1
    return same_end and first <= last and first <= before[1] + 1
