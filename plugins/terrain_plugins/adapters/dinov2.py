"""DINOv2, as transformers stores it and as it holds it in memory."""

from collections.abc import Iterator

from terrain import Node, Preset, Site, adapter
from terrain_plugins.adapters.vit import PROJECTIONS, ends

PRESETS = {"dinov2-large": Preset("facebook/dinov2-large")}
# Head counts by width and depth, for files without a config.
KNOWN_HEADS = {(384, 12): 6, (768, 12): 12, (1024, 24): 16, (1536, 40): 24}


@adapter("dinov2", "dinov2_with_registers", presets=PRESETS)
def dinov2(model: Node) -> Iterator[Site]:
    model = model.section("vision_config", "backbone_config")
    known = KNOWN_HEADS if "encoder.layer.0.layer_scale1" in model else None
    for layer in model.layers("vision", "encoder.layer", known=known):
        yield layer["attention"].attention(*PROJECTIONS)
        mlp = layer["mlp"]
        # The giant model's SwiGLU is stored as one matrix, with the gate first.
        gate, up = mlp["weights_in"].weight.split(2)
        yield mlp.mlp(up=up or "fc1|up_proj", gate=gate or "gate_proj", down="fc2|weights_out|down_proj")
        yield layer.other(
            norm1="norm1", norm2="norm2", scale1="layer_scale1.lambda1", scale2="layer_scale2.lambda1"
        )
    yield from ends(model)
