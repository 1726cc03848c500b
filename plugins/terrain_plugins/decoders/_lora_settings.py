"""What the config of an adapter says: its scales, and whether its factors are the whole of its update."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from terrain import Checkpoint, Config, JsonValue, TerrainError
from terrain_plugins.decoders._config import section

MERGE_FIRST = "merge it into its base first"
# Options under which the update is not scale·B·A, with the name of the method.
_VARIANTS = {
    "alora_invocation_tokens": "an activated LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "layer_replication": "a LoRA with layer_replication",
    "use_bdlora": "a block-diagonal LoRA",
    "use_qalora": "QA-LoRA",
}
# Any other way to initialise takes the first factors out of the base's weights.
_KEEPS_BASE = ("None", "True", "False", "gaussian", "eva", "orthogonal", "mica", "nora")
_METHODS = {"pissa": "PiSSA", "olora": "OLoRA", "corda": "CorDA", "loftq": "LoftQ", "lora_ga": "LoRA-GA"}


@dataclass(frozen=True)
class Settings:
    """PEFT's or mlx-lm's adapter_config.json, or the copy that diffusers puts in the header of the file."""

    stated: Config

    @classmethod
    def of(cls, checkpoint: Checkpoint, adapter: str | None = None) -> Settings:
        own = section(checkpoint.config, "lora")
        if "layers" in own and "configs" in own:
            return cls(section(own, "configs", adapter or ""))
        try:
            header = json.loads(section(checkpoint.config, "file_metadata")["lora_adapter_metadata"])
        except KeyError, TypeError, ValueError, RecursionError:
            header = {}
        return cls(own or section(header))

    def get(self, module: str, name: str) -> JsonValue:
        """diffusers has settings for each part of a pipeline, under its name."""
        return self.stated.get(f"{module.partition('.')[0]}.{name}", self.stated.get(name))

    def require_lora(self) -> None:
        """Raise for another of PEFT's methods, and for a variant whose update is not read."""
        method = self.stated.get("peft_type") or "LORA"
        method = str(getattr(method, "value", method))
        if method not in ("LORA", "TRAINABLE_TOKENS"):
            raise TerrainError(
                f"this is a PEFT adapter of the type {method:.40}, which is not read; {MERGE_FIRST}"
            )
        for option, name in _VARIANTS.items():
            if self.stated.get(option):
                raise TerrainError(f"this adapter is {name}, which is not read; {MERGE_FIRST}")

    def require_untouched_base(self, module: str) -> None:
        """Raise if training began by changing the base, so that B·A is not the update."""
        start = str(self.get(module, "init_lora_weights"))
        if start not in _KEEPS_BASE:
            name = _METHODS.get(start.lower().partition("_niter")[0], start)
            raise TerrainError(
                f"this adapter began as {name:.40}, which changes the base, so its factors are not its update; "
                f"{MERGE_FIRST}, or save it with path_initial_model_for_weight_conversion"
            )

    def rank(self, module: str) -> object:
        return self._by_pattern(module, "rank_pattern", "r")

    def scale(self, module: str, rank: int) -> float | None:
        """None if the config does not say."""
        if (scale := section(self.stated, "lora_parameters").get("scale")) is not None:
            return _number("scale", scale)
        if (alpha := self._by_pattern(module, "alpha_pattern", "lora_alpha")) is None:
            return None
        return _number("lora_alpha", alpha) / (math.sqrt(rank) if self.get(module, "use_rslora") else rank)

    def parameters(self, module: str) -> list[str]:
        """The parameters of a module that `target_parameters` names."""
        targets = self.get(module, "target_parameters")
        if not isinstance(targets, list):
            return []
        split = (str(target).rpartition(".") for target in targets)
        return [name for owner, _, name in split if f".{module}".endswith(f".{owner or 'experts'}")]

    def copies(self, module: str) -> bool:
        """Whether the adapter has its own copy of a module, which is then tied to nothing."""
        saved = self.get(module, "modules_to_save")
        named = isinstance(saved, list) and any(module.endswith(str(name)) for name in saved)
        return named and not self.get(module, "ensure_weight_tying")

    def tokens(self, module: str) -> object:
        """The rows of a table that were trained."""
        stated = self.get(module, "trainable_token_indices") or self.get(module, "token_indices")
        if isinstance(stated, Mapping):
            return next((rows for name, rows in stated.items() if module.endswith(name)), None)
        return stated

    def _by_pattern(self, module: str, patterns: str, default: str) -> object:
        """The first pattern counts that matches the end of the name, as the adapted model itself has it."""
        part, _, inside = module.partition(".")
        name = inside if f"{part}.{patterns}" in self.stated else module
        for pattern, value in section(self.get(module, patterns)).items():
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", name):
                    return value
            except re.error as error:
                raise TerrainError(
                    f"the LoRA's {patterns} {pattern!r} is not a regular expression"
                ) from error
        return self.get(module, default)


def _number(name: str, value: object) -> float:
    if not isinstance(value, int | float) or not abs(value) < 1e30:
        raise TerrainError(f"the LoRA's {name} should be a number, not {value!r:.40}")
    return value
