"""From the models and folders that the user names to their fingerprints, stored or fresh."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from urllib.parse import quote

from terrain.aliases import Json
from terrain.api.options import Options
from terrain.errors import TerrainError
from terrain.files import digest, without_home
from terrain.kinship import store
from terrain.kinship.fingerprint import Fingerprint
from terrain.model.adapter import presets
from terrain.model.loading import Model, load
from terrain.model.lora_loading import split_updates
from terrain.run.fingerprinting import FingerprintTask, take_fingerprints
from terrain.sources.names import resolve, split_component
from terrain.sources.source import Source
from terrain.sources.zoos import models_in, run_and_step
from terrain.version import __version__

FOLDER = "fingerprints"


@dataclass
class Collection:
    """`folder` holds the stored fingerprints. `unread` has the members of a folder that could not be read."""

    run: Options
    folder: Path | None
    unread: dict[str, str] = field(default_factory=dict)
    _found: dict[str, Fingerprint] = field(default_factory=dict)  # by origin
    _tasks: dict[str, FingerprintTask] = field(default_factory=dict)

    def add(self, given: object) -> list[str]:
        """The origins of a model, of the models in a folder, or of the stored ones that were once there."""
        if not isinstance(given, str | os.PathLike):
            return [self._add(given)]
        path = Path(os.path.expanduser(given))
        if path.suffix == store.SUFFIX and path.is_file():
            return self._keep([store.load(path)])
        if not (os.fspath(given) and path.is_dir()):
            try:
                return [self._add(given)]
            except TerrainError:
                if not path.exists() and (gone := self._once_at(path, os.fspath(given))):
                    return self._keep(gone)
                raise
        members = [path] if self.run.subfolder else models_in(path)
        origins = [self._add(given)] if members == [path] else [*self._members(members, path)]
        origins += self._keep([*_stored_in(path), *_stored_in(path / FOLDER)])
        origins = origins or self._keep(self._once_at(path, ""))
        return origins if origins or self.unread else [self._add(given)]  # which says what is wrong with it

    def add_stored(self) -> list[str]:
        return self._keep(self._stored)

    def fingerprints(self, order: Sequence[str]) -> dict[str, Fingerprint]:
        """By origin. The models that have none stored are read now, and namesakes are numbered in this order."""
        take_fingerprints(list(self._tasks.values()), self.run.workers, self.run.memory)
        self._tasks.clear()
        found = {origin: self._found[origin] for origin in order}
        counts, named = Counter(each.name for each in found.values()), {}
        taken = set(counts)
        for origin, each in found.items():
            name, number = each.name, 0
            while counts[each.name] > 1 and name in taken:
                number += 1
                name = f"{each.name}-{number}"
            taken.add(name)
            named[origin] = replace(each, name=name, key=digest(each.key, name)[:16])
        return named

    def _members(self, members: Sequence[Path], folder: Path) -> Iterator[str]:
        for member in members:
            try:
                yield self._add(member)
            except TerrainError as error:
                self.unread[member.relative_to(folder).as_posix()] = without_home(
                    str(error).replace(f"{folder.absolute()}{os.sep}", "")
                )

    def _add(self, given: object) -> str:
        """A stored fingerprint is found without describing the model, which would take longer than the rest."""
        run = self.run
        where: Json = {"revision": run.revision, "subfolder": run.subfolder, "download": "stream"}
        named, *updates = split_updates(given)
        if isinstance(named, str | os.PathLike) and not updates:
            name, component = split_component(named, run.component)
            if origin := self._reuse(resolve(name, presets(), component=component, **where), component):
                return origin
        model = load(given, component=run.component, adapter=run.adapter, **where)
        model.require_values()
        key, path = digest(model.origin), None
        if model.source:
            component = split_component(named, run.component)[1] if isinstance(named, str) else run.component
            if updates and (origin := self._reuse(model.source, component)):
                return origin
            key, path = self._place(model.source, component)
        self._tasks[model.origin] = FingerprintTask((), 0, model, partial(self._store, model, key, path))
        return model.origin

    def _reuse(self, source: Source, component: str | None) -> str | None:
        path = self._place(source, component)[1]
        if path and path.exists() and not (self.run.force or self.run.adapter):
            with suppress(TerrainError):  # a corrupt one is made again
                stored = store.load(path)
                self._found[stored.facts["origin"]] = stored
                return stored.facts["origin"]
        return None

    def _store(self, model: Model, key: str, path: Path | None, taken: Fingerprint) -> None:
        # Less the lists of tensors, which in a zoo would outweigh all the rest.
        facts: Json = model.record() | {"tied": {}, "skipped": {}, "head_sizes": {}, "places": []}
        if source := model.source:
            first = source.files[0]
            places = [source.repo] if source.repo else [first, *first.parents[:4]]
            facts["places"] = [digest(place) for place in places]
            home = source.folder.parent if source.name == source.folder.name else source.folder
            if found := run_and_step(source.name, source.repo or str(home)):
                taken = replace(taken, run=digest(found[0]), step=found[1])
        self._found[model.origin] = taken = replace(taken, key=key, facts=facts)
        if path:
            store.save(taken, path)

    def _place(self, source: Source, component: str | None) -> tuple[str, Path | None]:
        """The key of a model's fingerprint, and its file."""
        key = digest(
            store.FORMAT, __version__, source.origin, source.fingerprint, component, self.run.adapter
        )
        stem = quote(source.name, safe="@+", errors="replace")[:60]
        return key, self.folder and self.folder / f"{stem}-{key[:12]}{store.SUFFIX}"

    def _keep(self, found: Sequence[Fingerprint]) -> list[str]:
        return [self._found.setdefault(each.facts["origin"], each).facts["origin"] for each in found]

    @cached_property
    def _stored(self) -> list[Fingerprint]:
        return _stored_in(self.folder) if self.folder else []

    def _once_at(self, path: Path, name: str) -> list[Fingerprint]:
        places = {digest(os.path.abspath(path)), digest(name)}
        return [each for each in self._stored if each.name == name or places & set(each.facts["places"])]


def _stored_in(folder: Path) -> list[Fingerprint]:
    """Of each model, the latest."""
    paths = sorted(folder.glob(f"*{store.SUFFIX}"), key=lambda path: (path.stat().st_mtime_ns, path))
    return list({each.facts["origin"]: each for each in map(store.load, paths)}.values())
