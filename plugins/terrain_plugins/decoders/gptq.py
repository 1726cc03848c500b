"""GPTQ and AWQ: integer codes in 32-bit words, with a scale and a zero point for each group of inputs."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from terrain import Checkpoint, Config, Floats, Tensor, TerrainError, decoder
from terrain_plugins.decoders._codes import CURE, Codes, integer_error, misfit, present, read_groups, unpack
from terrain_plugins.decoders._config import settings

_BAND = 2**20  # words read at a time
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight outputs lies
_LAYOUTS = ("gptq", "gptq_v2", "gemm")


@dataclass(frozen=True, eq=False)
class Grouped(Tensor):
    """`(code − zero) · scale`. All three are stored with a column for each output, which is a row here."""

    words: Tensor
    zeros: Tensor
    scales: Tensor
    bits: int
    group_size: int
    groups: Tensor | None

    def read(self, rows: slice = slice(None)) -> Floats:
        start, (count, inputs) = self.span(rows)
        outputs = slice(start, start + count)
        if not count:
            return np.zeros((0, inputs), np.float32)
        if self.groups:
            group = read_groups(self.groups, self.scales.shape[0])
        else:
            group = np.arange(inputs) // self.group_size
        zeros = self.zero_points()[:, outputs].T.take(group, 1)
        values = np.subtract(self.codes(outputs), zeros, dtype=np.float32, order="C")
        with np.errstate(all="ignore"):
            values *= _columns(self.scales, outputs).T.take(group, 1)
        return values

    @abstractmethod
    def codes(self, outputs: slice) -> Codes:
        """The unpacked codes of a range of outputs, as `[outputs, inputs]`."""

    @abstractmethod
    def zero_points(self) -> Codes:
        """The code that stands for zero, as `[groups, outputs]`."""

    @property
    def roundoff(self) -> float:
        return integer_error(self.bits, self.group_size)


@dataclass(frozen=True, eq=False)
class Gptq(Grouped):
    """The codes are packed along the inputs. Version 1 stores each zero point less one: `lowered`."""

    lowered: bool

    def codes(self, outputs: slice) -> Codes:
        return unpack(_columns(self.words, outputs).T, self.bits)[:, : self.shape[1]]

    def zero_points(self) -> Codes:
        words = self.zeros.read_stored().view(np.uint32)
        stored = unpack(words, self.bits)
        # A model in memory may have been raised to version 2 without its config. A symmetric one shows that.
        if not self.lowered or (stored == 2 ** (self.bits - 1)).all():
            return stored
        if 32 % self.bits:
            return (stored + 1) & (2**self.bits - 1)
        # The ones were taken from whole words, so a zero point of 0 borrowed from its neighbour.
        ones = (2**32 - 1) // (2**self.bits - 1)
        return unpack(words + np.uint32(ones), self.bits)


@dataclass(frozen=True, eq=False)
class Awq(Grouped):
    """The codes are packed along the outputs, eight to a word, even ones first."""

    def codes(self, outputs: slice) -> Codes:
        first, last = outputs.start // 8, -(-outputs.stop // 8)
        codes = _in_awq_order(_columns(self.words, slice(first, last)))
        return codes[:, outputs.start - 8 * first : outputs.stop - 8 * first].T

    def zero_points(self) -> Codes:
        return _in_awq_order(self.zeros.read_stored())


def _in_awq_order(words: np.ndarray) -> Codes:
    return unpack(words, 4).reshape(len(words), -1, 8).take(_AWQ_ORDER, 2).reshape(len(words), -1)


def _columns(tensor: Tensor, columns: slice) -> np.ndarray:
    """Some columns of a matrix, without holding the others."""
    step = max(1, _BAND // tensor.shape[1])
    bands = (tensor.read_stored(slice(start, start + step)) for start in range(0, tensor.shape[0], step))
    return np.concatenate([band[:, columns].copy() for band in bands])


@decoder(r"\.qweight$")
def gptq(checkpoint: Checkpoint) -> None:
    """Join each `qweight` with its `qzeros`, `scales` and `g_idx`."""
    stated = settings(checkpoint)
    for match in checkpoint.matching(r"(.*)\.qweight"):
        key, module = match[0], match[1]
        for name in ("checkpoint_format", "format", "version"):
            layout = stated.get(name)
            is_name = isinstance(layout, str) and layout[:1].isalpha()  # some tools' version is a number
            if is_name and str(layout).lower() not in _LAYOUTS:
                raise TerrainError(
                    f"{key} is quantised as GPTQ or AWQ in the {layout!s:.40} layout, which is not read; {CURE}"
                )
        weight = _describe(checkpoint, module, stated)
        if weight is None:
            raise misfit(checkpoint, key, "GPTQ or AWQ")
        parts = {f"{module}.qzeros": "zero points", f"{module}.scales": "scale", f"{module}.g_idx": "groups"}
        checkpoint.join(key, weight, present(checkpoint, parts), name=f"{module}.weight")


def _describe(checkpoint: Checkpoint, module: str, stated: Config) -> Grouped | None:
    """The shapes give the number of bits, which may differ from layer to layer, and tell GPTQ from AWQ."""
    words, zeros, scales, groups = (
        checkpoint.tensors.get(f"{module}.{name}") for name in ("qweight", "qzeros", "scales", "g_idx")
    )
    if not (words and zeros and scales) or not words.dtype == zeros.dtype == "int32" or not scales.roundoff:
        return None
    if any(len(tensor.shape) != 2 or not tensor.size for tensor in (words, zeros, scales)):
        return None
    count, outputs = scales.shape
    bits, spare = divmod(32 * zeros.shape[1], outputs)
    if spare or not 2 <= bits <= 8 or zeros.shape[0] != count:
        return None
    is_gptq = words.shape[1] == outputs
    inputs = words.shape[0] * 32 // bits if is_gptq else words.shape[0]
    if groups and groups.shape != (inputs,):
        return None
    size = stated.get("group_size", stated.get("q_group_size"))
    if not (isinstance(size, int) and size > 0 and -(-inputs // size) == count):
        size = -(-inputs // count)
        if inputs % count and not groups:
            return None
    shape = (outputs, inputs)
    if is_gptq:
        lowered = _lowered(module, zeros, bits, stated)
        return Gptq(shape, f"gptq-int{bits}", words, zeros, scales, bits, size, groups, lowered)
    if bits == 4 and words.shape[1] == zeros.shape[1]:
        return Awq(shape, "awq-int4", words, zeros, scales, bits, size, groups)
    return None


def _lowered(module: str, zeros: Tensor, bits: int, stated: Config) -> bool:
    """Whether the zero points are those of version 1."""
    if str(stated.get("quant_method")).replace("_", "-").endswith("auto-round"):
        packing = str(stated.get("packing_format", stated.get("backend", "auto_gptq")))
        return "gptq" in packing and "gptqmodel" not in packing
    if stated:
        return "gptq_v2" not in (stated.get("checkpoint_format"), stated.get("format"))
    middle = 2 ** (bits - 1)
    found = np.unique(unpack(zeros.read_stored(), bits)).tolist()
    if found not in ([middle - 1], [middle]):
        raise TerrainError(
            f"{module} is quantised as GPTQ, and no config says whether its zero points are those of version "
            "1 or 2; put the model's config.json or quantize_config.json beside it"
        )
    return found == [middle - 1]
