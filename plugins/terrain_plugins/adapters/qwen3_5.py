"""Qwen3.5: linear attention in most layers, gated softmax attention in the others, and a vision tower."""

from collections.abc import Iterator

from terrain import Mismatch, Node, Norm, Preset, Site, adapter
from terrain_plugins.adapters.llama import around, ends, text_model
from terrain_plugins.adapters.timm_vit import tower

PRESETS = {"qwen3.5-0.8b": Preset("Qwen/Qwen3.5-0.8B"), "qwen3.5-4b": Preset("Qwen/Qwen3.5-4B")}
TYPES = "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"


@adapter(*TYPES, presets=PRESETS)
def qwen3_5(model: Node) -> Iterator[Site]:
    body = text_model(model)
    has_linear = any("linear_attn" in layer for layer in body["layers"])
    if model.setting("model_type") not in TYPES and not has_linear:
        raise Mismatch("no layer has linear attention")
    drafter = model["mtp"].section("text_config")  # multi-token prediction
    for layer in (
        *body.layers("decoder", "layers"),
        *drafter.layers("mtp", "layers", depth="mtp_num_hidden_layers"),
    ):
        yield from around(layer, "rms+1", *gated(layer["self_attn"]), *linear(layer["linear_attn"]))
    yield from ends(body, "rms+1", model["lm_head"].weight)
    vision = model["model.visual|visual"].section("vision_config").at("vision")
    yield from tower(vision, "layer", {})
    yield vision["merger"].other(merger="linear_fc1", projection="linear_fc2", merger_norm="norm")


def gated(block: Node) -> Iterator[Site]:
    """Each head's rows of q_proj are followed by as many that gate its output."""
    both, norm = block["q_proj"].weight, block["q_norm"].weight
    size = None
    if both:
        size = norm.size if norm else block.count("head_dim")
    if size:
        heads = both.shape[0] // (2 * size)
        block.expect("num_attention_heads", heads)
        q, gate = (both.reshape(heads, 2, size, -1)[:, half].reshape(heads * size, -1) for half in (0, 1))
        yield block.attention(q, "k_proj", "v_proj", "o_proj", heads=heads)
        yield block.projections((), gate=gate)
    else:
        yield block.projections(["o"], q_and_gate=both, k="k_proj", v="v_proj", o="o_proj")


def linear(block: Node) -> Iterator[Site]:
    """A gated delta rule. It has no softmax, so its projections do not form a block."""
    fused, output = block["in_proj_qkv"].weight, block["out_proj"].weight
    if fused and output:
        keys = (fused.shape[0] - output.shape[-1]) // 2
        q, k, v = fused.split([keys, keys, output.shape[-1]])
        yield block.projections((), linear_q=q, linear_k=k, linear_v=v)
    site = block.projections(["linear_o"], linear_o=output, linear_gate="in_proj_z")
    gain = block["norm"].weight
    yield site.wire("linear_o", before=Norm(gain, divides=True)) if gain else site
    yield block.other(linear_decay="in_proj_a", linear_beta="in_proj_b", linear_norm="norm")
    yield block.conv(linear_conv="conv1d")
