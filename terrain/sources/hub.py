"""A model on the Hugging Face Hub, or in its cache."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from terrain.errors import TerrainError, first_line
from terrain.files import atomic_path
from terrain.sources.local import listing
from terrain.sources.selection import select
from terrain.sources.source import Download, Source


class Unavailable(TerrainError):
    """The Hub cannot be reached, or does not give this repository out."""


def from_hub(
    repo: str, inside: str, revision: str | None, component: str | None, download: Download
) -> Source:
    """Fetch one set of weights at one commit."""
    ref = revision or "main"
    cache = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    pointer = cache / "refs" / ref
    cached = pointer.read_text().strip() if pointer.is_file() else ref

    def build(commit: str, names: Collection[str], fetch: Callable[[str], Path]) -> Source:
        snapshot = cache / "snapshots" / commit
        chosen = select(f"{repo}/{inside}".rstrip("/"), names, inside, component, fetch)
        remote = {"all": (), "headers": (".safetensors",), "config": ("",)}[download]
        files = [snapshot / name if name.endswith(remote) else fetch(name) for name in chosen.weights]
        name = "-".join(filter(None, [repo.rpartition("/")[2], *inside.split("/")]))
        suffix = f"@{revision}" if revision else ""
        return Source(
            name=name.removesuffix(Path(chosen.weights[0]).suffix) + suffix,
            origin=f"{repo}/{chosen.weights[0]}{suffix}",
            fingerprint=f"{repo}@{commit}",
            folder=snapshot / chosen.folder,
            files=tuple(files),
            config=chosen.config,
            index=chosen.index,
            repo=repo,
            revision=commit,
            subfolder=chosen.folder or None,
            component=chosen.component,
        )

    try:
        commit, names = _list(repo, ref)
        source = build(commit, names, lambda name: _download(repo, commit, name, cache))
    except Unavailable as unavailable:
        snapshot = cache / "snapshots" / cached
        try:
            return build(cached, listing(snapshot, inside.count("/") + 3), snapshot.joinpath)
        except TerrainError:
            raise unavailable from unavailable.__cause__
    if commit != cached and all(file.is_file() for file in source.files):
        # A download pinned to a commit does not record the branch, which an offline run has to look up.
        with atomic_path(pointer) as temporary:
            temporary.write_text(commit)
    return source


def remote_header(source: Source, file: Path) -> dict[str, Any]:
    """The header of a safetensors file that has not been downloaded."""
    from huggingface_hub import HfApi

    name = "/".join(filter(None, [source.subfolder, file.name]))
    with _explained(str(source.repo)):
        found = HfApi().parse_safetensors_file_metadata(str(source.repo), name, revision=source.revision)
    return {key: vars(tensor) for key, tensor in found.tensors.items()}


def _list(repo: str, ref: str) -> tuple[str, set[str]]:
    if constants.HF_HUB_OFFLINE:
        raise Unavailable(f"{repo} is not in the Hub cache, and HF_HUB_OFFLINE forbids a download")
    from huggingface_hub import HfApi

    with _explained(repo):
        info = HfApi().model_info(repo, revision=ref, timeout=10)
    return str(info.sha), {file.rfilename for file in info.siblings or ()}


def _download(repo: str, commit: str, name: str, cache: Path) -> Path:
    if (path := cache / "snapshots" / commit / name).is_file():
        return path
    from huggingface_hub import hf_hub_download

    with _explained(repo):
        return Path(hf_hub_download(repo, name, revision=commit))


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    access = f"accept its terms at https://huggingface.co/{repo}, then run `hf auth login` or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError as error:
        raise Unavailable(f"{repo} is gated: {access}") from error
    except errors.RevisionNotFoundError as error:
        raise TerrainError(f"{repo} has no such revision on the Hub") from error
    except errors.HFValidationError as error:
        raise Unavailable(f"{repo} is neither a path nor a Hub id") from error
    except errors.HfHubHTTPError as error:
        raise Unavailable(
            f"the Hub does not give out {repo} (HTTP {error.response.status_code}). "
            f"Check the name; if it is gated or private, {access}"
        ) from error
    except Exception as error:  # the HTTP client, and so its exceptions, differ between hub releases
        if isinstance(error, OSError) and error.filename:
            raise
        raise Unavailable(
            f"cannot download {repo}, and it is not cached. Check the network ({first_line(error)})"
        ) from error
