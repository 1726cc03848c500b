"""The one interface behind which every format is read."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from terrain.aliases import Json
from terrain.errors import TerrainError
from terrain.sources.ranges import File, Span

Floats = NDArray[np.floating]
# The order of a kernel's first two axes. A transposed convolution has "in, out".
Axes = Literal["out, in", "in, out", "unknown"]

# Unit roundoff of each type that holds real numbers as they are.
ROUNDOFF = {
    "float64": 2.0**-53,
    "float32": 2.0**-24,
    "float16": 2.0**-11,
    "bfloat16": 2.0**-8,
    "float8_e4m3fn": 2.0**-4,
    "float8_e4m3fnuz": 2.0**-4,
    "float8_e5m2": 2.0**-3,
    "float8_e5m2fnuz": 2.0**-3,
}
_FEW = 2**13  # values, which a plain cast converts soonest


@dataclass(frozen=True, eq=False)
class Tensor(ABC):
    """A picklable description of stored numbers.

    A subclass is a frozen dataclass with `eq=False`, at the top level of its module, that defines `read`. One
    with a `dtype` of its own also defines `roundoff`. Its `repr` goes into the model's fingerprint, so its
    fields are plain values, tensors and files.

    Example:
        @dataclass(frozen=True, eq=False)
        class Doubled(Tensor):
            half: Tensor

            def read(self, rows=slice(None)):
                return 2 * self.half.read(rows)
    """

    shape: tuple[int, ...]
    dtype: str

    @abstractmethod
    def read(self, rows: slice = slice(None)) -> Floats:
        """The real values of a range along the first axis: float64 if stored so, and float32 otherwise."""

    def read_stored(self, rows: slice = slice(None)) -> NDArray[Any]:
        """As `read`, but integers keep their type: float32 would lose the low bits of packed codes."""
        return self.read(rows)

    @property
    def parts(self) -> list[Tensor]:
        """The tensors that this one is computed from: those in its fields, or in tuples there."""
        values = (value if isinstance(value, tuple) else [value] for value in vars(self).values())
        return [part for group in values for part in group if isinstance(part, Tensor)]

    @property
    def by_rows(self) -> bool:
        """Whether reading a few rows costs less than reading all."""
        return all(part.by_rows for part in self.parts)

    def spans(self) -> Iterator[Span]:
        """The bytes that reading all of it needs, so that those of a remote file can be fetched ahead."""
        for part in self.parts:
            yield from part.spans()

    @property
    def size(self) -> int:
        """The number of values that `read` gives."""
        return math.prod(self.shape)

    @property
    def parameters(self) -> int:
        """The number of learned values: fewer than `size` where it is a product of factors."""
        return self.size

    @property
    def roundoff(self) -> float | None:
        """The relative error of the stored values; None for integers and other codes."""
        return ROUNDOFF.get(self.dtype)

    @property
    def leeway(self) -> float:
        """For values that are computed: by what share of their size another program's result may differ."""
        return 0.0

    @property
    def storage(self) -> Hashable:
        """Equal for tensors that are the same bytes under two names."""
        return id(self)

    @property
    def at_hand(self) -> bool:
        """False while only the header of a remote file is known."""
        return all(part.at_hand for part in self.parts) and all(span.file.at_hand for span in self.spans())

    def span(self, rows: slice) -> tuple[int, tuple[int, ...]]:
        """The first row of a range, and the range's shape."""
        if not self.shape:
            return 0, ()
        start, stop, _ = rows.indices(self.shape[0])
        return start, (max(stop - start, 0), *self.shape[1:])


@dataclass(frozen=True, eq=False)
class FileTensor(Tensor):
    """Little-endian values at an offset in a file. `strides` counts elements; None means row-major.

    Example:
        FileTensor((768, 3072), "bfloat16", file, offset=4096)
    """

    file: File
    offset: int
    strides: tuple[int, ...] | None = None

    def read(self, rows: slice = slice(None)) -> Floats:
        values = self._read_bits(rows)
        if self.dtype == "bfloat16":  # the upper half of a float32
            return np.asarray(np.left_shift(values, 16, dtype=np.uint32, order="C")).view(np.float32)
        if self.dtype == "float16" and values.size > _FEW:
            return _widened(values)
        return values.astype(np.float64 if self.dtype == "float64" else np.float32, order="C", copy=False)

    def read_stored(self, rows: slice = slice(None)) -> NDArray[Any]:
        if "float" in self.dtype:
            return self.read(rows)
        return np.asarray(self._read_bits(rows), order="C")

    def spans(self, rows: slice = slice(None)) -> Iterator[Span]:
        start, shape = self.span(rows)
        yield Span(self.file, self.offset + (start * self._steps[0] if shape else 0), self._extent(shape))

    @property
    def storage(self) -> Hashable:
        return self.file, self.offset, self.shape, self.strides

    @property
    def at_hand(self) -> bool:
        return self.file.at_hand

    @property
    def by_rows(self) -> bool:
        return not self.strides or self.shape[0] == 1 or self.strides[0] == max(self.strides)

    def _read_bits(self, rows: slice) -> NDArray[Any]:
        [place] = self.spans(rows)
        raw = self.file.read(place.offset, place.length)
        return np.ndarray(self.span(rows)[1], self._element, raw, strides=self._steps)

    @cached_property
    def _element(self) -> np.dtype:
        if self.dtype.startswith("float8"):
            import ml_dtypes  # noqa: F401  (teaches NumPy these types; too slow an import for bfloat16 alone)
        return np.dtype(np.uint16 if self.dtype == "bfloat16" else self.dtype)

    @cached_property
    def _steps(self) -> list[int]:
        """The strides, in bytes."""
        strides = self.strides or [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        size = self._element.itemsize
        return [stride * size for stride in strides]

    def _extent(self, shape: tuple[int, ...]) -> int:
        """The bytes from the first value of a block of this shape to the end of its last."""
        last = sum((n - 1) * step for n, step in zip(shape, self._steps, strict=True))
        return last + self._element.itemsize if all(shape) else 0


def _widened(halves: NDArray[np.generic]) -> Floats:
    """float16 as float32, several times faster than NumPy's cast: move the fields, and rebias the exponent."""
    bits = np.left_shift(halves.view(np.int16), 13, dtype=np.int32, order="C").view(np.uint32)
    bits &= 0x8FFF_FFFF  # the copies of the sign
    values = bits.view(np.float32)
    values *= 2.0 ** (127 - 15)
    finite = values.min() > -(2**16) and values.max() < 2**16  # NaN and infinity came out as numbers beyond
    return values if finite else halves.astype(np.float32, order="C")


@dataclass
class Checkpoint:
    """What a format returns and a decoder changes: tensors by their stored keys, and what is known of them.

    Attributes:
        tensors: The tensors that are measured, by key.
        config: The model's config.
        skipped: The keys that are not measured, each with the reason.
        unread: Those of the skipped keys that hold weights of a model.
        names: What adapters should call a key, where that is not the key itself.
        axes: The order of a key's first two axes, where something has shown it, or that nothing can.
        components: The prefixes of names that belong to a further model, each with that model's name.
        update: Whether this is a low-rank update, which covers only some of a model's weights.
        flattened: Whether the dots in the names were replaced by underscores.
        own_config: Whether the file describes itself, so that a config beside it is another model's.
        base: The model that this adapter is about to be applied to, if the user has named one.

    Example:
        Checkpoint({"x.weight": FileTensor((4, 8), "float32", file, 0)})
    """

    tensors: dict[str, Tensor]
    config: Json = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    unread: set[str] = field(default_factory=set)
    names: dict[str, str] = field(default_factory=dict)
    axes: dict[str, Axes] = field(default_factory=dict)
    components: dict[str, str] = field(default_factory=dict)
    update: bool = False
    flattened: bool = False
    own_config: bool = False
    base: Checkpoint | None = None

    def matching(self, pattern: str) -> list[re.Match[str]]:
        """The matches of the keys that a regular expression matches whole."""
        return list(filter(None, map(re.compile(pattern).fullmatch, self.tensors)))

    def join(self, key: str, weight: Tensor, parts: Mapping[str, str], name: str | None = None) -> None:
        """Put the weight that a group of stored tensors stands for in the place of one of them, `key`.

        `parts` maps the group's other keys to what each is, such as "scale". `name` is what adapters should
        call the weight, if not `key`.
        """
        if key not in self.tensors:
            raise TerrainError(f"there is no tensor {key} to decode")
        self.tensors[key] = weight
        for part, what in parts.items():
            self.set_aside(part, f"{what}, applied to {key}")
        if name:
            self.names[key] = name

    def set_aside(self, key: str, reason: str, *, unread: bool = False) -> None:
        """Leave a tensor unmeasured. With `unread` it is a weight, so no answer may claim to cover it."""
        self.tensors.pop(key, None)
        self.skipped[key] = reason
        if unread:
            self.unread.add(key)

    def under(self, prefix: str) -> Checkpoint:
        """These tensors as a component of a larger model, without their config."""
        return Checkpoint(
            tensors={f"{prefix}.{key}": tensor for key, tensor in self.tensors.items()},
            skipped={f"{prefix}.{key}": reason for key, reason in self.skipped.items()},
            unread={f"{prefix}.{key}" for key in self.unread},
            names={f"{prefix}.{key}": f"{prefix}.{name}" for key, name in self.names.items()},
            axes={f"{prefix}.{key}": axes for key, axes in self.axes.items()},
            components={prefix: prefix},
        )

    def add(self, other: Checkpoint) -> None:
        """Take in another shard of the same model."""
        self.tensors |= other.tensors
        self.config = other.config | self.config
        self.skipped |= other.skipped
        self.unread |= other.unread
        self.names |= other.names
        self.axes |= other.axes
        self.components |= other.components
        self.update |= other.update
        self.flattened |= other.flattened
        self.own_config |= other.own_config
