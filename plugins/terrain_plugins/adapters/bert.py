"""BERT, and the encoders that share its names: RoBERTa, XLM-R, ELECTRA, MiniLM."""

from collections.abc import Iterator

from terrain import Node, Preset, Site, adapter

PRESETS = {"bert-large": Preset("google-bert/bert-large-uncased")}
# Head counts by width and depth, for files without a config.
KNOWN_HEADS = {(1024, 24): 16}


@adapter("bert", "roberta", "xlm-roberta", "camembert", "electra", presets=PRESETS)
def bert(model: Node) -> Iterator[Site]:
    model = model.section("text_config")
    for layer in model.layers("encoder", "encoder.layer", known=KNOWN_HEADS):
        projections = "self.query", "self.key", "self.value", "output.dense"
        yield layer["attention"].attention(*projections)
        yield layer["crossattention"].attention(*projections, cross=True)
        yield layer.mlp(up="intermediate.dense", down="output.dense")
        yield layer.other(norm1="attention.output.LayerNorm", norm2="output.LayerNorm")
    tables = model["embeddings"].at("encoder")
    yield tables.embedding(
        token="word_embeddings", position="position_embeddings", type="token_type_embeddings"
    )
    yield tables.other(first_norm="LayerNorm")
    yield model.at("encoder").other(pooler="pooler.dense")
