"""What a config, which may hold anything, says of how the weights are stored."""

from collections.abc import Mapping

from terrain import Checkpoint, Config


def section(config: object, *names: str) -> Config:
    """A nested part of a config, which is empty if it is missing or is something else than a mapping."""
    for name in names:
        config = config.get(name) if isinstance(config, Mapping) else None
    return config if isinstance(config, Mapping) else {}


def settings(checkpoint: Checkpoint) -> Config:
    """What the config says of how the model was quantised."""
    config = checkpoint.config
    return (
        section(config, "quantization_config")
        or section(config, "text_config", "quantization_config")
        or section(config, "compression_config")
    )


def schemes(checkpoint: Checkpoint) -> list[Config]:
    """How each group of weights is quantised, in a config of compressed-tensors or ModelOpt."""
    groups = section(settings(checkpoint), "config_groups").values()
    return [scheme for group in groups if (scheme := section(group, "weights"))]


def declared_blocks(checkpoint: Checkpoint) -> list[object]:
    """The shapes of the blocks that share a scale, as far as the config states them."""
    blocks: list[object] = [settings(checkpoint).get("weight_block_size")]
    for scheme in schemes(checkpoint):
        group = scheme.get("group_size")
        blocks.append(scheme.get("block_structure") or (group and [1, group]))
    return blocks
