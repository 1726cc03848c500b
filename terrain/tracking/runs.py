"""From what the user names to a run's checkpoints, each with its step."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from terrain.checkpoint.opening import open_stored
from terrain.errors import TerrainError
from terrain.files import digest
from terrain.model.adapter import presets
from terrain.sources.names import Name, resolve, split_component
from terrain.sources.source import local_origin
from terrain.tracking import saves
from terrain.tracking.saves import Progress

_GENERIC = ("checkpoints", "lightning_logs", "ckpt", "ckpts")


@dataclass(frozen=True)
class Save:
    """One checkpoint. `where` is what opens it, and `trouble` says why it cannot be read.

    `origin` tells it from the run's others, and `fingerprint` changes with its contents. `written` is its time.
    """

    name: str
    where: Name
    progress: Progress
    origin: str = ""
    fingerprint: str = ""
    written: float = 0.0
    trouble: str | None = None

    def at(self, step: int | None) -> Save:
        return replace(self, progress=replace(self.progress, step=step))


@dataclass
class Run:
    """A folder, a list of models, or a pattern of revisions. `look` lists what it holds now."""

    given: Sequence[Name]
    component: str | None = None
    subfolder: str | None = None
    name: str = ""
    origin: str = ""
    numbered: bool = False  # nothing gave the steps, so they count the checkpoints
    _known: dict[str, Progress] = field(default_factory=dict)

    @classmethod
    def of(cls, run: Name | Sequence[Name], component: str | None, subfolder: str | None) -> Run:
        given = [run] if isinstance(run, str | os.PathLike) else run
        named = isinstance(given, Sequence) and all(isinstance(name, str | os.PathLike) for name in given)
        if not (named and given and all(map(os.fspath, given))):
            raise TerrainError("a run is a folder, a list of checkpoints, or owner/name@PATTERN")
        parts = [split_component(name, component) for name in given]
        return cls([name for name, _ in parts], parts[-1][1], subfolder)

    def look(self) -> list[Save]:
        """In order of step, and then of writing. Those whose step is unknown come last."""
        text = os.fspath(self.given[0])
        path = Path(os.path.abspath(os.path.expanduser(text)))
        if len(self.given) > 1:
            found = self._listed()
        elif not path.exists() and re.search(r"@.*[*?[]", text):
            found = self._revisions(text)
        elif path.is_dir() and not saves.is_one_checkpoint(path):
            found = self._in_folder(path)
        else:
            found = self._listed()
        return sorted(found, key=lambda save: (save.progress.step is None, save.progress.step, save.written))

    def _in_folder(self, folder: Path) -> list[Save]:
        self.name, self.origin = run_name(folder), local_origin(str(folder.resolve()))
        paths = saves.find_checkpoints(folder)
        found = dict(zip(paths, _in_one_unit([self._local(path) for path in paths]), strict=True))
        steps = {path: save.progress.step for path, save in found.items() if save.progress.step is not None}
        saves.require_one_run(folder, steps)
        for parent in {path.parent for path in steps}:
            if saves.count_within_epochs((path.name, steps[path]) for path in steps if path.parent == parent):
                raise TerrainError(
                    f"the steps in {parent} start again in each epoch; list the checkpoints in their order"
                )
        losses = {parent: saves.logged_losses(parent) for parent in {path.parent for path in steps}}
        for path, step in steps.items():
            if step in losses[path.parent]:
                progress = replace(found[path].progress, loss=losses[path.parent][step])
                found[path] = replace(found[path], progress=progress)
        return [
            replace(save, name=_text(path.relative_to(folder).as_posix())) for path, save in found.items()
        ]

    def _listed(self) -> list[Save]:
        """A first model without a step is the start. If others have none, the order given is all there is."""
        found = _in_one_unit([self._named(name) for name in self.given])
        steps = [save.progress.step for save in found if not save.trouble]
        if len(steps) > 1 and steps[0] is None and all(steps[1:]):
            found[0], steps[0] = found[0].at(0), 0
        self.numbered = None in steps or (len(steps) > 1 and len(set(steps)) == 1)
        self.numbered |= saves.count_within_epochs((save.name, save.progress.step) for save in found)
        last = Path(found[-1].where)
        if self.numbered:
            self.name, self.origin = found[-1].name, digest([save.origin for save in found])
            return [save.at(index) for index, save in enumerate(found)]
        if last.exists():
            self.name = run_name(last.parent)
            self.origin = local_origin(
                str(last.parent.resolve() / (saves.name_pattern(last.name) or last.name))
            )
        else:
            self.origin = os.fspath(found[-1].where).partition("@")[0]
            self.name = self.origin.rpartition("/")[2]
        return found

    def _revisions(self, text: str) -> list[Save]:
        from terrain.sources.hub import revisions

        self.origin, _, pattern = text.partition("@")
        self.name = self.origin.rpartition("/")[2]
        repo = "/".join(self.origin.split("/")[:2])
        return [
            Save(name, f"{self.origin}@{name}", Progress(saves.step_in_name(name)), name, f"{repo}@{commit}")
            for name, commit in revisions(repo, pattern).items()
        ]

    def _named(self, name: Name) -> Save:
        if (path := Path(os.path.abspath(os.path.expanduser(name)))).exists():
            return self._local(path)
        source = resolve(
            name, presets(), subfolder=self.subfolder, component=self.component, download="config"
        )
        step = saves.step_in_name("".join(re.split("([/@])", os.fspath(name))[3:]))
        return Save(source.name, name, Progress(step), source.origin, source.fingerprint)

    def _local(self, path: Path) -> Save:
        """Only headers are read, and those once."""
        stated = saves.trainer_progress(path)
        save = Save(_text(path.name), path, stated or Progress(saves.step_in_name(path.name)))
        try:
            source = resolve(path, {}, subfolder=self.subfolder, component=self.component)
            written = max(file.stat().st_mtime for file in source.files)
            save = replace(save, origin=source.origin, fingerprint=source.fingerprint, written=written)
            if not stated and source.fingerprint not in self._known:
                self._known[source.fingerprint] = saves.own_progress(path, open_stored(source).config)
        except (TerrainError, OSError) as error:
            return replace(save, trouble=explain(error, path))
        return replace(save, progress=stated or self._known[source.fingerprint])


def explain(error: Exception, checkpoint: Name) -> str:
    """The cause, without the folders above the checkpoint."""
    text, path = str(error).partition("\n")[0], Path(checkpoint)
    with suppress(OSError):
        for folder in (path.parent.resolve(), path.parent) if path.is_absolute() else ():
            text = text.replace(f"{folder}{os.sep}", "")
    return _text(text)


def _in_one_unit(found: Sequence[Save]) -> list[Save]:
    """The epoch inside a `best.pt` has no place among steps, or among names that may count epochs from 1."""
    if all(save.progress.by_epoch or save.progress.step is None for save in found):
        return list(found)
    return [save.at(None) if save.progress.by_epoch else save for save in found]


def run_name(folder: Path) -> str:
    """A folder called `checkpoints` or `version_0` says too little."""
    parts = [part for part in folder.parts[1:] if part not in _GENERIC] or ["run"]
    return _text("-".join(parts[-2:] if parts[-1].startswith("version_") else parts[-1:]))


def _text(name: str) -> str:
    """A file's name need not be UTF-8, and a table's text must."""
    return name.encode(errors="replace").decode()
