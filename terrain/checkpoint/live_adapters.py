"""What the state dict of a model with PEFT's layers does not say: which adapters count, and their scales."""

import torch

from terrain.aliases import Json


def live_adapters(model: torch.nn.Module) -> Json | None:
    """The config of each active adapter, and the state of each adapted layer. None if there are no such layers.

    An adapter that is switched off, or is already merged into the weights, has no scale.
    """
    modules = dict(model.named_modules())
    configs = next(
        (module.peft_config for module in modules.values() if hasattr(module, "peft_config")), None
    )
    if not isinstance(configs, dict):
        return None
    layers = {}
    for name, layer in modules.items():
        if not hasattr(type(layer), "disable_adapters") or not hasattr(layer, "_active_adapter"):
            continue
        active = [] if layer.disable_adapters else layer.active_adapters
        pending = [adapter for adapter in active if adapter not in getattr(layer, "merged_adapters", ())]
        scaling = getattr(layer, "scaling", {})
        layers[name] = {
            "scales": {adapter: scaling.get(adapter, 1.0) for adapter in pending},
            "fan_in_fan_out": bool(getattr(layer, "fan_in_fan_out", False)),
            "parameter": getattr(layer, "parameter_name", None),
            "upright": getattr(layer, "_did_swap_in_out_features", False),
        }
    return {"configs": {name: config.to_dict() for name, config in configs.items()}, "layers": layers}
