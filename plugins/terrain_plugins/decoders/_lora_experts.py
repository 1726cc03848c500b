"""PEFT's updates of stacked experts, which hold the factors of all the experts in one pair of matrices."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from terrain import LowRankTensor, Tensor, TerrainError, Update, Weight
from terrain_plugins.decoders._lora_settings import MERGE_FIRST
from terrain_plugins.decoders._lora_updates import Rounded, Stacked, viewed

# PEFT wraps a module once for each of its parameters, in the order in which the module declares them.
ORDER = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
# These store [expert, in, out] and tell PEFT so, which then puts A on the input side.
_DECLARED_TRANSPOSED = ("gpt_oss", "aria", "aria_text", "ergo", "openai_privacy_filter")


@dataclass(frozen=True)
class Experts:
    """`down` is [experts · rank, in], with each expert's rows together. `up` is [out, rank · experts]."""

    module: str
    parameter: str
    up: Tensor
    down: Tensor
    count: int
    scale: float
    weight_type: str | None = None

    @property
    def product(self) -> tuple[int, int]:
        """The shape of one expert's B·A, which is that of its matrix or of the transpose."""
        return self.up.shape[0], self.down.shape[1]

    def stacked(self, flipped: bool) -> Update:
        experts = tuple(self._one(number, flipped, slice(None)) for number in range(self.count))
        return Stacked((self.count, *experts[0].shape), self.down.dtype, experts)

    def apart(self, flipped: bool, split: bool) -> Iterator[tuple[str, Update]]:
        """Each expert's update, by the name of its module. With `split`, a fused gate is one of its own."""
        outputs = self.product[1] if flipped else self.product[0]
        half = outputs // 2
        rows = {self.parameter: slice(None)}
        if split and self.parameter == "gate_up_proj":
            rows = {"gate_proj": slice(half), "up_proj": slice(half, None)}
        for number in range(self.count):
            for name, part in rows.items():
                yield f"{self.module}.{number}.{name}", self._one(number, flipped, part)

    def _one(self, number: int, flipped: bool, rows: slice) -> Update:
        rank = self.down.shape[0] // self.count
        left = Weight("up", self.up)[:, number :: self.count]
        right = Weight("down", self.down)[number * rank : (number + 1) * rank]
        if flipped:
            left, right = right.T, left.T
        up, down = viewed(left[rows]), viewed(right)
        shape = (up.shape[0], down.shape[1])
        update = LowRankTensor(shape, down.dtype, up, down, self.scale, module=self.module)
        if self.weight_type in ("bfloat16", "float16"):  # PEFT rounds it, whether it merges or runs the model
            return Rounded(shape, self.weight_type, update)
        return update


def is_flipped(
    siblings: list[Experts], shapes: dict[str, tuple[int, ...]], family: object, version: object
) -> bool:
    """Whether a module's matrices are the transposes of B·A. That differs between versions of PEFT.

    `shapes` has those of one expert's matrices, by parameter. Where all are square, only the version tells.
    """
    for experts in siblings:
        shape = shapes.get(experts.parameter)
        if shape and shape[0] != shape[1]:
            return shape != experts.product
    numbers = tuple(int(number) for number in re.findall(r"\d{1,4}", str(version))[:2])
    if numbers >= (0, 20):
        return family in _DECLARED_TRANSPOSED
    if numbers and numbers < (0, 19):
        return True
    raise TerrainError(
        f"nothing shows which way round the square experts of {siblings[0].module} were updated; {MERGE_FIRST}"
    )
