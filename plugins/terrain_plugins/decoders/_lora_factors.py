"""The tensors that update one module, and the update that they make."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from terrain import Checkpoint, Config, LowRankTensor, Tensor, TerrainError, Update, Weight
from terrain_plugins.decoders import _lora_names as names
from terrain_plugins.decoders._config import section
from terrain_plugins.decoders._lora_experts import ORDER, Experts
from terrain_plugins.decoders._lora_settings import MERGE_FIRST, Settings
from terrain_plugins.decoders._lora_updates import Dense, Dora, Hadamard, Kronecker, Tokens, viewed

_FIRST = ("down", "table_down", "small_a", "hada_w1_a", "lokr_w1", "lokr_w1_a", "diff", "tokens")
_MLX_TABLE = re.compile(r"(embed_tokens|wte|embeddings?)$")
_MOST_EXPERTS = 4096


@dataclass
class Factors:
    """`keys` has the key of each part, under the names that `_lora_names.parse` gives."""

    checkpoint: Checkpoint
    module: str
    adapter: str | None
    keys: dict[str, str]

    @cached_property
    def name(self) -> str:
        return names.module_name(self.module)

    @cached_property
    def key(self) -> str:
        """The key that stands for the update."""
        return next((self.keys[part] for part in _FIRST if part in self.keys), min(self.keys.values()))

    @cached_property
    def settings(self) -> Settings:
        return Settings.of(self.checkpoint, self.adapter)

    @cached_property
    def layer(self) -> Config:
        """The state of the layer, if it is in memory."""
        return section(self.checkpoint.config, "lora", "layers", self.module)

    @cached_property
    def parameters(self) -> list[str]:
        """The stacks of experts that the adapter updates in this module, if it does."""
        found = [self.layer["parameter"]] if self.layer else self.settings.parameters(self.name)
        return [name for name in found if name not in (None, "weight")]

    @property
    def scale_is_a_guess(self) -> bool:
        return not self.layer and "alpha" not in self.keys and self.settings.scale(self.name, 1) is None

    def updates(self, flipped: bool) -> Iterator[tuple[str, Update]]:
        """The updates by the names of their tensors. `flipped` says that the weight is stored as [in, out]."""
        left = set(self.keys) - {"alpha"}
        if "diff_b" in left:
            bias = self._tensor("diff_b")
            yield f"{self.name}.bias", Dense(bias.shape, bias.dtype, bias)
            if left == {"diff_b"}:
                return
        update = self._sum(flipped)
        if "up_bias" in left and isinstance(update, LowRankTensor):
            bias = self._tensor("up_bias")
            yield f"{self.name}.bias", Dense(bias.shape, bias.dtype, bias, update.scale)
        if part := next((part for part in ("magnitude", "dora_scale", "m") if part in left), None):
            magnitude = self._tensor(part)
            by_input = part == "dora_scale" and len(magnitude.shape) > 1 and magnitude.shape[0] == 1
            axis = int(by_input or (isinstance(update, LowRankTensor) and update.flipped))
            update = Dora(update.shape, update.dtype, update, magnitude, axis)
        if self.module.endswith(".processor.qkv_lora") and isinstance(update, LowRankTensor):
            yield from _thirds(self.name.removesuffix(".qkv_lora"), update)
        else:
            yield f"{self.name}.weight", update

    def experts(self) -> Experts:
        """PEFT's innermost wrapper has the first parameter. A key has `base_layer` for each wrapper outside."""
        parameter = self.parameters[0]
        if len(targets := set(self.parameters)) > 1:
            outside = self.module.count(".base_layer")
            if not targets <= set(ORDER) or outside >= len(targets):
                raise TerrainError(f"cannot tell which parameter {self.key} updates; {MERGE_FIRST}")
            parameter = sorted(targets, key=ORDER.index)[-1 - outside]
        up, down = self._pair("up", "down")
        name = f"{self.name}.{parameter}"
        rank = self.settings.rank(name)
        if not (isinstance(rank, int) and rank > 0 and down.shape[0] % rank == 0 and len(down.shape) == 2):
            raise TerrainError(f"{self.key} {list(down.shape)} does not fit the config's rank, {rank!r:.40}")
        if (count := down.shape[0] // rank) > _MOST_EXPERTS:
            raise TerrainError(f"{self.key} updates {count:,} experts, and the limit is {_MOST_EXPERTS:,}")
        return Experts(self.name, parameter, up, down, count, self._scale(rank, name))

    def _sum(self, flipped: bool) -> Update:
        keys = self.keys
        if "diff" in keys:
            difference = self._tensor("diff")
            return Dense(difference.shape, difference.dtype, difference)
        if "tokens" in keys:
            return self._tokens()
        if any(part.startswith("lokr") for part in keys):
            return self._kronecker()
        if any(part.startswith("hada") for part in keys):
            first, second = (self._product(*self._pair(f"hada_w{n}_a", f"hada_w{n}_b")) for n in (1, 2))
            if first.shape != second.shape:
                raise TerrainError(f"the two halves of the LoHa update {self.key} differ in shape")
            return Hadamard(first.shape, first.dtype, first, replace(second, scale=1.0))
        if any(part.startswith("small") for part in keys):
            return self._mlx()
        if any(part.startswith("table") for part in keys):
            return self._product(*self._pair("table_up", "table_down"), flipped=True)
        return self._product(*self._pair("up", "down"), flipped=flipped)

    def _product(self, up: Tensor, down: Tensor, flipped: bool = False) -> LowRankTensor:
        shape = (up.shape[0], *down.shape[1:])
        flipped = flipped and len(shape) == 2
        scale, module = self._scale(down.shape[0], self.name), names.unet_position(self.name)
        return LowRankTensor(shape[::-1] if flipped else shape, down.dtype, up, down, scale, flipped, module)

    def _mlx(self) -> Update:
        """a is [in, rank] and b is [rank, out]. A table is [in, out] too."""
        if len(self._tensor("small_a").shape) > 2:
            raise TerrainError(
                f"{self.key} is an MLX LoRA of stacked experts, which is not read; {MERGE_FIRST}"
            )
        a, b = self._pair("small_a", "small_b")
        if _MLX_TABLE.search(self.name):
            return self._product(a, b)
        return self._product(viewed(Weight("b", b).T), viewed(Weight("a", a).T))

    def _kronecker(self) -> Update:
        """Either half may be a product, and only then does alpha count."""
        halves, scale = [], 1.0
        for half in ("lokr_w1", "lokr_w2"):
            if half in self.keys:
                halves.append(self._tensor(half))
            else:
                product = self._product(*self._pair(f"{half}_a", f"{half}_b"))
                halves.append(replace(product, scale=1.0))
                scale = product.scale
        outer, inner = halves
        if len(outer.shape) != 2 or len(inner.shape) < 2:
            raise TerrainError(f"the halves of the LoKr update {self.key} are not matrices")
        shape = (outer.shape[0] * inner.shape[0], outer.shape[1] * inner.shape[1], *inner.shape[2:])
        return Kronecker(shape, inner.dtype, outer, inner, scale)

    def _tokens(self) -> Update:
        values, rows = self._tensor("tokens"), self.settings.tokens(names.unwrapped(self.module))
        valid = isinstance(rows, list) and all(type(row) is int and row >= 0 for row in rows)
        if not isinstance(rows, list) or not valid or values.shape[:1] != (len(rows),):
            raise TerrainError(f"{self.key} holds trainable tokens, and the config does not say which")
        return Tokens(values.shape, values.dtype, values, tuple(rows))

    def _tensor(self, part: str) -> Tensor:
        if part not in self.keys:
            raise TerrainError(f"the LoRA factor {self.key} has no partner")
        tensor = self.checkpoint.tensors[self.keys[part]]
        if not tensor.size:
            raise TerrainError(
                f"the LoRA factor {self.keys[part]} is empty, as when an adapter is saved under ZeRO-3 or FSDP "
                "without gathering its weights; save it again"
            )
        if tensor.roundoff is None:
            raise TerrainError(
                f"the LoRA factor {self.keys[part]} holds {tensor.dtype} codes, not real numbers"
            )
        return tensor

    def _pair(self, left: str, right: str) -> tuple[Tensor, Tensor]:
        up, down = self._tensor(left), self._tensor(right)
        are_matrices = len(up.shape) > 1 and len(down.shape) > 1
        if not are_matrices or up.shape[1] != down.shape[0] or math.prod(up.shape[2:]) != 1:
            raise TerrainError(
                f"the LoRA factor {self.keys[right]} {list(down.shape)} has no partner of a matching shape: "
                f"{self.keys[left]} is {list(up.shape)}"
            )
        return up, down

    def _scale(self, rank: int, name: str) -> float:
        if self.layer:
            return float(self.layer["scales"][self.adapter])
        if "alpha" in self.keys and (alpha := self.checkpoint.tensors[self.keys["alpha"]]).size == 1:
            return float(alpha.read().item()) / rank if alpha.at_hand else 1.0
        if "weight" in self.settings.parameters(name):
            name += ".weight"
        if (scale := self.settings.scale(name, rank)) is not None:
            return scale
        if names.PEFT_PREFIX in self.module or "small_a" in self.keys:
            raise TerrainError("this LoRA has no adapter_config.json beside it that gives its scale")
        return 1.0


def _thirds(block: str, update: LowRankTensor) -> Iterator[tuple[str, Update]]:
    """XLabs updates Q, K and V of a single-stream block together, and not the MLP that is fused with them."""
    if update.shape[0] % 3:
        raise TerrainError(f"the update of Q, K and V in {block} does not have three equal parts")
    for role, rows in zip("qkv", Weight("up", update.up).split(3), strict=True):
        yield (
            f"{block}.attn.to_{role}.weight",
            replace(update, shape=(rows.shape[0], *update.shape[1:]), up=viewed(rows)),
        )
