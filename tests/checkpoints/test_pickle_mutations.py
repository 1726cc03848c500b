"""Damaged pickles give a result or one line: never a traceback, a hang or a flood.

They run in one child process with capped memory. TERRAIN_PICKLE_MUTATIONS sets their number.
"""

import argparse
import io
import os
import pickle
import pickletools
import sys
import zipfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import terrain
from checkpoints.mutations import assert_measured_or_refused, measure_mutants

SECONDS, MEMORY = 10, 2 * 2**30
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    2**31,
    2**70,
    1.5,
    "",
    "model",
    "\udce9",
    (),
    (2**40, 2**40),
    ((),),
    [],
    {},
    b"x",
]
ODD = [pickletools.optimize(pickle.dumps(value, 3))[2:-1] for value in ODD_VALUES]


def mutated(program, rng):
    """Mostly whole instructions are changed, so that the program still runs and its result is what is odd."""
    steps = list(pickletools.genops(program))
    parts = [program[start:stop] for (*_, start), (*_, stop) in pairwise(steps)]
    rest = program[steps[-1][2] :]
    if program.startswith(b"\x80\x02\x8a"):  # a legacy file's tensors are in its fourth pickle
        stream = io.BytesIO(program)
        for _ in range(3):
            list(pickletools.genops(stream))
        return program[: stream.tell()] + mutated(stream.read(), rng)
    values = [at for at, (opcode, *_) in enumerate(steps) if opcode.stack_after and not opcode.stack_before]
    for _ in range(rng.randint(1, 3)):
        how, at, anywhere = rng.random(), rng.choice(values), rng.randrange(len(parts))
        if how < 0.4:
            parts[at] = rng.choice(ODD)
        elif how < 0.75:
            parts[at] = parts[rng.choice(values)]
        elif how < 0.85:
            parts[anywhere] = rng.choice([b"", parts[anywhere] * 2])
        elif parts[anywhere]:
            changed = bytearray(parts[anywhere])
            changed[rng.randrange(len(changed))] = rng.choice([0, 127, 255, rng.randrange(256)])
            parts[anywhere] = bytes(changed)
    return b"".join(parts) + rest


def mutate(path, rng):
    raw = bytearray(path.read_bytes())
    if path.suffix == ".distcp" or rng.random() < 0.15:
        for _ in range(rng.randint(1, 3)):
            raw[rng.randrange(len(raw))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        path.write_bytes(raw[: rng.randrange(len(raw))] if rng.random() < 0.2 else raw)
    elif raw.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(raw)) as old, zipfile.ZipFile(path, "w") as new:
            for name in old.namelist():
                new.writestr(name, mutated(old.read(name), rng) if name.endswith(".pkl") else old.read(name))
    else:
        path.write_bytes(mutated(bytes(raw), rng))


def write_originals():
    import torch
    import torch.distributed.checkpoint as dcp
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.utils.spectral_norm(nn.ConvTranspose2d(2, 3, 2)), nn.BatchNorm2d(3), nn.Linear(4, 5)
    )
    records = {"args": argparse.Namespace(lr=0.1), "table": np.ones((2, 3)), "model_args": {"n_head": 2}}
    state = {
        "model": model.state_dict(),
        "optimizer": torch.optim.Adam(model.parameters()).state_dict(),
        **records,
    }
    for name in ("zip", "module", "legacy", "plain"):
        Path("originals", name).mkdir(parents=True)
    torch.save(state, "originals/zip/m.pt")
    torch.save({"model": model}, "originals/module/m.pt", pickle_protocol=4)
    torch.save(state, "originals/legacy/m.pt", _use_new_zipfile_serialization=False)
    Path("originals/plain/m.pt").write_bytes(pickle.dumps(state, 5))
    dcp.save({"model": model[2].state_dict()}, checkpoint_id="originals/distributed", no_dist=True)


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source", "ignore:torch.distributed")
@pytest.mark.skipif(sys.platform == "win32", reason="the caps are those of Unix")
def test_mutated_pickles_are_measured_or_refused():
    write_originals()
    count = int(os.environ.get("TERRAIN_PICKLE_MUTATIONS", 200))
    assert_measured_or_refused(__file__, count)


if __name__ == "__main__":
    measure_mutants(mutate, lambda folder: terrain.check(folder, workers=1), SECONDS, MEMORY)
    assert "torch" not in sys.modules
