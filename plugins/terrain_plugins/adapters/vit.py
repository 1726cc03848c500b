"""ViT and DeiT, as transformers stores them and as it holds them in memory."""

from collections.abc import Iterator

from terrain import Mismatch, Node, Site, adapter

# Head counts by width and depth, for files without a config.
KNOWN_HEADS = {(192, 12): 3, (768, 12): 12, (1024, 24): 16, (1280, 32): 16}
PROJECTIONS = (
    "attention.query|q_proj",
    "attention.key|k_proj",
    "attention.value|v_proj",
    "output.dense|o_proj",
)


@adapter("vit", "deit", "vit_mae", "vit_msn")
def vit(model: Node) -> Iterator[Site]:
    model = model.section("vision_config", "encoder")
    for layer in model.layers("vision", "encoder.layer|layers", known=KNOWN_HEADS):
        if "attention" not in layer:
            raise Mismatch(f"{layer.path} has no attention")
        yield layer["attention"].attention(*PROJECTIONS)
        yield layer.mlp(up="intermediate.dense|mlp.fc1", down="output.dense|mlp.fc2")
        yield layer.other(norm1="layernorm_before", norm2="layernorm_after")
    yield from ends(model)


def ends(model: Node) -> Iterator[Site]:
    top, tables = model.at("vision"), model["embeddings"].at("vision")
    if "patch_embeddings" not in tables and not model.partial:
        raise Mismatch("there are no embeddings.patch_embeddings")
    yield tables.conv(patch="patch_embeddings.projection")
    yield tables.embedding(position="position_embeddings")
    yield tables.other(class_token="cls_token", mask_token="mask_token")
    yield tables.other(registers="register_tokens", distillation_token="distillation_token")
    yield top.other(norm="layernorm", pooler="pooler.dense")
