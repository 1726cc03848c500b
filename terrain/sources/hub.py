"""A model on the Hugging Face Hub, or in its cache."""

import shutil
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download
from huggingface_hub.file_download import repo_folder_name

from terrain.aliases import Json
from terrain.errors import TerrainError
from terrain.files import parse_json, read_json
from terrain.sources.hub_errors import Unavailable, explained, persist
from terrain.sources.local import listing
from terrain.sources.remote import RemoteFile
from terrain.sources.selection import select
from terrain.sources.source import Download, Source

_WAITS = (0.5, 1, 2)  # seconds


def from_hub(
    repo: str, inside: str, revision: str | None, component: str | None, download: Download
) -> Source:
    """Find one set of weights at one commit, and fetch as much of it as `download` says."""
    ref = revision or "main"
    cached = _cached_commit(repo, ref)

    def build(commit: str, names: Collection[str], read: Callable[[str], Json]) -> Source:
        snapshot = _snapshot(repo, commit)
        chosen = select(f"{repo}/{inside}".rstrip("/"), names, inside, component, read)
        name = "-".join(filter(None, [repo.rpartition("/")[2], *inside.split("/")]))
        suffix = f"@{revision}" if revision else ""
        return Source(
            name=name.removesuffix(Path(chosen.weights[0]).suffix) + suffix,
            origin=f"{repo}/{chosen.weights[0]}{suffix}",
            fingerprint=f"{repo}@{commit}",
            folder=snapshot / chosen.folder,
            files=tuple(snapshot / name for name in chosen.weights),
            config=chosen.config,
            index=chosen.index,
            repo=repo,
            revision=commit,
            subfolder=chosen.folder or None,
            component=chosen.component,
            beside=chosen.beside,
            adapters_beside=chosen.adapters_beside,
        )

    try:
        commit, sizes = _list(repo, ref)
        source = build(commit, sizes, lambda name: _read_json(repo, commit, name, download))
        if download == "all":
            _download_weights(source, sizes)
    except Unavailable as unavailable:
        if cached is None:
            raise
        snapshot = _snapshot(repo, cached)
        try:
            source = build(
                cached, listing(snapshot, inside.count("/") + 3), lambda name: read_json(snapshot / name)
            )
        except TerrainError:
            raise unavailable from unavailable.__cause__
        used = f"{source.files[0].name} as cached at commit {cached[:10]}"
        return replace(
            source, warnings=(f"{unavailable.brief}, so this is {used}; the Hub may have another.",)
        )
    if download != "stream" and commit != cached and all(file.is_file() for file in source.files):
        with suppress(TerrainError), explained(repo):
            HfApi().resolve_revision(repo, revision=ref)  # records the branch, for an offline run to look up
    return replace(source, streamed=download == "stream")


def revisions(repo: str, pattern: str) -> dict[str, str]:
    """The commit of each branch and tag whose name matches."""
    if constants.HF_HUB_OFFLINE:
        raise Unavailable(f"HF_HUB_OFFLINE forbids listing the revisions of {repo}; name them one by one")
    with explained(repo):
        refs = persist(lambda: HfApi().list_repo_refs(repo), _WAITS)
    found = {
        ref.name: ref.target_commit for ref in (*refs.tags, *refs.branches) if fnmatchcase(ref.name, pattern)
    }
    if not found:
        raise TerrainError(f"{repo} has no branch or tag that matches {pattern}")
    return found


def _cached_commit(repo: str, ref: str) -> str | None:
    try:
        return HfApi().resolve_revision(repo, revision=ref, local_files_only=True).resolved
    except errors.RevisionResolutionError, errors.HFValidationError:
        return None


def _snapshot(repo: str, commit: str) -> Path:
    """huggingface_hub alone writes there."""
    return Path(
        constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"), "snapshots", commit
    )


def _list(repo: str, ref: str) -> tuple[str, dict[str, int]]:
    """The commit, and the size of each file."""
    if constants.HF_HUB_OFFLINE:
        message = f"{repo} is not in the Hub cache, and HF_HUB_OFFLINE forbids a download"
        raise Unavailable(message, "HF_HUB_OFFLINE is set")
    with explained(repo):
        info = persist(
            lambda: HfApi().model_info(repo, revision=ref, timeout=10, files_metadata=True), _WAITS
        )
    return str(info.sha), {file.rfilename: file.size or 0 for file in info.siblings or ()}


def _read_json(repo: str, commit: str, name: str, download: Download) -> Json:
    if download != "stream" or (_snapshot(repo, commit) / name).is_file():
        return read_json(download_file(repo, commit, name))
    file = RemoteFile(repo, commit, name)
    return parse_json(str(file), file.size, lambda: file.read(0, file.size).tobytes())


def _download_weights(source: Source, sizes: Mapping[str, int]) -> None:
    """Nothing is started that the disk cannot hold."""
    repo, commit = str(source.repo), str(source.revision)
    snapshot = _snapshot(repo, commit)
    names = [file.relative_to(snapshot).as_posix() for file in source.files]
    needed = sum(sizes[name] for name in names if not _in_cache(snapshot, name, sizes[name]))
    free = shutil.disk_usage(next(folder for folder in snapshot.absolute().parents if folder.exists())).free
    if needed > free:
        raise TerrainError(
            f"{repo} needs {needed / 1e9:,.1f} GB in the Hub cache, and its disk has {free / 1e9:,.1f} GB free. "
            "Add --stream to read it without storing it, or point HF_HUB_CACHE at another disk"
        )
    for name in names:
        download_file(repo, commit, name)


def _in_cache(snapshot: Path, name: str, size: int) -> bool:
    """At this commit, or evidently at another: a new README does not bring the weights again."""
    copies = (other / name for other in snapshot.parent.glob("*"))
    return any(copy.is_file() and copy.stat().st_size == size for copy in copies)


def download_file(repo: str, commit: str, name: str) -> Path:
    """One file's place in the Hub cache, into which it is fetched if need be."""
    with explained(repo):
        return Path(hf_hub_download(repo, name, revision=commit))
