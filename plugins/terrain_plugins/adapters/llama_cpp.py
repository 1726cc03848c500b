"""GGUF files of Llama-style decoders, with llama.cpp's changes to the weights undone."""

from collections.abc import Iterator

from terrain import Node, NormKind, Site, Weight, adapter
from terrain_plugins.adapters._decoders import fused_qkv

KEYS = {"heads": "attention_head_count", "width": "embedding_length", "depth": "block_count"}
# For these, the converter interleaves the two halves of each head of Q and K. Mistral is stored as "llama".
INTERLEAVED = (
    *("llama", "llama-embed", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid", "olmo"),
    *("arcee", "arctic", "baichuan", "deci", "deepseek", "internlm2", "minicpm", "xverse"),
)
# For these, it adds 1 to every norm.
SHIFTED: dict[str, NormKind] = dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma-embedding"), "rms+1")
SHIFTED["nemotron"] = "layer+1"
# These are known to have an RMSNorm before each block.
RMS = (
    *("llama", "llama-embed", "mistral3", "smollm3", "phi3", "olmoe", "arcee", "baichuan", "internlm2"),
    *("qwen2", "qwen2moe", "qwen3", "qwen3moe", "deepseek", "xverse"),
)
NORMS = {"norm1": "attn_norm", "norm2": "ffn_norm", "q_norm": "attn_q_norm", "k_norm": "attn_k_norm"}
NORMS |= {"post_norm1": "post_attention_norm", "post_norm2": "post_ffw_norm"}


@adapter()
def llama_cpp(model: Node) -> Iterator[Site]:
    model = model.section("gguf")
    family = str(model.setting("general_architecture"))
    stack = "encoder" if model.setting("attention_causal") is False else "decoder"
    kind = SHIFTED.get(family, "rms" if family in RMS else None)

    def gain(norm: Node) -> Weight:
        return norm.weight - 1 if family in SHIFTED else norm.weight

    for layer in model.layers(stack, "blk", known=None, **KEYS):
        q, k, v = fused_qkv(layer["attn_qkv"].weight, layer["attn_output"].weight)
        site = layer.attention(q or "attn_q", k or "attn_k", v or "attn_v", "attn_output")
        if family in INTERLEAVED and site.head_size:
            q, k = (by_halves(site.weights[role], site.head_size) for role in "qk")
            site = layer.attention(q, k, site.weights["v"], "attn_output")
        gains = {role: gain(layer[name]) for role, name in NORMS.items()}
        yield from layer.pre_norm(kind, site, *feed_forward(layer), **gains)
    last = gain(model["output_norm"])
    yield from model.at(stack).ends(
        kind, token="token_embd", position="position_embd", head="output", norm=last
    )
    yield model.skip(
        "rotary frequencies, not a weight", "rope_freqs", "rope_factors_long", "rope_factors_short"
    )


def by_halves(weight: Weight, head_size: int) -> Weight:
    rows = weight.shape[0]
    return weight.reshape(rows // head_size, head_size // 2, 2, -1).transpose(0, 2, 1, 3).reshape(rows, -1)


def feed_forward(layer: Node) -> Iterator[Site]:
    gate, up, down = (layer[f"ffn_{role}"].weight for role in ("gate", "up", "down"))
    if up and down and up.shape[0] == 2 * down.shape[-1]:
        gate, up = up.split(2)
    yield layer.mlp(up=up, gate=gate, down=down, router="ffn_gate_inp")
    gate, up, down, fused = (layer[f"ffn_{role}_exps"].weight for role in ("gate", "up", "down", "gate_up"))
    experts = down.shape[0] if down and len(down.shape) == 3 else 0
    for number in range(experts):
        own_gate, own_up = fused[number].split(2) if fused else (gate[number], up[number])
        yield layer.mlp(number, up=own_up, gate=own_gate, down=down[number])
    yield layer.mlp(prefix="shared_", up="ffn_up_shexp", gate="ffn_gate_shexp", down="ffn_down_shexp")
    yield layer.other(shared_router="ffn_gate_inp_shexp")
