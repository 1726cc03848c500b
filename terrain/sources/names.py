"""Tell paths, presets and Hub ids apart."""

import os
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from terrain.errors import TerrainError, unknown
from terrain.sources.local import from_path
from terrain.sources.selection import is_weights
from terrain.sources.source import Download, Preset, Source

Name = str | os.PathLike[str]


def split_component(name: Name, component: str | None = None) -> tuple[Name, str | None]:
    """`NAME#unet` names one model of a pipeline or file."""
    if isinstance(name, str) and "#" in name and not os.path.exists(name):
        name, _, component = name.rpartition("#")
    return name, component


def resolve(
    name: Name,
    presets: Mapping[str, Preset],
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    component: str | None = None,
    download: Download = "all",
) -> Source:
    """Resolve a path, a preset or `owner/repo[/subfolder or file][@revision]`, tried in that order."""
    text = os.fspath(name)
    if not text:
        raise TerrainError("the model's name is empty")
    path = Path(os.path.expanduser(text))
    spec, _, pinned = text.partition("@")
    revision = pinned or revision
    preset = presets.get(spec.lower())
    # A folder without weights does not hide the preset of its name.
    means_preset = preset and os.path.isdir(path) and not any(map(is_weights, os.listdir(path)))
    if os.path.exists(path) and not means_preset:
        if not (path := path / (subfolder or "")).exists():
            raise TerrainError(f"no such folder: {path}")
        return from_path(path, component)
    parts = spec.strip("/").split("/")
    if isinstance(name, os.PathLike) or text[0] in "./~" or (len(parts) < 3 and is_weights(spec)):
        raise TerrainError(f"no such file or folder: {text}")

    from terrain.sources.hub import from_hub
    from terrain.sources.hub_errors import Unavailable

    repo, inside = (preset.repo, [preset.subfolder]) if preset else ("/".join(parts[:2]), [*parts[2:]])
    where = "/".join(filter(None, [*inside, subfolder])).strip("/")
    try:
        source = from_hub(repo, where, revision, component, download)
    except Unavailable as error:
        if preset or (len(parts) > 1 and not os.path.isdir(parts[0])):
            near = get_close_matches(repo, [p.repo for p in presets.values()], n=1, cutoff=0.9)
            if near and near != [repo]:
                raise TerrainError(f"{error}. Did you mean {near[0]}?") from error
            raise
        if len(parts) > 1:
            raise TerrainError(f"no such file or folder: {text}; and {error}") from error
        advice = "Give a preset (see `terrain list`), a Hub id such as owner/name, or a path."
        raise unknown("model", text, presets, advice) from error
    if preset:
        return replace(source, name=spec.lower() + (f"@{revision}" if revision else ""))
    return source
