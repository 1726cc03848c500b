"""How far apart related and unrelated models lie, on small Llamas that are trained here.

    python benchmarks/lineage_margin.py

Twenty are trained from different seeds on the same batches: bytes of Python's own library. One is then trained
on, and compared with where it stood, under a shuffle of its stream and neurons. Last come runs from one seed.
"""

import copy
import os
from collections import Counter
from itertools import combinations, pairwise
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import terrain

STEPS, MODELS = 120, 20
FILES = sorted(Path(os.__file__).parent.glob("*.py"))
TEXT = torch.frombuffer(bytearray(b"".join(file.read_bytes() for file in FILES)), dtype=torch.uint8).long()
SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}


def fresh(seed: int) -> LlamaForCausalLM:
    torch.manual_seed(seed)
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, **SIZES))


def trained(model: LlamaForCausalLM, steps: int, order: int = 0) -> LlamaForCausalLM:
    model, batches = copy.deepcopy(model), torch.Generator().manual_seed(order)
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0.1)
    for _ in range(steps):
        batch = TEXT[torch.randint(len(TEXT) - 32, (8, 1), generator=batches) + torch.arange(32)]
        model(batch, labels=batch).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return model


def shuffled(model: LlamaForCausalLM) -> dict[str, torch.Tensor]:
    stream, neurons, moved = torch.randperm(64), torch.randperm(192), {}
    for key, weight in model.state_dict().items():
        writes = weight.ndim == 1 or "o_proj" in key or "down_proj" in key
        weight = weight[stream] if writes else weight[:, stream]
        moved[key] = weight if "mlp" not in key else weight[:, neurons] if writes else weight[neurons]
    return moved


def change(before: LlamaForCausalLM, after: LlamaForCausalLM) -> float:
    pairs = [
        (a, b)
        for a, b in zip(before.model.layers.parameters(), after.model.layers.parameters(), strict=True)
        if a.ndim > 1
    ]
    return sum(((a - b).norm() / a.norm()).item() for a, b in pairs) / len(pairs)


def answer(a: object, b: object) -> str:
    found = terrain.lineage(a, b).metadata
    return f"related {found['related']}, as {found['reason']}"


def main() -> None:
    models = [trained(fresh(seed), STEPS) for seed in range(MODELS)]
    found = terrain.lineage(models).metadata
    print(f"{MODELS} seeds: {len(found['families'])} families, {len(found['same_start'])} same-start pairs,")
    print(f"  {len(found['undecided'])} undecided; at most {found['nearest_strangers']}", flush=True)
    later, done = models[0], 0
    for steps in (STEPS, 300, 1000):
        later, done = trained(later, steps - done, 5 + done), steps
        found = answer(models[0], shuffled(later))
        print(f"{steps} more steps, a change of {change(models[0], later):.0%}: {found}", flush=True)
    twins()


def twins() -> None:
    """Checkpoints of two runs from each seed, and short branches off the first run."""
    answers = Counter[tuple[str, bool | None]]()
    for seed, stops in enumerate([(10, 30, 120, 400, 1000), (10, 30, 120, 400)]):
        runs = [(None, fresh(seed))]
        for run in (0, 2):
            model = fresh(seed)
            for done, steps in pairwise((0, *stops)):
                model = trained(model, steps - done, 100 * run + done)
                runs.append((run, model))
                if run == 0 and steps in (30, 120):
                    runs += [(run, trained(model, 20, order)) for order in (7, 8)]
        for (first, a), (second, b) in combinations(runs, 2):
            shared = "no training" if {first, second} == {0, 2} else "some training, or one is the start"
            answers[shared, terrain.lineage(a, b).metadata["related"]] += 1
    for (shared, related), count in sorted(answers.items(), key=str):
        print(f"One seed, sharing {shared}: related {related} for {count} pairs")


if __name__ == "__main__":
    main()
