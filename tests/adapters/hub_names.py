"""Save a small model under the names that the Hub's files have."""

import json

import torch
from safetensors.torch import load_file

from adapters.support import renamed, small, written

OLD_NORMS = [(r"LayerNorm\.weight", "LayerNorm.gamma"), (r"LayerNorm\.bias", "LayerNorm.beta")]
# Where the Hub's files differ from what the libraries now save.
RULES = {
    "bert": OLD_NORMS,
    "clip-text": [(r"^(?!text_model)", "text_model.")],
    "clip-vision": [(r"^(?!vision_model)", "vision_model.")],
    "t5gemma2": [
        (r"encoder\.text_model\.", "encoder."),
        (r"vision_tower\.(?!vision_model)", r"\g<0>vision_model."),
    ],
    "gpt2": [(r"^transformer\.", "")],
}


def save_as_on_the_hub(name, folder):
    small(name).save_pretrained(folder)
    [file] = folder.glob("*.safetensors")
    tensors = renamed(load_file(file), *RULES.get(name, ()))
    if name == "gpt2":
        tensors |= {f"h.{layer}.attn.bias": torch.ones(1, 1, 40, 40).tril() for layer in range(2)}
    if name == "t5":
        unused = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
        tensors[unused] = torch.ones(32, 4)
    file.unlink()
    return written(folder, tensors, json.loads((folder / "config.json").read_text()))
