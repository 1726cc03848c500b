"""Tiny random models with tokenizers, and texts for them."""

import itertools

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageColor

from probe.worlds import COLOURS, SMALL, TEXT, WORDS


@pytest.fixture(scope="module", autouse=True)
def small_models(one_thread): ...


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    torch.manual_seed(0)
    vision = {"hidden_size": 24, "intermediate_size": 40, "image_size": 16, "patch_size": 4, **SMALL}
    t5 = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 3, "num_heads": 2, "decoder_start_token_id": 0}
    ends = {"bos_token_id": 2, "eos_token_id": 3, "pad_token_id": 0}
    models = {
        "bert": transformers.BertForMaskedLM(transformers.BertConfig(**TEXT)),
        "llama": transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, mlp_bias=True)),
        "t5": transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=len(WORDS), **t5)),
        "vit": transformers.Dinov2Model(transformers.Dinov2Config(**vision)),
        "clip": transformers.CLIPModel(
            transformers.CLIPConfig(text_config=TEXT | ends, vision_config=vision)
        ),
    }
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)})
    for name, model in models.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
        transformers.BitImageProcessorPil(crop_size={"height": 16, "width": 16}).save_pretrained(
            folder / name
        )
    (folder / "images").mkdir()
    rows = ["image,caption"]
    for number, (top, bottom) in enumerate(itertools.combinations(COLOURS, 2)):
        pixels = np.array([[ImageColor.getrgb(colour)] * 16 for colour in [top] * 8 + [bottom] * 8], np.uint8)
        Image.fromarray(pixels).save(folder / f"images/{number:02}.png")
        rows += [f"{number:02}.png,{'a ' * (number % 3 == 0)}{top} and {bottom}"]
    (folder / "captions.csv").write_text("\n".join(rows))
    (folder / "texts.txt").write_text("\n".join(row.partition(",")[2] for row in rows[1:]))
    return folder
