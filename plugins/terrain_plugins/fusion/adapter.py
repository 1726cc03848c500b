"""Lets `terrain profile` open a fusion checkpoint like any other model."""

from collections.abc import Iterator

from terrain import Node, Site, adapter

from . import MODEL_TYPE, head_count

HEADS = {"text": ("text_head", "word_head"), "vision": ("image_head", "region_head")}


@adapter(MODEL_TYPE)
def fusion(model: Node) -> Iterator[Site]:
    if model.setting("model_type") != MODEL_TYPE:
        return
    heads = head_count(width) if (width := model.count("text.shape.width")) else None
    for layer in model.layers("fusion", "layers", depth="options.layers"):
        yield layer["attention"].attention("q", "k", "v", "o", heads=heads)
        yield layer.mlp(up="up", down="down")
    yield model["pool"].at("vision", 0).attention("q", "k", "v", "o", heads=heads, cross=True)
    yield model.at("vision").embedding(query="queries", position="image_positions")
    yield model.at("vision").other(input="patch_input")
    yield model.at("text").embedding(position="text_positions")
    banks = (f"banks.{name}" for name in ("text.vector", "text.words", "images.vector", "images.regions"))
    yield model.skip("embeddings of training data, not weights", *banks)
    for stack, names in HEADS.items():
        for number, name in enumerate(names):
            head = model.at(stack, number)
            yield head.mlp(up=f"{name}.up", down=f"{name}.down", direct=f"{name}.direct|{name}")
            yield head.other(centre=f"{name}.centre", spread=f"{name}.spread")
