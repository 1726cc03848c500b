"""bitsandbytes: 8-bit rows with their largest values, and 4-bit blocks of NF4 or FP4."""

import json
from dataclasses import dataclass

import numpy as np

from terrain import Checkpoint, Config, Floats, Json, Tensor, TerrainError, decoder
from terrain_plugins.decoders._codes import CURE, FP4_ERROR, Codes, integer_error, misfit, present

_LONGEST_STATE = 2**12
_BLOCKS = [2**power for power in range(3, 17)]
_WORD_BYTES = {"uint8": 1, "bfloat16": 2, "float32": 4}  # for FSDP, the bytes are stored under a float type


@dataclass(frozen=True, eq=False)
class Int8(Tensor):
    """Codes from −127 to 127, which span each row's largest magnitude."""

    codes: Tensor
    largest: Tensor

    def read(self, rows: slice = slice(None)) -> Floats:
        return self.codes.read(rows) * (self.largest.read(rows)[:, None] / 127)

    @property
    def roundoff(self) -> float:
        return integer_error(8, self.shape[1])


@dataclass(frozen=True, eq=False)
class Blockwise(Tensor):
    """`table[code] · scale + offset`, with a scale for each run of `block` values, whatever rows they lie in.

    Double quantisation stores the scales in the same way, with codes of 8 bits.
    """

    words: Tensor
    bits: int
    table: Tensor
    scales: Tensor
    block: int
    offset: float = 0.0

    def read(self, rows: slice = slice(None)) -> Floats:
        start, shape = self.span(rows)
        width = self.size // self.shape[0]
        begin, end = start * width, (start + shape[0]) * width
        first, last = begin // self.block, -(-end // self.block)
        values = np.zeros((last - first, self.block), np.float32)
        codes = self._codes(first * self.block, min(last * self.block, self.size))
        values.reshape(-1)[: len(codes)] = self.table.read()[codes]
        with np.errstate(all="ignore"):
            values *= self.scales.read(slice(first, last))[:, None]
        if self.offset:
            values += self.offset
        skipped = first * self.block
        return values.reshape(-1)[begin - skipped : end - skipped].reshape(shape)

    @property
    def roundoff(self) -> float:
        return FP4_ERROR

    def _codes(self, begin: int, end: int) -> Codes:
        if self.bits == 8:
            return self.words.read_stored(slice(begin, end))
        per_word = 2 * _WORD_BYTES[self.words.dtype]
        words = self.words.read_stored(slice(begin // per_word, -(-end // per_word))).reshape(-1)
        if self.words.dtype == "bfloat16":  # which was read as the upper half of a float32
            words = words.view(np.uint16)[1::2].copy()
        pairs = words.view(np.uint8)
        return np.stack([pairs >> 4, pairs & 15], axis=1).reshape(-1)[: end - begin]


@decoder(r"\.(SCB|quant_state\.bitsandbytes__\w+)$")
def bitsandbytes(checkpoint: Checkpoint) -> None:
    """Join the codes of each weight with its scales."""
    for match in checkpoint.matching(r"(.*)\.SCB"):
        _join_8_bit(checkpoint, match[1])
    for match in checkpoint.matching(r"(.*)\.quant_state\.bitsandbytes__(nf4|fp4)"):
        key = match[1]
        try:
            weight = _describe_4_bit(checkpoint.tensors, key, match[2], _state(checkpoint.tensors[match[0]]))
        except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise misfit(checkpoint, key, "bitsandbytes 4-bit") from error
        parts = {match[0]: "quantisation setting"}
        for level in ("", "nested_"):
            parts |= {f"{key}.{level}absmax": "scale", f"{key}.{level}quant_map": "table of values"}
        checkpoint.join(key, weight, present(checkpoint, parts))


def _join_8_bit(checkpoint: Checkpoint, module: str) -> None:
    key, tensors = f"{module}.weight", checkpoint.tensors
    codes, largest, order = tensors.get(key), tensors[f"{module}.SCB"], tensors.get(f"{module}.weight_format")
    if not codes or codes.dtype != "int8" or len(codes.shape) != 2 or largest.shape != codes.shape[:1]:
        raise misfit(checkpoint, key, "bitsandbytes 8-bit")
    if order and order.at_hand and order.read().any():
        raise TerrainError(
            f"{key} is quantised as bitsandbytes 8-bit in the tiled order of one kind of GPU, which is not "
            f"read; {CURE}"
        )
    parts = {f"{module}.SCB": "scale", f"{module}.weight_format": "quantisation setting"}
    checkpoint.join(key, Int8(codes.shape, "bnb-int8", codes, largest), present(checkpoint, parts))


def _state(text: Tensor) -> Json:
    """The shape and the sizes of the blocks are JSON, in a tensor of bytes."""
    if text.size > _LONGEST_STATE:
        raise ValueError("the state is too long")
    return json.loads(text.read_stored().tobytes())


def _describe_4_bit(tensors: dict[str, Tensor], key: str, scheme: str, state: Config) -> Blockwise:
    scales, table = tensors[f"{key}.absmax"], tensors[f"{key}.quant_map"]
    if "nested_blocksize" in state:
        outer = tensors[f"{key}.nested_quant_map"], tensors[f"{key}.nested_absmax"]
        block, offset = state["nested_blocksize"], float(state["nested_offset"])
        scales = _checked(Blockwise(scales.shape, scheme, scales, 8, *outer, block, offset))
    shape = tuple(state["shape"])
    return _checked(Blockwise(shape, scheme, tensors[key], 4, table, scales, state["blocksize"]))


def _checked(weight: Blockwise) -> Blockwise:
    """Raise ValueError unless the parts are as large as the stated shape makes them."""
    if not weight.shape or not all(type(n) is int and n > 0 for n in (*weight.shape, weight.block)):
        raise ValueError("sizes are positive integers")
    words = weight.words
    fits = (
        words.shape[:1] == (words.size,)
        and words.size * _WORD_BYTES[words.dtype] == -(-weight.size * weight.bits // 8)
        and (weight.bits == 4 or words.dtype == "uint8")
        and weight.table.shape == (2**weight.bits,)
        and weight.scales.shape == (-(-weight.size // weight.block),)
        and weight.scales.roundoff is not None
        and weight.block in _BLOCKS
    )
    if not fits:
        raise ValueError("the parts do not fit")
    return weight
