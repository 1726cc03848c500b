"""Run tasks, the costliest first, with no more in flight than memory allows."""

import ctypes
import math
import os
import platform
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from threadpoolctl import threadpool_limits

from terrain.algebra.devices import free_memory, pick_devices
from terrain.errors import TerrainError
from terrain.run.journal import Journal
from terrain.run.rows import Rows
from terrain.run.tasks import Task
from terrain.terminal import progress

_TASKS_ON_A_GPU = 8
_SMALL, _MANY = (
    2**18,
    500,
)  # values in a matrix, and how many such it takes for processes to repay their start
_IDLE_SECONDS = 30  # after which a worker ends, as when its parent was killed
_CARD_SHARE = 0.4  # of a card's free memory: its tasks hold float64 copies, and the solvers' workspace


@dataclass
class Pool:
    """Somewhere to run tasks: `slots` has a device for each task that may be in flight.

    The tasks in flight may need `memory` bytes together, and on each GPU as many as `cards` says.
    """

    submit: Callable[[Task, str], Future[Rows]]
    slots: list[str]
    memory: float
    cards: Mapping[str, float] = field(default_factory=dict)


def cores() -> int:
    """Those that this process may use."""
    return os.process_cpu_count() or 1


def memory_budget(gigabytes: float | None) -> int:
    """Half of the machine's memory, unless the user says otherwise."""
    if gigabytes is not None:
        return int(gigabytes * 1e9)
    import psutil

    return psutil.virtual_memory().total // 2


@contextmanager
def local_pool(
    device: str, workers: int | None, memory: float | None, tasks: Sequence[Task] = ()
) -> Iterator[Pool]:
    """A single-threaded task on each core, which beats threaded LAPACK and gives the same digits always.

    The workers are threads, unless the `tasks` are such that threads would wait for the interpreter's lock.
    """
    devices = pick_devices(device)
    on_cpu = devices[0].endswith("cpu")
    count = workers or (cores() if on_cpu else _TASKS_ON_A_GPU * len(devices))
    # With every core busy, a worker would wait for the scheduler to get one, so its next task is queued.
    slots = [devices[index % len(devices)] for index in range(2 * count if on_cpu else count)]
    cards = {} if on_cpu else {card: _CARD_SHARE * (free_memory(card) or math.inf) for card in devices}
    start = _processes if on_cpu and count > 1 and _mostly_python(tasks) else _threads
    with threadpool_limits(1), start(count) as executor:
        yield Pool(
            lambda task, device: executor.submit(task.run, device), slots, memory_budget(memory), cards
        )


def _mostly_python(tasks: Sequence[Task]) -> bool:
    """Many small matrices, and only installed metrics, which another process finds for itself."""
    small = sum(weight.is_matrix and weight.size <= _SMALL for task in tasks for weight in task.weights)
    costly = any(task.scopes - {"tensor"} for task in tasks)
    given = any(choice.given for task in tasks for choice in task.metrics)
    return small > _MANY * (1 if costly else 10) and not given


@contextmanager
def _threads(count: int) -> Iterator[Executor]:
    # Having freed so large a block, glibc keeps each matrix's memory for the next, which saves page faults.
    np.empty(2**25 - 2**16, np.uint8)
    executor = ThreadPoolExecutor(count)
    try:
        yield executor
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
        # glibc keeps what the workers freed, where no other thread can use it.
        if "glibc" in platform.libc_ver():
            ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def _processes(count: int) -> Iterator[Executor]:
    """loky starts them afresh, and unlike multiprocessing does not run the caller's script again."""
    from loky import ProcessPoolExecutor

    executor = ProcessPoolExecutor(
        count,
        timeout=_IDLE_SECONDS,
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),  # the parent answers Ctrl-C
        env=dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"),
    )
    try:
        yield executor
    except BrokenExecutor as error:
        raise TerrainError(
            "a worker was killed, perhaps for its memory; run again with fewer --workers"
        ) from error
    finally:
        executor.shutdown(kill_workers=True)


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
    room_on = {device: pool.cards.get(device, math.inf) for device in idle}

    def next_start() -> tuple[int, str] | None:
        """The costliest task that fits the roomiest idle device. One that fits nowhere runs alone."""
        if not (idle and waiting):
            return None
        device = max(idle, key=room_on.__getitem__)
        fitting = (index for index in waiting if needs[index] <= min(room, room_on[device]) or not running)
        return next(((index, device) for index in fitting), None)

    with progress(title, sum(costs.values())) as advance:
        while waiting or running:
            while start := next_start():
                index, device = start
                waiting.remove(index)
                idle.remove(device)
                room -= needs[index]
                room_on[device] -= needs[index]
                running[pool.submit(tasks[index], device)] = start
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
                room_on[device] += needs[index]
                advance(costs[index])
                yield index, rows
