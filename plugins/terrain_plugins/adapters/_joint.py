"""What Flux and Stable Diffusion 3 share: image and text have their own weights, under one softmax."""

from collections.abc import Iterator

from terrain import Mismatch, Node, Site, Weight

# Each stream's modules as diffusers, Black Forest Labs and Stability name them.
IMAGE = {
    "attention": "img_attn|attn",
    "projections": "to_q to_k to_v to_out.0|proj",
    "norms": "norm_q|norm.query_norm.scale|ln_q norm_k|norm.key_norm.scale|ln_k",
    "mlp": "ff.net|img_mlp|mlp",
    "modulation": "norm1.linear|img_mod.lin|adaLN_modulation.1",
}
TEXT = {
    "attention": "txt_attn|attn",
    "projections": "add_q_proj add_k_proj add_v_proj to_add_out|proj",
    "norms": "norm_added_q|norm.query_norm.scale|ln_q norm_added_k|norm.key_norm.scale|ln_k",
    "mlp": "ff_context.net|txt_mlp|mlp",
    "modulation": "norm1_context.linear|txt_mod.lin|adaLN_modulation.1",
}
EMBEDDERS = {
    "time": "time_text_embed.timestep_embedder|time_guidance_embed.timestep_embedder|time_in|t_embedder.mlp",
    "pooled": "time_text_embed.text_embedder|vector_in|y_embedder.mlp",
    "guidance": "time_text_embed.guidance_embedder|time_guidance_embed.guidance_embedder|guidance_in",
}


def stream(layer: Node, names: dict[str, str]) -> Iterator[Site]:
    yield from attention(layer[names["attention"]], names)
    mlp = layer[names["mlp"]]
    up, down = mlp["0.proj|0|fc1"].weight, mlp["2|fc2"].weight
    if up and down and up.shape[0] != down.shape[-1]:
        raise Mismatch(f"{mlp.path} is gated")
    yield mlp.mlp(up=up, down=down)
    modulation = layer[names["modulation"]].weight
    closing = "adaLN_modulation" in layer and modulation.shape[0] == 2 * modulation.shape[-1]
    yield layer.other(modulation=scale_first(modulation) if closing else modulation)


def attention(block: Node, names: dict[str, str]) -> Iterator[Site]:
    q, k, v, o = (block[name].weight for name in names["projections"].split())
    if "qkv" in block:
        q, k, v = block["qkv"].weight.split(3)
    q_norm, k_norm = (block[name].weight for name in names["norms"].split())
    heads = head_count(q, q_norm)
    yield block.attention(q, k, v, o, heads=heads) if o else block.projections((), q=q, k=k, v=v)
    yield block.other(q_norm=q_norm, k_norm=k_norm)


def head_count(q: Weight, norm: Weight) -> int | None:
    """The norm of the queries is one head long."""
    return q.shape[0] // norm.size if q and norm and q.shape[0] > norm.size else None


def scale_first(weight: Weight) -> Weight:
    """The original code has a closing modulation's shift before its scale, and diffusers the reverse."""
    rows = weight.shape[0] if weight else 0
    return weight.reshape(2, rows // 2, -1)[::-1].reshape(rows, -1)


def inputs(model: Node) -> Iterator[Site]:
    """The projections that bring Flux's image and text into their one stream."""
    yield model.at("image").other(input="x_embedder|img_in").wire("input", writes=model.stream)
    yield model.at("text").other(input="context_embedder|txt_in").wire("input", writes=model.stream)


def conditioning(model: Node) -> Iterator[Site]:
    for role, path in EMBEDDERS.items():
        yield model[path].other(**{f"{role}1": "linear_1|in_layer|0", f"{role}2": "linear_2|out_layer|2"})
    modulation = scale_first(model["final_layer.adaLN_modulation.1"].weight) or "norm_out.linear"
    yield model.at("image").other(modulation=modulation, output="proj_out|final_layer.linear")
