"""T5Gemma2: a Gemma encoder and decoder, and a SigLIP vision tower."""

from collections.abc import Iterator

from terrain import Mismatch, Node, Preset, Site, adapter
from terrain_plugins.adapters.clip import tower

PRESETS = {
    "t5gemma2-1b-1b": Preset("google/t5gemma-2-1b-1b"),
    "t5gemma2-4b-4b": Preset("google/t5gemma-2-4b-4b"),
}


@adapter("t5gemma2", presets=PRESETS)
def t5gemma2(model: Node) -> Iterator[Site]:
    encoder = (model["encoder.text_model"] or model["encoder"]).section("encoder.text_config", "encoder")
    telling = "mlp.gate_proj" if model.partial else "pre_self_attn_layernorm"
    sign = f"encoder.text_model|encoder.layers.0.{telling}"
    if model.setting("model_type") != "t5gemma2" and not (model[sign] and encoder["layers.0.self_attn"]):
        raise Mismatch("the encoder's layers are not Gemma's")
    # The decoder has no cross-attention weights: one K and V serve its own states and the encoder's.
    for stack, half in (("encoder", encoder), ("decoder", model["decoder"].section("decoder"))):
        for layer in half.layers(stack, "layers"):
            block = layer["self_attn"]
            q, norm = block["q_proj"].weight, block["q_norm"].weight  # the norm is one head long
            heads = q.shape[0] // norm.size if q and norm else None
            if heads:
                layer.expect("num_attention_heads", heads)
            yield from layer.pre_norm(
                "rms+1",
                block.attention(q, "k_proj", "v_proj", "o_proj", heads=heads),
                layer["mlp"].mlp(up="up_proj", gate="gate_proj", down="down_proj"),
                norm1="pre_self_attn_layernorm",
                post_norm1="post_self_attn_layernorm",
                norm2="pre_feedforward_layernorm",
                post_norm2="post_feedforward_layernorm",
                q_norm=norm,
                k_norm=block["k_norm"],
            )
        top = half.at(stack)
        yield from top.ends(
            "rms+1", token="embed_tokens", end_of_image="embed_tokens.eoi_embedding", norm="norm"
        )
    vision = model["encoder.vision_tower.vision_model|encoder.vision_tower"].section("encoder.vision_config")
    yield from tower(vision, "vision")
    projector = model["encoder.multi_modal_projector"].at("vision")
    yield projector.other(projection=projector["mm_input_projection_weight"].weight.T)
