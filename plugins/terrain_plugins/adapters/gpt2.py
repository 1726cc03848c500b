"""GPT-2 and DistilGPT2. Their linear layers are stored as `[in, out]`, with Q, K and V side by side."""

from collections.abc import Iterator

from terrain import Node, Site, adapter

KEYS = {"heads": "n_head", "width": "n_embd", "depth": "n_layer"}
# Head counts by width and depth, for files without a config.
KNOWN_HEADS = {(768, 6): 12, (768, 12): 12, (1024, 24): 16, (1280, 36): 20, (1600, 48): 25}


@adapter("gpt2")
def gpt2(model: Node) -> Iterator[Site]:
    body = model["transformer"] or model
    for layer in body.layers("decoder", "h", known=KNOWN_HEADS, **KEYS):
        own, cross, mlp = layer["attn"], layer["crossattention"], layer["mlp"]
        q, k, v = own["c_attn"].weight.T.split(3)
        yield own.attention(q, k, v, own["c_proj"].weight.T)
        k, v = cross["c_attn"].weight.T.split(2)
        yield cross.attention(cross["q_attn"].weight.T, k, v, cross["c_proj"].weight.T, cross=True)
        yield mlp.mlp(up=mlp["c_fc"].weight.T, down=mlp["c_proj"].weight.T)
        yield layer.other(norm1="ln_1", norm2="ln_2", cross_attention_norm="ln_cross_attn")
        for block in (own, cross):
            yield block.skip("the causal mask, not a weight", "bias", "masked_bias")
    top = body.at("decoder")
    yield top.embedding(token="wte", position="wpe", head=model["lm_head"])
    yield top.other(norm="ln_f")
