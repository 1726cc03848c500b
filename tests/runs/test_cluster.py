"""A real Dask cluster of two worker processes."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import distributed
import pytest

import terrain
from support import assert_same_numbers, bert_weights, save_bert, wait_until


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 100}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_a_cluster_gives_the_local_tables(cluster, command):
    folders = [save_bert(f"m{seed}", bert_weights(seed=seed)) for seed in range(3)]
    assert command("profile", *folders, "--scheduler", cluster.scheduler.address).status == 0
    assert command("compare", *folders, "--scheduler", cluster.scheduler.address).status == 0
    assert terrain.read("profiles/m2.parquet").table.equals(terrain.profile("m2", out=None).table)
    assert_same_numbers(terrain.read("profiles/m0--m2.parquet"), terrain.compare("m0", "m2", out=None))


def test_a_worker_killed_half_way_changes_nothing(cluster):
    folder = save_bert("m", bert_weights(layers=72))
    victim = min(cluster.run(os.getpid).values())
    with ThreadPoolExecutor() as threads:
        running = threads.submit(terrain.profile, folder, scheduler=cluster.scheduler.address)
        wait_until(lambda: len(list(Path("profiles/.terrain").glob("*/*.json"))) >= 4)
        os.kill(victim, signal.SIGKILL)
        assert not running.done()
    assert running.result().table.equals(terrain.profile(folder, out=None).table)


def test_a_scheduler_that_does_not_answer_is_one_line(command, monkeypatch):
    monkeypatch.setattr("terrain.run.cluster.CONNECT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        assert "cannot reach" in command("profile", save_bert("m"), "--scheduler", address).complaint
