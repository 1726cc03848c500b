"""What a config promises and the tensors lack: layers, a token table, a head, a decoder, the last norm."""

import re

from terrain.aliases import Config
from terrain.model.shapes import NORM, NUMBER, Fault, Faults, Shapes

LAYERS = "the layers"

_TABLE = re.compile(r"(^|\.)(embed_tokens|word_embeddings|wte|shared|embed_in)\.weight$")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")
_CLASSIFIER = re.compile(r"For(Image|Sequence|Token|Audio)Classification$")
_MOST_PADDING = 1024  # rows that a table has beyond its vocabulary
_ALIGNMENT = 64  # of a padded table


def broken_promises(shapes: Shapes, config: Config) -> Faults:
    """Only of a config that names its class, as one does that was saved with the weights."""
    classes = config.get("architectures")
    if not isinstance(classes, list) or not classes:
        return
    yield from _lost_layers(shapes, config)
    model_class = str(classes[0])
    generates = model_class.endswith(("ForCausalLM", "LMHeadModel"))
    # A bridge between two models, such as a Q-Former, is handed vectors, whatever its config says of tokens.
    is_bridge = "encoder_hidden_size" in config and not _mentions(shapes, "emb")
    takes_text = generates or (not is_bridge and all(len(shape) <= 2 for shape in shapes.values()))
    if takes_text and type(vocabulary := config.get("vocab_size")) is int:
        untied = generates and config.get("tie_word_embeddings") is False
        resized = list(_resized_tables(shapes, vocabulary))
        yield from resized or _missing_tables(shapes, vocabulary, untied)
    if generates and _lacks_last_norm(shapes, config):
        yield "the last norm", Fault("missing", "it is missing, though the layers have their norms.")
    if _CLASSIFIER.search(model_class) and _lacks_classifier(shapes, config):
        yield "the classifier", Fault("missing", f"no tensor scores the labels of this {model_class}.")
    has_decoder = model_class.endswith("ForConditionalGeneration") and config.get("is_encoder_decoder")
    if has_decoder and _mentions(shapes, "encoder") and not _mentions(shapes, "decoder"):
        yield "the decoder", Fault("missing", f"it is missing, though a {model_class} has one.")


def _lost_layers(shapes: Shapes, config: Config) -> Faults:
    """Of a model with one stack, whose layers share no weights."""
    depth = config.get("num_hidden_layers", config.get("n_layer"))
    has_width = "hidden_size" in config or "n_embd" in config
    if type(depth) is not int or not has_width or "num_hidden_groups" in config:
        return
    layers = {(name[: found.start()], found[0]) for name in shapes if (found := NUMBER.search(name))}
    if len({stack for stack, _ in layers}) <= 1 and len(layers) < depth:
        yield LAYERS, Fault("missing", f"the config has {depth} of them, and the file {len(layers)}.")


def _mentions(shapes: Shapes, word: str) -> bool:
    return any(word in name.lower() for name in shapes)


def _resized_tables(shapes: Shapes, vocabulary: int) -> Faults:
    """Tokens were added or dropped, and the config or the other table was left as it was."""
    tables, heads = (
        {name: shape[0] for name, shape in shapes.items() if len(shape) == 2 and kind.search(name)}
        for kind in (_TABLE, _HEAD)
    )

    def fits(rows: int) -> bool:
        padded = 0 < rows - vocabulary <= _MOST_PADDING and rows % _ALIGNMENT == 0
        return rows == vocabulary or padded

    # A table may have a few rows for tokens that are read and never written.
    head_fits = any(map(fits, heads.values()))
    table_fits = any(fits(rows) or (head_fits and rows > vocabulary) for rows in tables.values())
    misfits = ({} if table_fits else tables) | ({} if head_fits else heads)
    for name, rows in misfits.items():
        yield name, Fault("reshaped", f"it has {rows:,} rows, and the config a vocabulary of {vocabulary:,}.")


def _missing_tables(shapes: Shapes, vocabulary: int, untied: bool) -> Faults:
    tables = [
        name
        for name, shape in shapes.items()
        if len(shape) == 2
        and any(0 <= side - vocabulary <= _MOST_PADDING for side in shape)
        and (not NUMBER.search(name) or re.search("emb|head", name))
    ]
    only_heads = all(re.search("head|out", name) for name in tables)
    if not tables or (untied and only_heads):
        text = f"it is missing, though the config has a vocabulary of {vocabulary:,}."
        yield "the token table", Fault("missing", text)
    elif untied and len(tables) == 1:
        text = "it is missing, and the config does not tie it to the table."
        yield "lm_head.weight", Fault("missing", text)


def _lacks_last_norm(shapes: Shapes, config: Config) -> bool:
    """Models with Llama's or GPT-2's settings put their norms before the blocks, and so end in one."""
    pre_norm = "rms_norm_eps" in config or config.keys() >= {"n_embd", "activation_function"}
    vectors_outside = [name for name, shape in shapes.items() if len(shape) == 1 and not NUMBER.search(name)]
    return pre_norm and any(map(NORM.search, shapes)) and not vectors_outside


def _lacks_classifier(shapes: Shapes, config: Config) -> bool:
    labels = config.get("id2label")
    matrices = [shape for name, shape in shapes.items() if len(shape) > 1 and "emb" not in name]
    return isinstance(labels, dict) and bool(labels) and not any(len(labels) in shape for shape in matrices)
