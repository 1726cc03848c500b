"""A few thousand numbers for each weight, from which its distance to any other version of it follows.

Trainers delete old checkpoints, and a live model has no room for copies of itself. So each weight is summed
into buckets with fixed random signs (a count sketch). That is linear: the difference of two imprints is the
imprint of the difference, and it keeps norms and angles.
"""

import base64
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from terrain.algebra.backend import Array, Backend
from terrain.algebra.matrix import Matrix
from terrain.aliases import Json
from terrain.files import atomic_path
from terrain.measure import Metric, Statistic, Value
from terrain.model.sites import Address
from terrain.registry import OWN_PACKAGE, Plugin
from terrain.run.choice import Choice
from terrain.version import __version__

BUCKETS = 4096  # a norm is then right to 1/√(2·4096) = 1.1%, and a cosine to 1/√4096 = 0.016
_DEPTH = 32  # values that one tile adds to each bucket
_TILE = _DEPTH * BUCKETS
_PLACE = ["tensor", *Address._fields, "shape", "dtype"]


def sketch(w: Matrix) -> NDArray[np.float32]:
    """The same on every device. A weight that fits the buckets is kept as it is."""
    if w.size <= BUCKETS:
        return w.backend.get(w.row_block(slice(None))).reshape(-1).astype(np.float32)
    tiles = -(-w.size // _TILE)
    pattern, flips = _pattern(w.backend), _signs(1, tiles)
    together, total = max(1, w.backend.block // _TILE), 0
    for first in range(0, tiles, together):
        values = _tiles(w, first, min(together, tiles - first))
        sums = w.xp.einsum("tij,ij->tj", values, pattern)
        total += w.xp.sum(sums * w.backend.put(flips[first : first + together]), axis=0)
    return w.backend.get(total).astype(np.float32)


def _tiles(w: Matrix, first: int, count: int) -> Array:
    """Consecutive values in float64, as `[count, depth, buckets]`. Zeros follow the last."""
    width, start, stop = w.shape[1], first * _TILE, (first + count) * _TILE
    rows = w.row_block(slice(start // width, -(-stop // width)))
    values = w.double(rows.reshape(-1)[start % width :][: stop - start])
    if lacking := stop - start - values.shape[0]:
        values = w.xp.concat([values, w.backend.put(np.zeros(lacking))])
    return values.reshape(count, _DEPTH, BUCKETS)


def _signs(seed: int, rows: int) -> NDArray[np.int8]:
    """From a hash, since NumPy may change its generators and stored imprints have to stay comparable."""
    noise = hashlib.shake_128(bytes([seed])).digest(rows * BUCKETS // 8)
    return 2 * np.unpackbits(np.frombuffer(noise, np.uint8)).view(np.int8).reshape(rows, BUCKETS) - 1


@cache
def _pattern(on: Backend) -> Array:
    return on.put(_signs(0, _DEPTH).astype(np.float64))


def _measure(w: Matrix) -> Iterator[Value]:
    # Rows travel as JSON, where these numbers would take longer to print than to compute.
    yield Value("norm", w.norm, note=base64.b64encode(sketch(w).tobytes()).decode())


_METRIC = Metric(_measure, "tensor", {"norm": Statistic("The Frobenius norm, with the imprint as its note")})
# It runs in the tasks of a profile, so that a weight is read once. Its rows are taken out again.
IMPRINT = Choice("imprint", {}, Plugin("imprint", _METRIC, OWN_PACKAGE, __version__))


class Imprint(NamedTuple):
    """`place` has the columns that file a row under the weight. `norm` is exact, or None for NaN."""

    place: Json
    norm: float | None
    values: NDArray[np.float32]


@dataclass(frozen=True)
class Imprints:
    """Those of one checkpoint, by address."""

    weights: Mapping[Address, Imprint]

    @classmethod
    def from_rows(cls, rows: pa.Table) -> Imprints:
        """From the rows of `IMPRINT`."""
        weights = {}
        for row in rows.select([*_PLACE, "value", "note"]).to_pylist():
            packed = row["note"].partition(";")[0]  # the weight's own note may follow
            values = np.frombuffer(base64.b64decode(packed), np.float32)
            weights[_address(row)] = Imprint({name: row[name] for name in _PLACE}, row["value"], values)
        return cls(weights)

    @classmethod
    def load(cls, path: Path) -> Imprints:
        with path.open("rb") as file:
            index, values = json.loads(file.readline()), np.fromfile(file, np.float32)
        if len(values) != sum(length for _, _, length in index):
            raise ValueError("the file is cut short")
        parts = np.split(values, np.cumsum([length for _, _, length in index]))
        pairs = zip(index, parts, strict=False)
        return cls({_address(place): Imprint(place, norm, part) for (place, norm, _), part in pairs})

    def save(self, path: Path) -> None:
        """A line of JSON, and then the values."""
        index = [(each.place, each.norm, len(each.values)) for each in self.weights.values()]
        with atomic_path(path) as temporary, temporary.open("wb") as file:
            file.write(json.dumps(index).encode() + b"\n")
            file.writelines(each.values.tobytes() for each in self.weights.values())

    @cached_property
    def digest(self) -> str:
        """Equal for two checkpoints with the same weights, whatever their files are."""
        total = hashlib.sha256()
        for address in sorted(self.weights, key=str):
            total.update(str(address).encode() + self.weights[address].values.tobytes())
        return total.hexdigest()[:32]


def _address(place: Json) -> Address:
    return Address(*(place[name] for name in Address._fields))
