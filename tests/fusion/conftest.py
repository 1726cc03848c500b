"""Tiny random encoders, and pictures whose captions name their two colours."""

import csv
import itertools

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageColor

import terrain
from terrain_plugins.data.captions import read_captions
from terrain_plugins.data.pairs import Example, gather
from terrain_plugins.fusion.batch import Batch
from terrain_plugins.fusion.encoders import ImageEncoder, TextEncoder
from terrain_plugins.fusion.features import Extractor, Features
from terrain_plugins.fusion.models.base import Shape

COLOURS = ["red", "lime", "blue", "yellow", "cyan", "magenta", "white", "black", "orange", "purple"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "and", "picture", "of", "with", *COLOURS]
SMALL = {"num_hidden_layers": 4, "num_attention_heads": 2}


@pytest.fixture(scope="module", autouse=True)
def small_models(one_thread): ...


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fusion")
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(WORDS), hidden_size=32, intermediate_size=64, **SMALL)
    bert = transformers.BertModel(config)
    bert.embeddings.word_embeddings.weight.data *= 10  # words count for more than positions, as in real ones
    bert.save_pretrained(folder / "bert")
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)}).save_pretrained(
        folder / "bert"
    )
    config = transformers.Dinov2Config(hidden_size=48, image_size=16, patch_size=4, **SMALL)
    transformers.Dinov2Model(config).save_pretrained(folder / "vit")
    transformers.BitImageProcessorPil(crop_size={"height": 16, "width": 16}).save_pretrained(folder / "vit")
    paint(folder / "images", folder / "captions.csv", seed=0)
    paint(folder / "other-images", folder / "other-captions.csv", seed=1)
    return folder


def paint(images, table, seed):
    images.mkdir()
    noise = np.random.default_rng(seed)
    rows = [("image", "caption")]
    for top, bottom in itertools.combinations(COLOURS, 2):
        pixels = np.array([[ImageColor.getrgb(colour)] * 16 for colour in [top] * 8 + [bottom] * 8])
        pixels = (pixels + noise.normal(0, 5, pixels.shape)).clip(0, 255).astype(np.uint8)
        name = f"{top}-{bottom}.png"
        Image.fromarray(pixels).save(images / name)
        rows += [(name, f"{top} and {bottom}"), (name, f"a picture of {bottom} with {top}")]
    with table.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


@pytest.fixture
def examples(world):
    return gather(read_captions(world / "captions.csv"), world / "images")[0]


@pytest.fixture
def extractor(world, tmp_path):
    text, vision = terrain.locate(str(world / "bert")), terrain.locate(str(world / "vit"))
    return Extractor(TextEncoder(text, "cpu"), ImageEncoder(vision, "cpu"), tmp_path / "cache")


@pytest.fixture(scope="session")
def noise():
    """Makes features in which a caption says nothing about its image."""

    def make(images, shape=Shape(32, 4), captions=1, seed=0):  # noqa: B008
        generator = torch.Generator().manual_seed(seed)

        def record(length):
            tokens = torch.randn(length, shape.width, generator=generator)
            pooled = torch.randn(len(shape.taps), 2, shape.width, generator=generator)
            return {"pooled": pooled} | {f"tokens.{layer}": tokens for layer in shape.taps}

        examples = [Example(str(n), None, str(n), ["?"] * captions) for n in range(images)]
        text = Batch.of([record(3 + n % 4) for n in range(images * captions)])
        return Features(examples, text, Batch.of([record(5) for _ in examples]))

    return make
