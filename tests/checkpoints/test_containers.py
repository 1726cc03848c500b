"""One model, saved in every way that people save models, gives the same numbers."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import terrain
from support import assert_same_numbers, bert_config, bert_weights, save_bert


def tensors(prefix=""):
    return {prefix + name: torch.from_numpy(w) for name, w in bert_weights(layers=12, width=16).items()}


def shards(folder, write, suffix, index=True):
    names = sorted(tensors())
    stem = "model" if suffix == "safetensors" else "pytorch_model"
    homes = {name: f"{stem}-0000{1 + n % 3}-of-00003.{suffix}" for n, name in enumerate(names)}
    for file in set(homes.values()):
        write({name: t for name, t in tensors().items() if homes[name] == file}, folder / file)
    if index:
        (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": homes}))


def views():
    """Transposed views into one storage."""
    flat = torch.cat([t.t().reshape(-1) for t in tensors().values()])
    parts = flat.split([t.numel() for t in tensors().values()])
    return {name: p.reshape(t.shape[::-1]).t() for (name, t), p in zip(tensors().items(), parts, strict=True)}


def training_state():
    optimiser = {"state": {0: {"exp_avg": torch.ones(4, 4)}}}
    return {"epoch": 3, "state_dict": tensors("model."), "optimizer": optimiser}


CONTAINERS = {
    "shards": lambda f: shards(f, save_file, "safetensors"),
    "shards without an index": lambda f: shards(f, save_file, "safetensors", index=False),
    "bin shards": lambda f: shards(f, torch.save, "bin"),
    "bin": lambda f: torch.save(tensors(), f / "pytorch_model.bin"),
    "views": lambda f: torch.save(views(), f / "weights.pt"),
    "legacy": lambda f: torch.save(tensors(), f / "old.pth", _use_new_zipfile_serialization=False),
    "nested": lambda f: torch.save(training_state(), f / "last.ckpt"),
    "task prefix": lambda f: save_file(tensors("bert."), f / "model.safetensors"),
    "wrappers": lambda f: save_file(tensors("module._orig_mod.module.bert."), f / "model.safetensors"),
    "upper case": lambda f: save_file(tensors(), f / "Final.SAFETENSORS"),
    "wrong suffix": lambda f: save_file(tensors(), f / "pytorch_model.bin"),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return terrain.profile(save_bert(tmp_path_factory.mktemp("clean"), bert_weights(12, 16)), out=None)


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_container_gives_the_clean_files_numbers(container, clean):
    folder = Path("model")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(bert_config()))
    CONTAINERS[container](folder)
    result = terrain.profile(folder)
    assert_same_numbers(result, clean)
    assert result.metadata["models"][0]["parameters"] == clean.metadata["models"][0]["parameters"]
    assert [row.layer for row in result.rows("qk", "positive_fraction")] == list(range(12))


def test_a_state_dict_is_measured_and_left_alone(clean):
    state = tensors()
    assert_same_numbers(terrain.profile(state, heads=4), clean)
    assert all(torch.equal(state[name], before) for name, before in tensors().items())
    assert not Path("profiles").exists()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gives_the_numbers_of_its_values(dtype):
    state = {name: t.to(dtype) for name, t in tensors().items()}
    save_file(state, "half.safetensors")
    torch.save(state, "half.bin")
    exact = terrain.profile({name: t.double() for name, t in state.items()}, metrics="sparsity,qk", heads=4)
    for source in ("half.safetensors", "half.bin", state):
        assert_same_numbers(terrain.profile(source, metrics="sparsity,qk", heads=4), exact)


@pytest.mark.parametrize("broken", [False, True])
def test_every_float16_is_read_as_its_value(broken):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    halves = (halves if broken else halves[halves.isfinite()]).reshape(-1, 64).T
    torch.save({"x.weight": halves}, "all.bin")
    [(_, weight)] = terrain.inspect("all.bin").layout.items()
    assert weight.read().tobytes() == halves.numpy().astype(np.float32).tobytes()


def test_a_folder_of_variants_gives_one_set_and_names_it(clean):
    folder = save_bert("model", bert_weights(12, 16))
    save_file({name: t.half() for name, t in tensors().items()}, folder / "model.fp16.safetensors")
    torch.save({name: 2 * t for name, t in tensors().items()}, folder / "pytorch_model.bin")
    torch.save({"lr": 1}, folder / "training_args.bin")
    result = terrain.profile(folder)
    assert result.metadata["models"][0]["files"] == ["model.safetensors"]
    assert_same_numbers(result, clean)


@pytest.fixture
def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 100}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def write_gguf(model, path, quantised=None):
    """As llama.cpp's converter does: each head's two rotary halves are interleaved in Q and K."""
    writer, names = gguf.GGUFWriter(path, "llama"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    writer.add_block_count(2)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_token_list([f"token {n}" for n in range(100)])
    for name, tensor in model.state_dict().items():
        w = tensor.numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            w = w.reshape(-1, 2, 8, 64).swapaxes(1, 2).reshape(w.shape)
        kind = quantised if w.ndim == 2 else None
        stored = gguf.quantize(w, kind) if kind else w
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored, raw_dtype=kind)
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    return path


def test_a_module_its_folder_and_its_gguf_agree(llama):
    llama.save_pretrained("saved")
    saved = terrain.profile("saved")
    assert_same_numbers(terrain.profile(llama), saved)
    assert_same_numbers(terrain.profile(write_gguf(llama, "llama.gguf")), saved)
    assert llama.training and all(p.requires_grad for p in llama.parameters())
    assert terrain.summary(terrain.compare("saved", "llama.gguf"))["verdict"] == "identical"


@pytest.mark.parametrize(("kind", "least"), [("Q8_0", 0.9999), ("Q4_0", 0.99)])
def test_a_quantised_gguf_is_dequantised(llama, kind, least):
    path = write_gguf(llama, "small.gguf", gguf.GGMLQuantizationType[kind])
    cosines = [row.value for row in terrain.compare(llama, path).rows("procrustes", "raw_cosine")]
    assert len(cosines) == 16 and least < np.min(cosines) < 1 - 1e-6


def test_a_tied_head_counts_once_on_the_meta_device(llama):
    llama.config.tie_word_embeddings = True
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(llama.config)
    assert terrain.inspect(model).layout.parameters == model.num_parameters()
