"""Llama and the decoders that share its names: Mistral, Qwen, Gemma, SmolLM, Phi-3 and their mixtures."""

from collections.abc import Iterator

from terrain import Node, Site, Weight, adapter
from terrain_plugins.adapters._decoders import feed_forward, fused_qkv

DENSE = "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "gemma3_text", "smollm3", "phi3"
MIXTURES = "mixtral", "qwen2_moe", "qwen3_moe", "olmoe"


@adapter(*DENSE, *MIXTURES)
def llama(model: Node) -> Iterator[Site]:
    body = text_model(model)
    for layer in body.layers("decoder", "layers"):
        block = layer["self_attn"]
        q, k, v = fused_qkv(block["qkv_proj"].weight, block["o_proj"].weight)
        site = block.attention(q or "q_proj", k or "k_proj", v or "v_proj", "o_proj")
        if site.kv_heads and site.heads == layer.count("num_attention_heads"):
            layer.expect("num_key_value_heads", site.kv_heads)
        yield site
        yield from beside_attention(layer)
    yield from ends(body, model["lm_head|language_model.lm_head"].weight)


def text_model(model: Node) -> Node:
    return (model["model.language_model|language_model.model|language_model|model"] or model).section(
        "text_config"
    )


def beside_attention(layer: Node) -> Iterator[Site]:
    yield from feed_forward(layer["mlp|block_sparse_moe|feed_forward"])
    yield layer.other(norm1="input_layernorm", q_norm="self_attn.q_norm", k_norm="self_attn.k_norm")
    # Llama's post_attention_layernorm feeds the MLP. Gemma 2's acts on the attention's output.
    if "post_feedforward_layernorm" in layer:
        yield layer.other(post_norm1="post_attention_layernorm", post_norm2="post_feedforward_layernorm")
        yield layer.other(norm2="pre_feedforward_layernorm")
    else:
        yield layer.other(norm2="post_attention_layernorm")
    yield layer.skip("rotary frequencies, not a weight", "self_attn.rotary_emb.inv_freq")


def ends(body: Node, head: Weight) -> Iterator[Site]:
    yield body.at("decoder").embedding(token="embed_tokens", head=head)
    yield body.at("decoder").other(norm="norm")
