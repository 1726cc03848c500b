import json
import os
from dataclasses import dataclass
from functools import cache

import pytest
from hypothesis import settings

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already take every core
    os.environ.setdefault("OMP_NUM_THREADS", "1")

if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):  # the libraries' own downloads overflow on one of years
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), 10**6))

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Results go to `profiles/` in the working folder, which must never be the checkout's."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def one_thread():
    """Threads only slow models as small as the tests'."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def complaint(self):
        """The one line of a command that failed on bad input."""
        assert self.status == 1 and self.err.startswith("error: ") and self.err.count("\n") == 1, self
        return self.err


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `terrain …` in this process."""
    from terrain.cli import main

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["terrain", *map(os.fspath, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Outcome(ended.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def full_card(monkeypatch):
    """One GPU, on which nothing can be allocated."""
    import torch

    def refuse():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB")

    if torch.cuda.is_available():
        pytest.skip("a real GPU is at hand")
    monkeypatch.setattr("terrain.algebra.devices._gpu_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", refuse)


@cache
def hub_answers():
    from huggingface_hub import HfApi

    try:
        return bool(HfApi().model_info("google-t5/t5-small", timeout=10))
    except Exception:
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and not hub_answers():
        pytest.skip("the Hugging Face Hub cannot be reached")
