"""LoRA and its kin: each group of factors becomes one update, named after the weight that it changes."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from terrain import Checkpoint, Config, TerrainError, Update, decoder
from terrain_plugins.decoders import _lora_names as names
from terrain_plugins.decoders._config import section
from terrain_plugins.decoders._lora_experts import ORDER, is_flipped
from terrain_plugins.decoders._lora_factors import Factors
from terrain_plugins.decoders._lora_settings import MERGE_FIRST, Settings
from terrain_plugins.decoders._lora_updates import Overwrite

_REFUSED = {
    r"\.lora_E(\.|$)": "AdaLoRA",
    r"\.(lora_mid|hada_t[12]|lokr_t2)(\.|$)": "Tucker-factored",
    r"\.ia3_l(\.|$)": "(IA)³",
    r"\.(oft_blocks|oft_diag|oft_R|boft_R)(\.|$)": "OFT",
    r"\.vera_lambda_": "VeRA",
    r"\.a1\.weight$": "GLoRA",
}
_TABLE = re.compile(r"(lm_head|embed_tokens|wte|word_embeddings|embed_in|embed_out|shared)\.weight$")
# The layers of GPT-2 that store [in, out]. Other models use the names for plain linear layers.
_CONV1D = re.compile(r"[._](c_attn|q_attn|c_proj|c_fc)$")


@decoder(
    r"lora|hada_w|lokr_w|oft_|ia3_l|base_layer|trainable_tokens|^base_model\.|^prompt_embeddings$|\.diff$",
    stage="weights",
)
def lora(checkpoint: Checkpoint) -> None:
    """Join each group of factors. Where the weights that they update are there too, merge them."""
    live = section(checkpoint.config, "lora", "configs")
    for adapter in live or [None]:
        Settings.of(checkpoint, adapter).require_lora()
    groups = _groups(checkpoint)
    if not groups and not Settings.of(checkpoint).stated.get("peft_type"):
        return
    adapted = _Adapted(checkpoint, groups)
    if adapted.is_whole:
        adapted.merge()
    else:
        adapted.describe()
    checkpoint.config = {key: value for key, value in checkpoint.config.items() if key != "lora"}


def _groups(checkpoint: Checkpoint) -> list[Factors]:
    """The tensors of each module's update."""
    found: dict[tuple[str, str | None], dict[str, str]] = defaultdict(dict)
    for key in checkpoint.tensors:
        for pattern, method in _REFUSED.items():
            if re.search(pattern, key) and (method != "GLoRA" or names.is_flattened(key.partition(".")[0])):
                raise TerrainError(f"{key} belongs to a {method} update, which is not read; {MERGE_FIRST}")
        if piece := names.parse(key):
            found[piece.module, piece.adapter][piece.part] = key
    if all(part.startswith("diff") for parts in found.values() for part in parts):
        # Plain models have tensors called `diff` too.
        found = {place: parts for place, parts in found.items() if names.is_flattened(place[0])}
    for key in checkpoint.tensors:
        if (piece := names.companion(key)) and (piece.module, None) in found:
            found[piece.module, None][piece.part] = key
    return [Factors(checkpoint, module, adapter, keys) for (module, adapter), keys in found.items()]


@dataclass
class _Adapted:
    """A checkpoint with updates in it: an adapter, or a whole model that has not merged its adapter yet."""

    checkpoint: Checkpoint
    groups: list[Factors]

    @cached_property
    def own(self) -> dict[str, str]:
        """The keys that are not factors, by their names without PEFT's wrappers. Copies come last, and win."""
        factors = {key for group in self.groups for key in group.keys.values()}
        found = {}
        for key in [key for key in self.checkpoint.tensors if key not in factors]:
            name = names.unwrapped(self.checkpoint.names.get(key, key))
            if copy := re.fullmatch(r"(.*)\.modules_to_save\.([^.]+)\..*", key):
                if not self.layers or copy[2] in section(self.layers, copy[1], "scales"):
                    found[name] = key
            else:
                found.setdefault(name, key)
        return found

    @cached_property
    def layers(self) -> Config:
        """The state of each adapted layer of a model in memory."""
        return section(self.checkpoint.config, "lora", "layers")

    @cached_property
    def is_whole(self) -> bool:
        """An adapter may hold copies of the tables that it updates, but of no other weight."""
        weights = (f"{group.name}.weight" for group in self.groups)
        beside = any(name in self.own and not _TABLE.search(name) for name in weights)
        stacks = (f"{group.name}.{parameter}" for group in self.groups for parameter in ORDER)
        return bool(self.layers) or beside or any(name in self.own for name in stacks)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the weights that could be updated, by name. Empty if there is no base."""
        if self.is_whole:
            return {name: self.checkpoint.tensors[key].shape for name, key in self.own.items()}
        base = self.checkpoint.base or Checkpoint({})
        return {base.names.get(key, key): tensor.shape for key, tensor in base.tensors.items()}

    def merge(self) -> None:
        checkpoint = self.checkpoint
        if checkpoint.base:
            raise TerrainError("it is a whole model, and not a LoRA")
        tied = defaultdict(list)
        for key in self.own.values():
            tied[checkpoint.tensors[key].storage].append(key)
        twins = {key: keys for keys in tied.values() for key in keys}
        for group, name, update in list(self._updates()):
            if name not in self.own:
                raise TerrainError(f"{group.key} updates {name}, which is missing")
            update.apply(checkpoint, self.own[name], twins[self.own[name]])
        kept = {key: name for name, key in self.own.items()}
        tables = (key for key, name in kept.items() if _TABLE.search(name))
        if any(".modules_to_save." in key and twins[key] == [key] for key in tables):
            # The adapter's own copy of a table or head is tied to nothing, whatever the base's config says.
            checkpoint.config = checkpoint.config | {"tie_word_embeddings": False}
        for key in [key for key in checkpoint.tensors if key not in kept]:
            checkpoint.set_aside(key, "part of an adapter: merged if it is active, or replaced by it")
        checkpoint.names |= {key: name for key, name in kept.items() if name != key}

    def describe(self) -> None:
        checkpoint = self.checkpoint
        checkpoint.update = True
        checkpoint.flattened = any(names.is_flattened(group.module) for group in self.groups)
        for group in self.groups:
            group.settings.require_untouched_base(group.name)
        updates = list(self._updates())
        for name, key in self.own.items():
            self._keep(name, key)
        for group in self.groups:
            for key in group.keys.values():
                checkpoint.set_aside(key, f"part of the update of {group.name}")
        for group, name, update in updates:
            key = group.key if group.key not in checkpoint.tensors else f"{group.key} ({name})"
            checkpoint.skipped.pop(key, None)
            checkpoint.tensors[key], checkpoint.names[key] = update, self._as_in_base(name)

    def _keep(self, name: str, key: str) -> None:
        """A tensor that an adapter holds whole: a module that was trained in full, or a saved table."""
        checkpoint, tensor = self.checkpoint, self.checkpoint.tensors[key]
        if re.search(r"(^|[._])(lora|hada|lokr|dora)_", name.partition(".")[2]):
            raise TerrainError(f"{key} is part of an update in a form that is not read; {MERGE_FIRST}")
        if key.startswith("bundle_emb."):
            checkpoint.set_aside(key, "a textual inversion that came with the adapter")
            return
        checkpoint.names[key] = name
        module = name.rpartition(".")[0]
        is_table = _TABLE.search(name) or key.endswith(".base_layer.weight")
        if not is_table or Settings.of(checkpoint).copies(module):
            return
        if checkpoint.base:
            checkpoint.tensors[key] = Overwrite(tensor.shape, tensor.dtype, tensor)
        elif any(group.name == module for group in self.groups):
            del checkpoint.names[key]  # the update has the table's address

    def _updates(self) -> Iterator[tuple[Factors, str, Update]]:
        """Each update that counts, with its factors and the name of its weight."""
        adapters = sorted({group.adapter for group in self.groups if group.adapter})
        if len(adapters) > 1 and not self.layers:
            raise TerrainError(
                f"it holds several adapters, {', '.join(adapters[:5])}; save the one that you mean"
            )
        stacks: dict[str, list[Factors]] = defaultdict(list)
        for group in self.groups:
            if self.layers and group.adapter not in section(group.layer, "scales"):
                continue
            if self.layers and "tokens" in group.keys and group.settings.tokens(group.name) is None:
                continue  # a head that is tied to the table, and shows the table's tokens again
            if self.is_whole and group.scale_is_a_guess:
                raise TerrainError(
                    f"{group.name} has both base weights and a LoRA, whose scale nothing gives; merge them, "
                    "or put the adapter_config.json beside them"
                )
            if group.parameters:
                stacks[group.name].append(group)
            else:
                yield from ((group, *named) for named in group.updates(self._is_flipped(group)))
        for stack in stacks.values():
            yield from self._experts(stack)

    def _is_flipped(self, group: Factors) -> bool:
        """Whether the weight is stored as [in, out]. PEFT corrects `fan_in_fan_out` layer by layer."""
        has_shape = not group.layer or f"{group.name}.weight" in self.shapes
        if has_shape and _CONV1D.search(group.name) and self._has_conv1d is not None:
            return self._has_conv1d
        if group.layer:
            return bool(group.layer["fan_in_fan_out"])
        stated = bool(group.settings.get(group.name, "fan_in_fan_out"))
        return stated and (bool(_CONV1D.search(group.name)) or not self._knows_layers)

    @cached_property
    def _has_conv1d(self) -> bool | None:
        """The first matrix of an MLP has more outputs than inputs."""
        shapes = (shape for name, shape in self.shapes.items() if name.endswith("c_fc.weight"))
        return next((shape[0] < shape[1] for shape in shapes if len(shape) == 2), None)

    @cached_property
    def _knows_layers(self) -> bool:
        return self._has_conv1d is not None or any(_CONV1D.search(group.name) for group in self.groups)

    def _experts(self, stack: list[Factors]) -> Iterator[tuple[Factors, str, Update]]:
        siblings = [replace(group.experts(), weight_type=self._expert_type) for group in stack]
        if not self.shapes:
            for group, experts in zip(stack, siblings, strict=True):
                yield from ((group, f"{name}.weight", one) for name, one in experts.apart(False, split=False))
            return
        fused, shapes = self._expert_shapes
        config = (self.checkpoint.base or self.checkpoint).config
        if stack[0].layer:
            flipped = not stack[0].layer["upright"]
        else:
            flipped = is_flipped(
                siblings, shapes, config.get("model_type"), stack[0].settings.stated.get("peft_version")
            )
        for group, experts in zip(stack, siblings, strict=True):
            if fused:
                yield group, f"{experts.module}.{experts.parameter}", experts.stacked(flipped)
            else:
                for name, update in experts.apart(flipped, split=True):
                    yield group, f"{name}.weight", update

    @cached_property
    def _expert_type(self) -> str | None:
        tensors = (self.checkpoint.base or self.checkpoint).tensors if self.shapes else {}
        return next((t.dtype for key, t in tensors.items() if "experts" in key and "lora" not in key), None)

    @cached_property
    def _expert_shapes(self) -> tuple[bool, dict[str, tuple[int, ...]]]:
        """Whether the base stacks its experts as PEFT saw them, and the shapes of one expert's matrices."""
        stacked: dict[str, tuple[int, ...]]
        stacked = {name.rpartition(".")[2]: s[1:] for name, s in self.shapes.items() if len(s) == 3}
        if stacked.keys() & ORDER:
            return True, stacked
        last = re.compile(r"(experts\.\d+\.(down_proj|w2)|ffn_down_exps)\.weight$")
        found = next((shape[-2:] for name, shape in self.shapes.items() if last.search(name)), (0, 0))
        width, inner = found if len(found) == 2 else (0, 0)
        shapes: dict[str, tuple[int, ...]] = {"down_proj": (width, inner), "up_proj": (inner, width)}
        shapes["gate_up_proj"] = (2 * inner, width)
        return False, shapes

    def _as_in_base(self, name: str) -> str:
        """A UNet's two layouts number their blocks differently, so that only a block's position pairs them."""
        module, _, last = name.rpartition(".")
        found = self._unet_modules.get(names.unet_position(module, self._unet_blocks))
        return f"{found}.{last}" if found else name

    @cached_property
    def _unet_modules(self) -> dict[str, str]:
        if not any(re.search(r"(input_blocks|down_blocks\.\d+\.attentions)\.", name) for name in self.shapes):
            return {}
        modules = (name.rpartition(".")[0] for name in self.shapes)
        return {names.unet_position(module, self._unet_blocks): module for module in modules}

    @cached_property
    def _unet_blocks(self) -> int:
        """The number of ResNet blocks in each level on the way down: in LDM's layout, before a resampler."""
        found = [
            re.search(r"down_blocks\.0\.resnets\.(\d{1,3})|input_blocks\.(\d{1,3})\.0\.op", n)
            for n in self.shapes
        ]
        resnets = [int(match[1]) + 1 for match in found if match and match[1]]
        if resnets:
            return max(resnets)
        resamplers = [int(match[2]) - 1 for match in found if match and match[2]]
        return max(min(resamplers, default=2), 1)
