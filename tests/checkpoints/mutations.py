"""Measure damaged copies of the files under `originals/`, in one child process with capped time and memory."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path


def measure_mutants(mutate, measure, seconds, memory):
    """The child's work. `measure` is given each damaged folder, and has `seconds` for it."""
    import resource

    import terrain

    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    originals, outcomes = sorted(Path("originals").glob("*/*")), Counter()
    for seed in range(int(sys.argv[1])):
        rng = random.Random(seed)
        file = rng.choice(originals)
        print(f"seed {seed}: {file}", file=sys.stderr, flush=True)
        folder = shutil.copytree(file.parent, f"mutant-{seed}")
        mutate(Path(folder, file.name), rng)
        signal.alarm(seconds)
        try:
            summary = terrain.summary(measure(folder))
            assert not summary["failures"], summary["failures"]
            outcomes["measured"] += 1
        except terrain.TerrainError as error:
            assert "\n" not in terrain.plain(error)
            outcomes["refused"] += 1
        shutil.rmtree(folder)
    print(json.dumps(outcomes))


def assert_measured_or_refused(script, count):
    """Run a test's own file as the child. Both outcomes have to be common, or the mutations prove little."""
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    child = subprocess.run(
        [sys.executable, script, str(count)], capture_output=True, text=True, env=environment
    )
    assert child.returncode == 0, child.stderr[-3000:]
    print(outcomes := json.loads(child.stdout))
    assert min(outcomes["measured"], outcomes["refused"]) > count / 10
