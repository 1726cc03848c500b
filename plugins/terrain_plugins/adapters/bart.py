"""BART and Whisper, and the encoder-decoders that share their names: mBART, Marian, Pegasus, M2M-100."""

from collections.abc import Iterator

from terrain import Node, Site, adapter

PROJECTIONS = "q_proj", "k_proj", "v_proj", "out_proj"
# Head counts of Whisper's sizes by width and depth, for files without a config.
WHISPER_HEADS = {(384, 4): 6, (512, 6): 8, (768, 12): 12, (1024, 24): 16, (1280, 32): 20}


@adapter("bart", "mbart", "whisper", "marian", "pegasus", "m2m_100")
def bart(model: Node) -> Iterator[Site]:
    body = (model["model"] or model).section("decoder")  # an image-to-text model nests its decoder's config
    known = WHISPER_HEADS if "encoder.conv1" in body else None
    first = "encoder" if "encoder.layers" in body else "decoder"
    yield body.at(first).embedding(token=f"shared|{first}.embed_tokens")
    for stack in ("encoder", "decoder"):
        half = body[stack].at(stack)
        keys = {"heads": f"{stack}_attention_heads|num_attention_heads", "depth": f"{stack}_layers"}
        for layer in half.layers(stack, "layers", width="d_model|hidden_size", known=known, **keys):
            yield layer["self_attn"].attention(*PROJECTIONS)
            yield layer["encoder_attn"].attention(*PROJECTIONS, cross=True)
            yield layer.mlp(up="fc1", down="fc2")
            yield layer.other(norm1="self_attn_layer_norm", norm2="final_layer_norm")
            yield layer.other(cross_attention_norm="encoder_attn_layer_norm")
        if stack != first:
            yield half.embedding(token="embed_tokens")
        yield half.embedding(position="embed_positions")
        yield half.conv(conv1="conv1", conv2="conv2")
        yield half.other(first_norm="layernorm_embedding", norm="layer_norm|final_layer_norm")
    yield model.at("decoder").embedding(head="lm_head|proj_out|output_projection")
