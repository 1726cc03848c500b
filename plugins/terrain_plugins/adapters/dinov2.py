"""DINOv2, as transformers stores it and as it holds it in memory."""

from collections.abc import Iterator

from terrain import Node, Preset, Site, adapter

PRESETS = {"dinov2-large": Preset("facebook/dinov2-large")}
# Head counts by width and depth, for files without a config.
KNOWN_HEADS = {(1024, 24): 16}


@adapter("dinov2", "dinov2_with_registers", presets=PRESETS)
def dinov2(model: Node) -> Iterator[Site]:
    for layer in model.layers("vision", "encoder.layer", known=KNOWN_HEADS):
        yield layer["attention"].attention(
            "attention.query|q_proj", "attention.key|k_proj", "attention.value|v_proj", "output.dense|o_proj"
        )
        mlp = layer["mlp"]
        # The giant model's SwiGLU is stored as one matrix, with the gate first.
        gate, up = mlp["weights_in"].weight.split(2)
        yield mlp.mlp(up=up or "fc1|up_proj", gate=gate or "gate_proj", down="fc2|weights_out|down_proj")
        yield layer.other(
            norm1="norm1", norm2="norm2", scale1="layer_scale1.lambda1", scale2="layer_scale2.lambda1"
        )
    top = model.at("vision")
    yield top.conv(patch="embeddings.patch_embeddings.projection")
    yield top.embedding(position="embeddings.position_embeddings")
    yield top.other(norm="layernorm", class_token="embeddings.cls_token", mask_token="embeddings.mask_token")
