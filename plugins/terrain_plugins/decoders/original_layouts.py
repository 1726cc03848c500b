"""Models as their authors' own code saves them, turned into the layouts that adapters know."""

import re

from terrain import Checkpoint, TerrainError, decoder, rearranged
from terrain_plugins.decoders._config import section

_LLAMA_NAMES = {
    r"^tok_embeddings\.": "model.embed_tokens.",
    r"^output\.": "lm_head.",
    r"^(layers|norm)\.": r"model.\1.",
    r"\.attention\.w([qkvo])\.": r".self_attn.\1_proj.",
    r"\.feed_forward\.w1\.": ".mlp.gate_proj.",
    r"\.feed_forward\.w2\.": ".mlp.down_proj.",
    r"\.feed_forward\.w3\.": ".mlp.up_proj.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
}
_LLAMA_SETTINGS = {
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "n_layers": "num_hidden_layers",
    "dim": "hidden_size",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
}


@decoder(r"attention\.wq\.", stage="axes")
def meta_llama(checkpoint: Checkpoint) -> None:
    """Meta's and Mistral's names, with the two rotary halves of each head of Q and K interleaved."""
    params = section(checkpoint.config, "params") or section(checkpoint.config, "model_args")
    names = {key: checkpoint.names.get(key, key).removeprefix("_orig_mod.") for key in checkpoint.tensors}
    query = next((key for key, name in names.items() if name == "layers.0.attention.wq.weight"), None)
    heads = params.get("n_heads", checkpoint.config.get("num_attention_heads"))
    if query is None or heads is None or checkpoint.update or not checkpoint.tensors[query].shape:
        return  # without the head size, the rows cannot be put in the order that these names would promise
    rows = checkpoint.tensors[query].shape[0]
    if type(heads) is not int or heads < 1 or rows % (2 * heads):
        raise TerrainError(f"the config's {heads!r:.20} heads do not divide the {rows} rows of {query}")
    size = rows // heads
    for key, name in names.items():
        tensor = checkpoint.tensors[key]
        is_rotated = re.fullmatch(r"layers\.\d+\.attention\.w[qk]\.(weight|bias)", name)
        if is_rotated and tensor.shape and tensor.size:
            if not size or tensor.shape[0] % size:
                raise TerrainError(f"the rows of {key} are not whole heads of {size}")
            split = (tensor.shape[0] // size, size // 2, 2, tensor.size // tensor.shape[0])
            checkpoint.tensors[key] = rearranged(tensor, (0, 2, 1, 3), split=split, shape=tensor.shape)
        if name.startswith(("layers.", "tok_", "output.", "norm.")):
            for pattern, replacement in _LLAMA_NAMES.items():
                name = re.sub(pattern, replacement, name)
        checkpoint.names[key] = name
    if "rope.freqs" in checkpoint.tensors:
        checkpoint.set_aside("rope.freqs", "rotary frequencies, not a weight")
    settings = {new: params[old] for old, new in _LLAMA_SETTINGS.items() if params.get(old) is not None}
    checkpoint.config = {"model_type": "llama"} | settings | checkpoint.config


@decoder(r"h\.0\.attn\.c_attn\.weight$", stage="axes")
def nanogpt(checkpoint: Checkpoint) -> None:
    """GPT-2's names on `nn.Linear`, where GPT-2 itself stores `[in, out]`."""
    tensors = checkpoint.tensors
    if checkpoint.config.get("model_type", "gpt2") != "gpt2":
        return
    for first in checkpoint.matching(r"(.*\bh\.)0\.attn\.c_attn\.weight"):
        shape = tensors[first[0]].shape
        if len(shape) != 2 or shape[0] != 3 * shape[1] or f"{first[1]}0.mlp.c_fc.weight" not in tensors:
            continue
        for match in checkpoint.matching(re.escape(first[1]) + r"\d+\.(attn|mlp)\.c_(attn|proj|fc)\.weight"):
            if len(tensors[match[0]].shape) == 2:
                tensors[match[0]] = rearranged(tensors[match[0]], (1, 0))
        if heads := section(checkpoint.config, "model_args").get("n_head"):
            checkpoint.config = {"model_type": "gpt2", "n_head": heads} | checkpoint.config


@decoder(r"^model_ema\.", stage="axes")
def moving_average(checkpoint: Checkpoint) -> None:
    """The average of the weights under `model_ema` is a component. Latent diffusion drops its names' dots."""
    dotted = {
        key.removeprefix("model.").replace(".", ""): key.removeprefix("model.") for key in checkpoint.tensors
    }
    checkpoint.components.setdefault("model_ema", "ema")
    for match in checkpoint.matching(r"model_ema\.([^.]*)"):
        if match[1] in ("decay", "num_updates"):
            checkpoint.set_aside(match[0], "a setting of the moving average")
        elif match[1] in dotted:
            checkpoint.names[match[0]] = f"model_ema.{dotted[match[1]]}"
