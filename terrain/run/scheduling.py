"""Run tasks, the costliest first, with no more in flight than memory allows."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass

from threadpoolctl import threadpool_limits

from terrain.algebra.backend import pick_devices
from terrain.errors import TerrainError
from terrain.run.journal import Journal
from terrain.run.rows import Rows
from terrain.run.tasks import Task
from terrain.terminal import progress

_TASKS_ON_A_GPU = 8


@dataclass
class Pool:
    """Somewhere to run tasks: `slots` has a device for each task that may be in flight."""

    submit: Callable[[Task, str], "Future[Rows]"]
    slots: list[str]
    memory: float


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_budget(gigabytes: float | None) -> int:
    """Half of the machine's memory, unless the user says otherwise."""
    if gigabytes is not None:
        return int(gigabytes * 1e9)
    import psutil

    return psutil.virtual_memory().total // 2


@contextmanager
def local_pool(device: str, workers: int | None, memory: float | None) -> Iterator[Pool]:
    """A single-threaded task on each core, which beats threaded LAPACK and gives the same digits always."""
    devices = pick_devices(device)
    on_cpu = devices[0].endswith("cpu")
    count = workers or (cores() if on_cpu else _TASKS_ON_A_GPU * len(devices))
    # With every core busy, a worker would wait for the scheduler to get one, so its next task is queued.
    slots = [devices[index % len(devices)] for index in range(2 * count if on_cpu else count)]
    executor = ThreadPoolExecutor(count)
    try:
        with threadpool_limits(1):
            yield Pool(lambda task, device: executor.submit(task.run, device), slots, memory_budget(memory))
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
        # glibc keeps what the workers freed, where no other thread can use it.
        if "glibc" in platform.libc_ver():
            ctypes.CDLL(None).malloc_trim(0)


def run_tasks(
    tasks: Sequence[Task], pool: Pool, journal: Journal | None, title: str
) -> Iterator[tuple[int, Rows]]:
    """Each task's index and rows, as it ends."""
    costs = {}
    for index, task in enumerate(tasks):
        if journal and (kept := journal.load(index)):
            yield index, kept
        else:
            costs[index] = task.cost
    needs = {index: tasks[index].memory for index in costs}
    waiting = sorted(costs, key=costs.__getitem__, reverse=True)
    running: dict[Future[Rows], tuple[int, str]] = {}
    idle, room = list(pool.slots), pool.memory
    with progress(title, sum(costs.values())) as advance:
        while waiting or running:
            while (
                idle
                and (fit := next((i for i in waiting if needs[i] <= room or not running), None)) is not None
            ):
                waiting.remove(fit)
                room -= needs[fit]
                device = idle.pop(0)
                running[pool.submit(tasks[fit], device)] = fit, device
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                index, device = running.pop(future)
                try:
                    rows = future.result()
                except MemoryError as error:
                    key = max(tasks[index].weights, key=lambda weight: weight.size).key
                    raise TerrainError(f"out of memory at {key}; run again with a lower --memory") from error
                if journal and not rows.failures:
                    journal.save(index, rows)
                idle.append(device)
                room += needs[index]
                advance(costs[index])
                yield index, rows
