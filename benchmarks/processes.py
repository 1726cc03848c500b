"""Time whole processes in turn, with their peak memory."""

import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

WORK = Path(os.environ.get("TERRAIN_BENCHMARKS", Path(__file__).with_name(".work"))).absolute()
Command = Sequence[str | Path]


@dataclass(frozen=True)
class Timing:
    seconds: float
    megabytes: float
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:7.2f} s {self.megabytes:6.0f} MB"


def terrain(*arguments: str | Path) -> Command:
    return [Path(sys.executable).with_name("terrain"), *arguments]


def peer(*arguments: str | Path) -> Command:
    return [sys.executable, Path(__file__).with_name("peers.py"), *arguments]


def timed(command: Command) -> Timing:
    """Without settings that would hold OpenBLAS or imports back, and without the Hub's latency."""
    unusual = ("OPENBLAS_", "OMP_", "PYTHONDONTWRITEBYTECODE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(unusual)}
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        child = subprocess.Popen(
            command, cwd=WORK, env=kept | {"HF_HUB_OFFLINE": "1"}, stdout=output, stderr=subprocess.STDOUT
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        text = output.read()
    if status:
        raise SystemExit(f"{shlex.join(map(str, command))} failed:\n{text[-2000:]}")
    return Timing(seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024), text)


def side_by_side(commands: Mapping[str, Command], repeats: int) -> dict[str, Timing]:
    """The commands take turns, so that a noisy spell hits all. Each one's median run stands."""
    rounds = [{name: timed(command) for name, command in commands.items()} for _ in range(repeats)]
    medians = {}
    for name in commands:
        runs = {turn[name].seconds: turn[name] for turn in rounds}
        medians[name] = runs[statistics.median_low(runs)]
    return medians
