"""The diffusion transformer of Flux.2, in diffusers' layout and in that of Black Forest Labs."""

from collections.abc import Iterator

from terrain import Mismatch, Node, Site, adapter
from terrain_plugins.adapters._joint import IMAGE, TEXT, attention, conditioning, head_count, inputs

STREAMS = ("image", "img", IMAGE, "ff|img_mlp"), ("text", "txt", TEXT, "ff_context|txt_mlp")


@adapter("Flux2Transformer2DModel", components={"model.diffusion_model": "transformer"})
def flux2(model: Node) -> Iterator[Site]:
    singles = "single_transformer_blocks|single_blocks"
    is_fused = any("attn.to_qkv_mlp_proj" in block for block in model[singles])
    if "double_stream_modulation_img" not in model and not is_fused:
        raise Mismatch("the layers do not share one modulation")
    model = model.on(model.at("image").stream)
    for stack, short, names, mlp in STREAMS:
        for layer in model.layers(stack, "transformer_blocks|double_blocks", depth="num_layers"):
            yield from attention(layer[names["attention"]], names)
            gate, up = layer[mlp]["linear_in|0"].weight.split(2)
            yield layer[mlp].mlp(up=up, gate=gate, down="linear_out|2")
        yield model[f"double_stream_modulation_{short}"].at(stack).other(shared_modulation="linear|lin")
    for layer in model.layers("single", singles, depth="num_single_layers"):
        yield from single(layer)
    yield model["single_stream_modulation"].at("single").other(shared_modulation="linear|lin")
    yield from inputs(model)
    yield from conditioning(model)


def single(layer: Node) -> Iterator[Site]:
    """One matrix holds the rows of Q, K, V, the gate and `up`, and another the columns of O and `down`."""
    fused, output = layer["attn.to_qkv_mlp_proj|linear1"].weight, layer["attn.to_out|linear2"].weight
    width = output.shape[0] if output else 0  # a LoRA may update either matrix alone
    if fused:
        width = fused.shape[-1]
    q, k, v = fused[: 3 * width].split(3)
    gate, up = fused[3 * width :].split(2)
    q_norm = layer["attn.norm_q|norm.query_norm.scale"].weight
    yield layer.attention(q, k, v, output[:, :width], heads=head_count(q, q_norm))
    yield layer.mlp(up=up, gate=gate, down=output[:, width:])
    yield layer.other(q_norm=q_norm, k_norm="attn.norm_k|norm.key_norm.scale")
