"""`terrain track` on a run of SmolLM2-135M, beside separate profiles and WeightWatcher.

    python benchmarks/track_speed.py make           # twenty checkpoints, 5.4 GB
    python benchmarks/track_speed.py track          # five, fourteen more and one more, each with its memory
    python benchmarks/track_speed.py api            # five and twenty from Python, each with its memory
    python benchmarks/track_speed.py profile        # a separate profile, scaled to twenty
    python benchmarks/track_speed.py weightwatcher  # all twenty in one call, and then in a WeightWatcher loop
    python benchmarks/track_speed.py callback       # a Tracker's default step on the live model

A number after the word, from 3 on, takes fewer checkpoints than twenty.
"""

import shutil
import statistics
import sys
import time
from pathlib import Path

from peers import install_weightwatcher
from processes import WORK, peer, terrain, timed

MODEL, COUNT = "HuggingFaceTB/SmolLM2-135M", 20
RUN, OUT = WORK / "run-135m", WORK / "tracked"


def checkpoint(index: int) -> Path:
    return RUN / f"checkpoint-{100 * (index + 1)}"


def checkpoints(count: int) -> list[Path]:
    return [checkpoint(index) for index in range(count)]


def make(count: int) -> None:
    """Each checkpoint is the last plus noise of 2% of a weight's rms, in bfloat16."""
    import torch
    from safetensors.torch import load_file, save_file

    from terrain import locate

    source = locate(MODEL)
    weights = {name: weight.float() for name, weight in load_file(source.files[0]).items()}
    noise = torch.randn(2 * max(weight.numel() for weight in weights.values()))
    for index in range(count):
        for weight in weights.values():
            start = int(torch.randint(len(noise) // 2, ()))
            weight += 0.02 * weight.square().mean().sqrt() * noise[start:][: weight.numel()].view_as(weight)
        checkpoint(index).mkdir(parents=True, exist_ok=True)
        save_file(
            {name: w.bfloat16() for name, w in weights.items()}, checkpoint(index) / "model.safetensors"
        )
        shutil.copy(source.folder / "config.json", checkpoint(index))


def track(count: int) -> None:
    """The first quarter, the rest but one, and the last are timed apart, as a growing run would be."""
    shutil.rmtree(OUT, ignore_errors=True)
    total, first = 0.0, max(1, count // 4)
    stages = {f"first {first}": first, f"next {count - 1 - first}": count - 1}
    for label, saved in (stages | {"one more": count, "nothing new": count}).items():
        timing = timed(terrain("track", *checkpoints(saved), "--out", OUT, "--device", "cpu"))
        total += timing.seconds if label != "nothing new" else 0
        print(f"{label:14}{timing}", flush=True)
    print(f"{f'all {count}':14}{total:7.2f} s")


def profile(count: int) -> None:
    """Each checkpoint costs the same, so the better of two stands for all."""
    options = ("--out", OUT, "--force", "--device", "cpu")
    timings = [timed(terrain("profile", checkpoint(index), *options)) for index in (0, 1)]
    best = min(timings, key=lambda timing: timing.seconds)
    print(f"{'profile':14}{best}, so {count * best.seconds:.0f} s for {count}")


def api(count: int) -> None:
    """`terrain.track` with its findings and summary, in a fresh process for each length of run."""
    script = (
        "import sys, terrain; result = terrain.track(sys.argv[2:], out=sys.argv[1], device='cpu'); "
        "result.findings; terrain.summary(result)"
    )
    for saved in (max(1, count // 4), count):
        shutil.rmtree(OUT, ignore_errors=True)
        print(
            f"{f'all {saved}':14}{timed([sys.executable, '-c', script, OUT, *checkpoints(saved)])}",
            flush=True,
        )


def weightwatcher(count: int) -> None:
    """Each side takes all the checkpoints in one process, from files that have just been read."""
    install_weightwatcher()
    shutil.rmtree(OUT, ignore_errors=True)
    for folder in checkpoints(count):
        with (folder / "model.safetensors").open("rb") as file:
            while file.read(2**20):
                pass
    ours = timed(terrain("track", *checkpoints(count), "--out", OUT, "--device", "cpu"))
    print(f"{'terrain':14}{ours}", flush=True)
    theirs = timed(peer("weightwatcher", *checkpoints(count)))
    print(f"{'WeightWatcher':14}{theirs}, or {theirs.seconds / ours.seconds:.2f} times as long for {count}")


def callback(count: int) -> None:
    """By default, enough steps for the tracker to hold all the history that it ever compares with."""
    import torch
    from transformers import AutoModelForCausalLM

    from terrain import Tracker

    model, times = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), []
    with Tracker("135m", every=1, out=OUT) as tracker:
        for step in range(count * 3 // 2):
            for weight in model.parameters():
                weight.data *= 1.0001
            start = time.perf_counter()
            assert tracker.step(model, step)
            times.append(time.perf_counter() - start)
    print(f"first {times[0]:.2f} s, median {statistics.median(times):.2f} s, slowest {max(times[1:]):.2f} s")


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (make, track, api, profile, weightwatcher, callback)}
    if len(sys.argv) not in (2, 3) or sys.argv[1] not in jobs:
        raise SystemExit(__doc__)
    jobs[sys.argv[1]](int(sys.argv[2]) if sys.argv[2:] else COUNT)
