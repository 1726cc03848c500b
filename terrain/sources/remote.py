"""A file that stays on the Hub, and is read by range requests."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import urlsplit

import numpy as np
from huggingface_hub import HfFileMetadata, constants, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from terrain.errors import TerrainError
from terrain.sources.ahead import connections, read_distant
from terrain.sources.hub_errors import RETRIED, explained, pause, persist, status_of
from terrain.sources.ranges import Bytes, DistantFile

WAITS = (0.5, 1, 2, 4, 8, 16, 30)  # seconds, between attempts that bring no byte
_SILENCE = 30  # seconds without a byte, after which a connection is given up


@dataclass(frozen=True, repr=False)
class RemoteFile(DistantFile):
    """The file `path` of a repository, at one commit. Unless it is `streamed`, only its header is wanted."""

    repo: str
    commit: str
    path: str
    streamed: bool = field(default=False, compare=False)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def size(self) -> int:
        return _locate(self).size or 0

    @property
    def at_hand(self) -> bool:
        return self.streamed

    @property
    def url(self) -> str:
        """Its address on the Hub, which may redirect to where the bytes are."""
        return hf_hub_url(self.repo, self.path, revision=self.commit)

    def read(self, offset: int, count: int) -> Bytes:
        if offset + count > self.size:
            raise self.corrupt("a range lies past its end")
        return read_distant(self, offset, count)

    def read_many(self, ranges: Sequence[tuple[int, int]]) -> list[Bytes]:
        return list(connections().map(lambda wanted: self.fetch(*wanted), ranges))

    def fetch(self, offset: int, count: int) -> Bytes:
        """A broken connection goes on from the last byte that came."""
        received, waits, renewed = bytearray(), list(WAITS), False
        while len(received) < count:
            before = len(received)
            try:
                self._receive(offset + before, count - before, received)
            except TerrainError:
                raise
            except Exception as error:  # the HTTP client, and so its exceptions, differ between hub releases
                if len(received) > before:
                    waits = list(WAITS)
                    continue
                if status_of(error) not in (None, *RETRIED):
                    if renewed:
                        with explained(self.repo):
                            raise
                    _locate.cache_clear()  # a signed address expires
                    renewed = True
                    continue
                if not waits:
                    raise self._lost(error) from error
                pause(error, waits.pop(0))
        return np.frombuffer(received, np.uint8)

    def _receive(self, offset: int, count: int, received: bytearray) -> None:
        """Append what one request brings."""
        location, wanted = _locate(self).location, f"{offset}-{offset + count - 1}"
        headers = build_hf_headers() | {"Range": f"bytes={wanted}", "Accept-Encoding": "identity"}
        if urlsplit(location)[:2] != urlsplit(self.url)[:2]:
            headers.pop("authorization", None)  # the token is for the Hub alone
        with get_session().stream("GET", location, headers=headers, timeout=_SILENCE) as response:
            hf_raise_for_status(response)
            whole = response.status_code == 200 and (offset, count) == (0, self.size)
            sent = response.headers.get("Content-Range", f"bytes {wanted}/")
            if not whole and not (response.status_code == 206 and sent.startswith(f"bytes {wanted}/")):
                raise TerrainError(f"the server does not send ranges of {self}; download the model instead")
            stop = len(received) + count
            for chunk in response.iter_bytes():
                received += chunk
                if len(received) > stop:
                    raise TerrainError(f"the server sent more of {self} than was asked for")
            if len(received) < stop:
                raise ConnectionError("the answer ended early")

    def _lost(self, error: Exception) -> TerrainError:
        cause = f"HTTP {status}" if (status := status_of(error)) else type(error).__name__
        return TerrainError(f"cannot read {self} from the Hub ({cause}); run the command again to go on")

    def __str__(self) -> str:
        return f"{self.repo}/{self.path}"


@lru_cache(maxsize=4096)
def _locate(file: RemoteFile) -> HfFileMetadata:
    """The size, and the address to fetch from: the Hub limits the rate of requests that go through it."""
    with explained(file.repo):
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        return persist(lambda: get_hf_file_metadata(file.url, timeout=timeout), WAITS, [None, *RETRIED])
