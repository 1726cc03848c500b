"""The diffusion transformer of Flux.1, in diffusers' layout and in that of Black Forest Labs."""

from collections.abc import Iterator

from terrain import Mismatch, Node, Site, adapter
from terrain_plugins.adapters._joint import IMAGE, TEXT, conditioning, head_count, inputs, stream


@adapter("FluxTransformer2DModel", components={"model.diffusion_model": "transformer"})
def flux(model: Node) -> Iterator[Site]:
    # The single blocks put image and text side by side, so all three stacks have the same coordinates.
    model = model.on(model.at("image").stream)
    for layer in model.layers("image", "transformer_blocks|double_blocks", depth="num_layers"):
        yield from stream(layer, IMAGE)
        yield from stream(layer.at("text", layer.layer), TEXT)
    for layer in model.layers("single", "single_transformer_blocks|single_blocks", depth="num_single_layers"):
        yield from single(layer)
    if "single_transformer_blocks|single_blocks|double_blocks" not in model:
        raise Mismatch("there are no single-stream blocks")
    yield from inputs(model)
    yield from conditioning(model)


def single(layer: Node) -> Iterator[Site]:
    """Attention and MLP run side by side, and one matrix holds the output columns of both."""
    q, k, v, up = (layer[name].weight for name in ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"))
    if fused := layer["linear1"].weight:
        width = fused.shape[-1]
        q, k, v, up = fused.split([width, width, width, fused.shape[0] - 3 * width])
    output = layer["proj_out|linear2"]
    width = output.weight.shape[0] if output.weight else 0
    o, down = output.weight[:, :width], output.weight[:, width:]
    if up and down and up.shape[0] != down.shape[-1]:
        raise Mismatch(f"the MLP of {layer.path} is gated")
    q_norm = layer["attn.norm_q|norm.query_norm.scale"].weight
    yield layer.attention(q, k, v, o, heads=head_count(q, q_norm))
    yield layer.mlp(up=up, down=down)
    yield layer.other(q_norm=q_norm, k_norm="attn.norm_k|norm.key_norm.scale")
    yield layer.other(modulation="norm.linear|modulation.lin", **{"output.bias": output["bias"]})
