"""The small files that stand beside a model's weights, such as its tokenizer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from terrain import limits
from terrain.errors import TerrainError
from terrain.sources.source import Source


def companions(source: Source, names: Sequence[str]) -> Iterator[Path]:
    """Those of these files that the model has: the ones on disk first, and then any that the Hub gives."""
    yield from (source.folder / name for name in names if (source.folder / name).is_file())
    if not source.repo or source.warnings:  # a warning means that the Hub could not be asked
        return
    for name in reversed(names):
        with suppress(TerrainError), _fetched(source, name) as path:
            yield path


@contextmanager
def _fetched(source: Source, name: str) -> Iterator[Path]:
    """A streamed model leaves nothing in the Hub cache, so its file lasts only as long as the block."""
    from terrain.sources.hub import download_file
    from terrain.sources.remote import RemoteFile

    place = str(source.repo), str(source.revision), "/".join(filter(None, [source.subfolder, name]))
    if not source.streamed:
        yield download_file(*place)
        return
    file = RemoteFile(*place)
    limits.check(f"the size of {file}", file.size, limits.JSON_BYTES)
    with TemporaryDirectory() as folder:
        file.read(0, file.size).tofile(path := Path(folder, name))
        yield path
