"""Damaged headers, indexes and configs give a result or one line: never a traceback, a hang or a flood.

The mutations run in one child process with capped memory. TERRAIN_MUTATIONS sets their number.
"""

import json
import os
import sys
from pathlib import Path

import pytest

import terrain
from checkpoints.mutations import assert_measured_or_refused, measure_mutants

SECONDS, MEMORY = 20, 6 * 2**30
ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31,
    2**64,
    1.5,
    float("nan"),
    "",
    "x",
    "../x",
    "F64",
    "I8",
    [],
    [0],
    [[2]],
    {},
]


def change_json(data, rng):
    """Replace, drop, rename or swap one entry at any depth."""
    while True:
        keys = list(data) if isinstance(data, dict) else range(len(data))
        key = rng.choice(keys)
        if not (data[key] and isinstance(data[key], dict | list) and rng.random() < 0.8):
            break
        data = data[key]
    how = rng.choice(["replace", "replace", "drop", "rename", "swap"])
    if how == "drop":
        del data[key]
    elif how == "rename" and isinstance(data, dict):
        parts = key.split(".")
        parts[rng.randrange(len(parts))] = rng.choice(
            ["", "0", "99999999999", "weight", "lora_A", "\x1b[2J", "٣"]
        )
        data[".".join(parts)] = data.pop(key)
    elif how == "swap":
        other = rng.choice(keys)
        data[key], data[other] = data[other], data[key]
    else:
        data[key] = rng.choice(ODD)


def mutate(path, rng):
    raw = bytearray(path.read_bytes())
    if path.suffix == ".json" and rng.random() < 0.9:
        change_json(data := json.loads(raw), rng)
        raw = json.dumps(data).encode()
    elif path.suffix == ".safetensors" and rng.random() < 0.8:
        end = 8 + int.from_bytes(raw[:8], "little")
        header = json.loads(raw[8:end])
        if rng.random() < 0.4:  # another shape of the same size passes the format's own checks
            entry = rng.choice([entry for entry in header.values() if "shape" in entry])
            entry["shape"] = rng.choice([entry["shape"][::-1], [1, *entry["shape"]], [*entry["shape"], 1, 1]])
        else:
            change_json(header, rng)
        text = json.dumps(header).encode()
        raw = len(text).to_bytes(8, "little") + text + raw[end:]
    elif rng.random() < 0.15:
        raw = raw[: rng.randrange(len(raw))]
    else:
        for _ in range(rng.randint(1, 3)):
            raw[rng.randrange(min(len(raw), 1500))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
    path.write_bytes(raw)


def write_originals():
    import diffusers
    import peft
    import torch
    import transformers
    from safetensors.torch import save_file

    from checkpoints.test_containers import write_gguf

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 100}
    llama = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    )
    llama.save_pretrained("originals/shards", max_shard_size="100KB")
    t5 = transformers.T5Config(d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=4, vocab_size=30)
    transformers.T5Model(t5).save_pretrained("originals/t5")
    diffusers.UNet2DConditionModel(
        block_out_channels=[8],
        down_block_types=["CrossAttnDownBlock2D"],
        up_block_types=["UpBlock2D"],
        layers_per_block=1,
        attention_head_dim=[2],
        cross_attention_dim=12,
        norm_num_groups=2,
    ).save_pretrained("originals/unet")
    for name in ("gguf", "bin", "fp8"):
        Path("originals", name).mkdir()
    write_gguf(llama, "originals/gguf/model.gguf")
    torch.save(llama.model.layers[0].state_dict(), "originals/bin/pytorch_model.bin")
    codes = {"x.weight": torch.randn(8, 6).to(torch.float8_e4m3fn), "x.weight_scale": torch.rand(8, 1)}
    save_file(codes, "originals/fp8/model.safetensors")
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(llama, settings).save_pretrained("originals/lora")
    for unread in ("lora/README.md", "shards/generation_config.json"):
        Path("originals", unread).unlink()


@pytest.mark.skipif(sys.platform == "win32", reason="the caps are those of Unix")
def test_mutations_are_measured_or_refused():
    write_originals()
    count = int(os.environ.get("TERRAIN_MUTATIONS", 150))
    assert_measured_or_refused(__file__, count)


if __name__ == "__main__":
    measure_mutants(mutate, lambda folder: terrain.profile(folder, out=None, workers=1), SECONDS, MEMORY)
