"""Follow a training run through its checkpoints."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack

from terrain.api.checking import ignored_kinds
from terrain.api.following import Follower
from terrain.api.keywords import Keywords
from terrain.api.options import Names, Options
from terrain.api.recording import Recorder, tracked_metrics
from terrain.errors import TerrainError
from terrain.results.result import RUN, Result, StoredRun, read
from terrain.results.store import Out, names_a_file
from terrain.sources.names import Name
from terrain.tracking.runs import Run, Save


def track(
    run: Name | Sequence[Name],
    *,
    watch: bool = False,
    timeout: float | None = None,
    on_update: Callable[[Result], object] | None = None,
    ignore: Names = None,
    name: str | None = None,
    **options: Unpack[Keywords],
) -> Result:
    """When and where did a training run break? Measure its new checkpoints, and add them to its table.

    Args:
        run: A trainer's output folder, a list of checkpoints, revisions on the Hub as `owner/name@step*`, or a
            table that was stored before.
        watch: Go on looking for checkpoints, until the transformers Trainer has saved its last.
        timeout: With `watch`, also end once nothing new has come for this many seconds.
        on_update: With `watch`, it is given the result whenever that has grown. A true answer ends the watch.
        ignore: Findings to accept, each as `KIND` or `KIND:GLOB`.
        name: What to call the run.
        options: Those of `profile`.

    Returns:
        One table with a `step` column. Each of its `findings` has a `step` and a `tensor`.

    Example:
        >>> for finding in terrain.track("runs/small").findings:
        ...     print(finding.step, finding.tensor, finding.kind)
    """
    chosen = Options.of(track, options)
    metrics = tracked_metrics(chosen, usual=True)
    if chosen.revision:
        raise TerrainError("a run's revisions are named with a pattern, as in owner/name@step*")
    if timeout is not None and not watch:
        raise TerrainError("--timeout needs --watch")
    if isinstance(run, str | os.PathLike) and names_a_file(run):
        return _stored(Path(run), ignore)
    source = Run.of(run, chosen.component, chosen.subfolder)
    if watch:
        _require_place(source)
    found = source.look()
    with _place(chosen.out) as out:
        chosen = replace(chosen, component=source.component)
        follower = Follower(source, Recorder(name or source.name, source.origin, RUN, out, chosen, metrics))
        if watch:
            found = follower.watch(found, timeout, lambda: on_update and on_update(follower.result(ignore)))
        if follower.afresh or not follower.table.slot.path.exists():  # a table outlives its checkpoints
            _require_checkpoints(source, found)
        follower.take(found)
        return follower.result(ignore, temporary=chosen.out is None)


@contextmanager
def _place(out: Out) -> Iterator[Path]:
    if out is not None:
        yield Path(out)
    else:
        with TemporaryDirectory() as folder:
            yield Path(folder)


def _stored(path: Path, ignore: Names) -> Result:
    if not isinstance(read(path), StoredRun):
        raise TerrainError(f"{path} is not the table of a run")
    return StoredRun(path, {"ignore": ignored_kinds(ignore)}, reused=True)


def _require_place(run: Run) -> None:
    """Waiting for a folder to appear would wait for ever on a mistyped name."""
    first, *others = (os.fspath(name) for name in run.given)
    if not (others or "@" in first or os.path.exists(os.path.expanduser(first))):
        raise TerrainError(
            f"no such folder: {first}. To watch a run that has yet to start, make its folder first"
        )


def _require_checkpoints(run: Run, found: Sequence[Save]) -> None:
    if not found:
        raise TerrainError(f"{run.given[0]} holds no checkpoints")
    if all(save.progress.step is None for save in found):
        raise TerrainError(
            found[0].trouble
            or f"nothing says at which step {found[0].name} was saved; list the checkpoints in their order"
        )
