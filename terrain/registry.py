"""Plugins, found through entry points and loaded when first asked for."""

import hashlib
import inspect
import re
import runpy
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from pathlib import Path
from typing import Any, NamedTuple

from terrain.errors import TerrainError, first_line, unknown
from terrain.files import digest

OWN_PACKAGE = "model-terrain"
_IMPORT = re.compile(
    r"^\s*(?:from|import) (?!terrain |collections|typing|numpy)([^(\n]*(?:\([^)]*)?)", re.MULTILINE
)


@dataclass(frozen=True)
class Plugin[Kind]:
    """One plugin, under the name of its entry point, with the package and release that it came from."""

    name: str
    value: Kind
    package: str
    release: str

    @cached_property
    def version(self) -> str:
        """The package's release and a hash of the plugin's code, which an editable install can change."""
        function: Any = getattr(self.value, "function", self.value)
        try:
            source = Path(inspect.getsourcefile(getattr(function, "func", function)) or "")
        except TypeError:  # a callable object has no file
            source = Path()
        code = [hashlib.sha256(file.read_bytes()).hexdigest() for file in _with_imports(source)]
        return f"{self.package} {self.release} {digest(code)[:8]}"


def _with_imports(source: Path) -> list[Path]:
    """A file and the modules of its own package or folder that it imports, directly or not."""
    top = source.parent
    while (top.parent / "__init__.py").is_file():
        top = top.parent
    files = [source] if source.is_file() else []
    for file in files:  # it grows as imports are found
        for statement in _IMPORT.findall(file.read_text(errors="replace")):
            folders = {top, *file.parents[:2]}
            for name in re.findall(r"\w+", statement):
                folders |= {folder / name for folder in folders if (folder / name).is_dir()}
                named = {path for f in folders for path in (f / f"{name}.py", f / name / "__init__.py")}
                files += sorted(path for path in named if path.is_file() and path not in files)
    return files


class Fault(NamedTuple):
    """Why a package's plugin is not in use."""

    name: str
    package: str
    cause: str


@dataclass
class Group[T]:
    """The plugins of one kind: those that loaded, and why each of the others did not."""

    noun: str
    working: dict[str, Plugin[T]] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)

    def __getitem__(self, name: str) -> Plugin[T]:
        if name in self.working:
            return self.working[name]
        if fault := next((fault for fault in self.faults if fault.name == name), None):
            raise TerrainError(f"the {self.noun} {name!r} is broken: {fault.cause}")
        raise unknown(self.noun, name, self.working)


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


def _load[T](point: EntryPoint, kind: type[T], rivals: list[str]) -> Plugin[T]:
    """terrain's own plugins keep their names. Of other packages that claim one name, none gets it."""
    package, release = _package(point.dist)
    if OWN_PACKAGE in rivals and package != OWN_PACKAGE:
        raise TerrainError(f"terrain's own plugin keeps this name; rename the entry point in {package}")
    if len(rivals) > 1 and package != OWN_PACKAGE:
        raise TerrainError(f"{' and '.join(sorted(rivals))} claim its name; remove one")
    try:
        value = point.load()
    except (Exception, SystemExit) as error:
        raise TerrainError(f"{point.value} of {package} does not load ({_cause(error)})") from error
    if not isinstance(value, kind):
        decorator = "file_format" if kind.__name__ == "Format" else kind.__name__.lower()
        advice = "" if kind.__name__ in ("Command", "Page") else f"; decorate it with @terrain.{decorator}"
        raise TerrainError(f"{point.value} of {package} is not of type {kind.__name__}{advice}")
    return Plugin(point.name, value, package, release)


def _cause(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


_GROUPS: dict[str, Group[Any]] = {}


def plugins[T](kind: type[T]) -> Group[T]:
    """Every plugin of a kind: the class `Adapter` stands for `terrain.adapters`, and so on."""
    noun = kind.__name__.lower()
    if noun not in _GROUPS:
        group: Group[T] = Group(noun)
        for name, points in claims(noun).items():
            packages = [_package(point.dist)[0] for point in points]
            for point, package in zip(points, packages, strict=True):
                try:
                    group.working[name] = _load(point, kind, packages)
                except TerrainError as error:
                    group.faults.append(Fault(name, package, str(error)))
        _GROUPS[noun] = group
    return _GROUPS[noun]


def drafts[T](path: str, *kinds: type[T]) -> list[Plugin[T]]:
    """The plugins that the user's own Python file defines; or, if it defines none, those that it imports."""
    if not Path(path).is_file():
        raise TerrainError(f"no such file: {path}")
    try:
        names = runpy.run_path(path)
    except (Exception, SystemExit) as error:
        raise TerrainError(f"{path} does not load ({_cause(error)})") from error
    found: list[Plugin[Any]] = [
        Plugin(name, value, "draft", Path(path).name)
        for name, value in names.items()
        if isinstance(value, kinds)
    ]
    return [plugin for plugin in found if plugin.value.function.__module__ == names["__name__"]] or found
