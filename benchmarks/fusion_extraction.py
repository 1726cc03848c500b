"""Times feature extraction against a plain float32 transformers loop, and compares their pooled features.

python benchmarks/fusion_extraction.py Flickr8k.token.txt images [--sample 48]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from PIL import Image
from torch import Tensor

import terrain
from terrain_plugins.data.captions import read_captions
from terrain_plugins.data.pairs import Example, gather, shuffled
from terrain_plugins.fusion.encoders import ImageEncoder, TextEncoder
from terrain_plugins.fusion.features import Extractor
from terrain_plugins.fusion.models.linear import pooled_images, pooled_text

PLAIN_BATCH = 16
Job = Callable[[list[Example]], tuple[Tensor, Tensor]]


def plain_loop(text: terrain.Source, vision: terrain.Source) -> Job:
    """What one would write first. Batches are padded to their longest caption, and nothing is saved."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(text.repo or text.folder)
    processor = transformers.BitImageProcessorPil.from_pretrained(
        vision.repo or vision.folder, size={"height": 224, "width": 224}, do_center_crop=False
    )
    bert, vit = (
        transformers.AutoModel.from_pretrained(s.folder, dtype=torch.float32) for s in (text, vision)
    )

    @torch.inference_mode()
    def job(examples: list[Example]) -> tuple[Tensor, Tensor]:
        captions = [caption for example in examples for caption in example.captions]
        words, pictures = [], []
        for start in range(0, len(captions), PLAIN_BATCH):
            inputs = tokenizer(captions[start : start + PLAIN_BATCH], padding=True, return_tensors="pt")
            mask = inputs["attention_mask"][:, 1:, None]
            words.append((bert(**inputs).last_hidden_state[:, 1:] * mask).sum(1) / mask.sum(1))
        for start in range(0, len(examples), PLAIN_BATCH):
            files = [
                Image.open(example.path).convert("RGB") for example in examples[start : start + PLAIN_BATCH]
            ]
            states = vit(**processor(files, return_tensors="pt")).last_hidden_state
            pictures.append(torch.cat([states[:, 0], states[:, 1:].mean(1)], dim=1))
        return torch.cat(words), torch.cat(pictures)

    return job


def cached_extraction(text: terrain.Source, vision: terrain.Source) -> Job:
    """Into an empty cache, and back out of it."""
    encoders = TextEncoder(text, "cpu"), ImageEncoder(vision, "cpu")

    def job(examples: list[Example]) -> tuple[Tensor, Tensor]:
        with tempfile.TemporaryDirectory() as cache:
            features, _ = Extractor(*encoders, Path(cache)).features(examples)
            return pooled_text(features.text), pooled_images(features.images)

    return job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("captions", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--sample", type=int, default=32, help="images, each with all its captions")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    examples = shuffled(gather(read_captions(arguments.captions), arguments.images)[0], 0)[: arguments.sample]
    sources = terrain.locate("bert-large"), terrain.locate("dinov2-large")
    jobs = {"plain": plain_loop(*sources), "terrain": cached_extraction(*sources)}
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    results = {name: job(examples[:1]) for name, job in jobs.items()}  # loads the weights
    for _ in range(arguments.repeats):
        for name, job in jobs.items():
            start = time.perf_counter()
            results[name] = job(examples)
            seconds[name].append(time.perf_counter() - start)
    for name, times in seconds.items():
        print(
            f"{name}: {', '.join(f'{value:.1f}' for value in times)} s on {torch.get_num_threads()} threads"
        )
    print(f"speed-up: {statistics.median(seconds['plain']) / statistics.median(seconds['terrain']):.2f}")
    for side, plain, ours in zip(("text", "image"), results["plain"], results["terrain"], strict=True):
        cosines = torch.cosine_similarity(plain, ours)
        print(f"{len(ours)} {side} cosines: lowest {cosines.min():.4f}, median {cosines.median():.4f}")


if __name__ == "__main__":
    main()
