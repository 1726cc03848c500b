"""A small healthy Llama, and ways to damage and check it."""

import terrain
from support import gaussian, save

UP, DOWN = "model.layers.2.mlp.up_proj.weight", "model.layers.1.mlp.down_proj.weight"
GATE = UP.replace("up_proj", "gate_proj")
TABLE, HEAD, GAIN = "model.embed_tokens.weight", "lm_head.weight", "model.layers.2.input_layernorm.weight"
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 64,
    "num_attention_heads": 4,
    "vocab_size": 200,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
MLP = {"gate_proj": (96, 64), "up_proj": (96, 64), "down_proj": (64, 96)}


def llama(layers=4, experts=0, seed=0):
    shapes = {TABLE: (200, 64), HEAD: (200, 64), "model.norm.weight": (64,)}
    for layer in range(layers):
        block = {f"self_attn.{role}_proj": (64, 64) for role in "qkvo"}
        block |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (64,))
        for mlp in [f"mlp.experts.{n}" for n in range(experts)] or ["mlp"]:
            block |= {f"{mlp}.{name}": shape for name, shape in MLP.items()}
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in block.items()}
    return {
        name: 0.05 * gaussian(*shape, seed=1000 * seed + n) + (len(shape) == 1)
        for n, (name, shape) in enumerate(shapes.items())
    }


HEALTHY = llama()


def saved(name, weights):
    return save(name, {key: w for key, w in weights.items() if w is not None}, CONFIG)


def with_value(value):
    def change(weight):
        weight = weight.copy()
        weight[5, 7] = value
        return weight

    return change


def named(summary):
    return [(finding["kind"], finding["tensor"]) for finding in summary["findings"]]


def checked(weights, **options):
    return named(terrain.summary(terrain.check(saved("m", weights), **options)))


def without(part):
    return {name: w for name, w in HEALTHY.items() if part not in name}
