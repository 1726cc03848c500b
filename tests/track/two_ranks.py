"""Trains on two processes with a tracker, until a NaN in the second rank's shard stops both.

Under FSDP, the tracker fails at step 2 on the second rank, and at step 3 on the first, between two collectives.
"""

import json
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import terrain
from terrain.callbacks import shards

WRAPPERS = {
    "ddp": torch.nn.parallel.DistributedDataParallel,
    "fsdp": fully_shard,
    "older": lambda model: FullyShardedDataParallel(
        model, auto_wrap_policy=ModuleWrapPolicy([torch.nn.Linear]), device_id=torch.device("cpu")
    ),
}
FAILING = {(2, 1): "_require_room", (3, 0): "_copy"}  # by step and rank


def whole_state(model, wrapper):
    if wrapper == "fsdp":
        return {name: weight.full_tensor() for name, weight in model.state_dict().items()}
    return (model.module if wrapper == "ddp" else model).state_dict()


def train(rank, wrapper):
    torch.manual_seed(0)
    layers = torch.nn.Linear(24, 24), torch.nn.LayerNorm(24), torch.nn.Linear(24, 24, bias=False)
    model = WRAPPERS[wrapper](torch.nn.Sequential(*layers))
    optimiser, wrote = torch.optim.Adam(model.parameters()), False
    torch.manual_seed(rank)
    with terrain.Tracker(wrapper, every=1, stop=True, workers=1) as tracker:
        for step in range(1, 9):
            model(torch.randn(8, 24)).square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
            if step == 4:
                state = whole_state(model, wrapper)
                if rank == 0:
                    torch.save(state, f"{wrapper}.pt")
            elif step == 5 and (wrapper == "ddp" or rank == 1):
                weight = list(model.parameters())[-1].data
                (weight.to_local() if wrapper == "fsdp" else weight).view(-1)[0] = torch.nan
            failing = FAILING.get((step, rank))
            with (
                patch.object(shards, failing, side_effect=MemoryError("no room"))
                if failing
                else nullcontext()
            ):
                wrote |= bool(tracker.step(model, step))
            if tracker.should_stop:
                break
    Path(f"{wrapper}-{rank}.json").write_text(json.dumps([step, wrote]))


def main(rank):
    torch.set_num_threads(1)
    meeting = Path("rendezvous").absolute().as_uri()
    dist.init_process_group("gloo", meeting, timedelta(seconds=120), rank=rank, world_size=2)
    for wrapper in WRAPPERS:
        train(rank, wrapper)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
