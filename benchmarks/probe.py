"""`terrain probe` beside bare forward passes, and beside a script on ckatorch.

    python benchmarks/probe.py overhead MODEL --data FILE [--images DIR] [--samples N]
    python benchmarks/probe.py pairs MODEL OTHER --data FILE [--samples N]
    python benchmarks/probe.py memory MODEL

The two sides take turns for about a minute, and each figure is a median.
`overhead` gives both sides one loaded module and the same batches, so the forward passes are the same.
`pairs` takes two text models, and needs `pip install ckatorch`. Both sides load them.
"""

import argparse
import resource
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers

import terrain
from terrain.probing.samples import read_samples
from terrain_plugins.activations.cka import cka

SECONDS, MOST_ROUNDS, SCRIPT_BATCH = 70, 7, 32
Batch = dict[str, torch.Tensor]
Clock = Callable[[], float]


def in_turns(sides: list[Callable[[], object]], clock: Clock) -> list[float]:
    """Each side's median time, over as many rounds as fit."""
    times: list[list[float]] = [[] for _ in sides]
    for rounds in range(1, MOST_ROUNDS + 1):
        for side, own in zip(sides, times, strict=True):
            start = clock()
            side()
            own.append(clock() - start)
        if np.sum(times) * (rounds + 1) / rounds > SECONDS:
            break
    print(f"Medians of {rounds} rounds. Threads: {torch.get_num_threads()}")
    return [median(own) for own in times]


def batches(files: terrain.Pretrained, module: torch.nn.Module, data: terrain.Samples) -> list[Batch]:
    """As terrain makes them, so that the bare passes compute on no padding either."""
    if module.main_input_name == "pixel_values":
        pixels = torch.stack([files.pixels(item.picture(files.side)) for item in data.items])
        return [{"pixel_values": part} for part in pixels.split(4)]
    by_length = defaultdict(list)
    for ids in files.tokenizer([item.text for item in data.items])["input_ids"]:
        by_length[len(ids)].append(ids)
    return [
        {"input_ids": part} for n, rows in by_length.items() for part in torch.tensor(rows).split(1024 // n)
    ]


def overhead(models: list[str], data: terrain.Samples, clock: Clock) -> None:
    files = terrain.Pretrained(terrain.locate(models[0]))
    module = files.module().base_model
    module.config.use_cache = False
    inputs = batches(files, module, data)

    def bare_passes() -> None:
        for batch in inputs:
            module(**batch)

    def all_metrics() -> None:
        assert not terrain.probe(module, data=inputs).failures

    terrain.probe(module, data=inputs[:1])  # imports and first calls
    bare, probed = in_turns([bare_passes, all_metrics], clock)
    print(f"bare passes {bare:.2f} s, all default metrics {probed:.2f} s: {probed / bare:.2f}×")


def layer_means(model: str, texts: list[str]) -> list[torch.Tensor]:
    """What one would write first: padded batches, and each layer's mean over the real tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    module = transformers.AutoModel.from_pretrained(model, dtype=torch.float32)
    means = []
    for start in range(0, len(texts), SCRIPT_BATCH):
        inputs = tokenizer(texts[start : start + SCRIPT_BATCH], padding=True, return_tensors="pt")
        mask = inputs["attention_mask"][..., None]
        states = module(**inputs, output_hidden_states=True).hidden_states[1:]
        means.append(torch.stack([(state * mask).sum(1) / mask.sum(1) for state in states]))
    return list(torch.cat(means, 1))


def pairs(models: list[str], data: terrain.Samples, clock: Clock) -> None:
    from ckatorch import cka_base

    texts, scores, layers, comparing = [item.text for item in data.items], {}, [], []

    def with_terrain(texts: list[str] = texts) -> None:
        result = terrain.probe(*models, data=texts, metrics="cka", out=None)
        scores["terrain"] = np.array([row.value for row in result.rows("cka", "score")])

    def with_ckatorch(texts: list[str] = texts) -> None:
        a, b = layers[:] = [layer_means(model, texts) for model in models]
        start = clock()
        scores["ckatorch"] = np.array([float(cka_base(x, y, unbiased=True)) for x in a for y in b])
        comparing.append(clock() - start)

    for side in (with_terrain, with_ckatorch):
        side(texts[:8])  # imports and first calls
    ours, theirs = in_turns([with_terrain, with_ckatorch], clock)
    gaps = np.abs(scores["terrain"] - scores["ckatorch"])
    print(f"{len(gaps)} pairs of layers on {len(texts):,} texts; the largest difference is {gaps.max():.1e}")
    print(f"terrain with 50 shuffles {ours:.1f} s, the script with none {theirs:.1f} s: {theirs / ours:.1f}×")
    a, b = layers
    start = clock()
    list(cka.function(terrain.LayerPairs(a, b, np.ones((len(a), len(b)), bool))))
    ours, theirs = clock() - start, median(comparing[1:])
    print(f"of that, comparing the layers: {ours:.2f} s and {theirs:.2f} s: {theirs / ours:.0f}×")


def peak_megabytes(model: str, tokens: int) -> float:
    module = terrain.Pretrained(terrain.locate(model)).module().base_model
    terrain.probe(module, data=(torch.randint(1000, 2000, (2, 512)) for _ in range(tokens // 1024)))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory(model: str) -> None:
    """Each size in a process of its own."""
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for tokens in (2**13, 2**16):
            print(f"{tokens:7,} tokens: peak {pool.submit(peak_megabytes, model, tokens).result():.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["overhead", "pairs", "memory"])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with one thread")
    given = parser.parse_args()
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if given.job == "memory":
        return memory(given.models[0])
    data = read_samples(terrain.DataFiles(given.data, given.images)).drawn(given.samples, seed=0)
    job = overhead if given.job == "overhead" else pairs
    job(given.models, data, time.process_time if given.cpu_time else time.perf_counter)


if __name__ == "__main__":
    main()
