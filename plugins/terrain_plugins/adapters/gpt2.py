"""GPT-2 and DistilGPT2. Their linear layers are stored as `[in, out]`, with Q, K and V side by side."""

from collections.abc import Iterator

from terrain import Node, Site, adapter

KEYS = {"heads": "n_head", "width": "n_embd", "depth": "n_layer"}
# Head counts by width and depth, for files without a config.
KNOWN_HEADS = {(768, 12): 12, (1024, 24): 16, (1280, 36): 20, (1600, 48): 25}


@adapter("gpt2")
def gpt2(model: Node) -> Iterator[Site]:
    body = (model["transformer"] or model).section("decoder")  # as the second half of a captioning model
    for layer in body.layers("decoder", "h", known=published(body), **KEYS):
        own, cross, mlp = layer["attn"], layer["crossattention"], layer["mlp"]
        q, k, v = own["c_attn"].weight.T.split(3)
        cross_k, cross_v = cross["c_attn"].weight.T.split(2)
        yield from layer.pre_norm(
            "layer",
            own.attention(q, k, v, own["c_proj"].weight.T),
            cross.attention(cross["q_attn"].weight.T, cross_k, cross_v, cross["c_proj"].weight.T, cross=True),
            mlp.mlp(up=mlp["c_fc"].weight.T, down=mlp["c_proj"].weight.T),
            norm1="ln_1",
            norm2="ln_2",
            cross_attention_norm="ln_cross_attn",
        )
        for block in (own, cross):
            yield block.skip("the causal mask, not a weight", "bias", "masked_bias")
    yield from body.at("decoder").ends(
        "layer", token="wte", position="wpe", head=model["lm_head"], norm="ln_f"
    )


def published(body: Node) -> dict[tuple[int, int], int]:
    """Many a home-made model has DistilGPT2's size, but not the causal masks that its files store."""
    if body["wte"].shape[:1] != (50257,) or body["wpe"].shape[:1] != (1024,):
        return {}
    if "h.0.attn.bias" in body:
        return KNOWN_HEADS | {(768, 6): 12}
    return KNOWN_HEADS
