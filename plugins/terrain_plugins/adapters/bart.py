"""BART and Whisper, and the encoder-decoders that share their names: mBART, Marian, Pegasus, M2M-100."""

from collections.abc import Iterator

from terrain import Node, Site, adapter

PROJECTIONS = "q_proj", "k_proj", "v_proj", "out_proj"
NORMS = {"norm1": "self_attn_layer_norm", "norm2": "final_layer_norm"}
NORMS |= {"cross_attention_norm": "encoder_attn_layer_norm"}
# Head counts of Whisper's sizes by width and depth, for files without a config.
WHISPER_HEADS = {(384, 4): 6, (512, 6): 8, (768, 12): 12, (1024, 24): 16, (1280, 32): 20}


@adapter("bart", "mbart", "whisper", "marian", "pegasus", "m2m_100")
def bart(model: Node) -> Iterator[Site]:
    body = (model["model"] or model).section("decoder")  # an image-to-text model nests its decoder's config
    known = WHISPER_HEADS if body["encoder.conv1"].shape[1:] in ((80, 3), (128, 3)) else None
    first = "encoder" if "encoder.layers" in body else "decoder"
    table, memory = body[f"shared|{first}.embed_tokens"], None
    for stack in ("encoder", "decoder"):
        half = body[stack].at(stack)
        last = half["layer_norm|final_layer_norm"]
        post = not last  # BART and Marian have a norm after each block, and so need no last one
        keys = {"heads": f"{stack}_attention_heads|num_attention_heads", "depth": f"{stack}_layers"}
        for layer in half.layers(stack, "layers", width="d_model|hidden_size", known=known, **keys):
            own, cross = layer["self_attn"], layer["encoder_attn"]
            sites = own.attention(*PROJECTIONS), cross.attention(*PROJECTIONS, cross=True)
            mlp = layer.mlp(up="fc1", down="fc2")
            if post:
                feeding = half["layernorm_embedding"] or None
                yield from layer.post_norm("layer", *sites, mlp, first=feeding, memory=memory, **NORMS)
                last = layer["final_layer_norm"]
            else:
                yield from layer.pre_norm("layer", *sites, mlp, memory=memory, **NORMS)
        head = {"head": model["lm_head|proj_out|output_projection"]} if stack == "decoder" else {}
        tables = {
            "token": table if stack == first else half["embed_tokens"],
            "position": half["embed_positions"],
        }
        yield from half.ends(
            "layer",
            first_norm="layernorm_embedding",
            norm=last,
            shared=table,
            post_norm=post,
            **tables,
            **head,
        )
        convolutions = half.conv(conv1="conv1", conv2="conv2").wire("conv1", writes=half.space("channels"))
        yield convolutions.wire("conv2", reads=half.space("channels"), writes=half.stream)
        memory = last
