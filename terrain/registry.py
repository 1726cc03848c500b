"""Plugins, found through entry points and loaded when first asked for."""

import inspect
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from pathlib import Path
from typing import Any, Generic, TypeVar

from terrain.errors import TerrainError, first_line, unknown
from terrain.files import digest

T = TypeVar("T")


@dataclass(frozen=True)
class Plugin(Generic[T]):
    name: str
    value: T
    package: str
    release: str

    @cached_property
    def version(self) -> str:
        """The package's release and a hash of the plugin's file, which an editable install can change."""
        function: Any = getattr(self.value, "function", self.value)
        source = Path(inspect.getsourcefile(function) or "")
        return f"{self.package} {self.release} {digest(source.is_file() and source.read_bytes())[:8]}"


@dataclass
class Group(Generic[T]):
    """The plugins of one kind: those that loaded, and why each of the others did not."""

    noun: str
    working: dict[str, Plugin[T]] = field(default_factory=dict)
    broken: dict[str, str] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Plugin[T]:
        if name in self.broken:
            raise TerrainError(f"the {self.noun} {name!r} is broken: {self.broken[name]}")
        if name not in self.working:
            raise unknown(self.noun, name, self.working)
        return self.working[name]


@cache
def _installed() -> EntryPoints:
    return entry_points()


@cache
def _package(distribution: Any) -> tuple[str, str]:
    return distribution.name, distribution.version


def claims(noun: str) -> dict[str, list[EntryPoint]]:
    """The entry points of the group `terrain.<noun>s`, by name, none of them loaded."""
    found = defaultdict(list)
    for point in sorted(_installed().select(group=f"terrain.{noun}s"), key=lambda point: point.name):
        found[point.name].append(point)
    return found


def load(points: list[EntryPoint], kind: type[T]) -> Plugin[T]:
    """Load the one plugin that claims a name."""
    packages = [_package(point.dist) for point in points]
    if len(points) > 1:
        raise TerrainError(f"{' and '.join(sorted(name for name, _ in packages))} claim its name; remove one")
    try:
        value = points[0].load()
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise TerrainError(f"{points[0].value} of {packages[0][0]} does not load ({cause})") from error
    if not isinstance(value, kind):
        raise TerrainError(f"{points[0].value} of {packages[0][0]} is not of type {kind.__name__}")
    return Plugin(points[0].name, value, *packages[0])


_GROUPS: dict[str, Group[Any]] = {}


def plugins(kind: type[T]) -> Group[T]:
    """Every plugin of a kind: the class `Adapter` stands for `terrain.adapters`, and so on."""
    noun = kind.__name__.lower()
    if noun not in _GROUPS:
        group: Group[T] = Group(noun)
        for name, points in claims(noun).items():
            try:
                group.working[name] = load(points, kind)
            except TerrainError as error:
                group.broken[name] = str(error)
        _GROUPS[noun] = group
    return _GROUPS[noun]
