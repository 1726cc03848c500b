"""DistilBERT, at the addresses of the BERT that it was distilled from."""

from collections.abc import Iterator

from terrain import Node, Site, adapter

KEYS = {"heads": "n_heads", "width": "dim", "depth": "n_layers"}
# Head counts by width and depth, for files without a config.
KNOWN_HEADS = {(768, 6): 12}


@adapter("distilbert")
def distilbert(model: Node) -> Iterator[Site]:
    for layer in model.layers("encoder", "transformer.layer", known=KNOWN_HEADS, **KEYS):
        yield layer["attention"].attention("q_lin", "k_lin", "v_lin", "out_lin")
        yield layer["ffn"].mlp(up="lin1", down="lin2")
        yield layer.other(norm1="sa_layer_norm", norm2="output_layer_norm")
    tables = model["embeddings"].at("encoder")
    yield tables.embedding(token="word_embeddings", position="position_embeddings")
    yield tables.other(first_norm="LayerNorm")
