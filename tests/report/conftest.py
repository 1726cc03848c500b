import shutil

import pytest

import terrain
from report.pages import HOSTILE, fill, hostile_weights, small_unet


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("zoo"))


@pytest.fixture
def profiles(stored, tmp_path):
    """`profiles/` in the working folder."""
    return shutil.copytree(stored, tmp_path / "profiles")


@pytest.fixture(scope="session")
def hostile():
    return terrain.profile(hostile_weights(), name=HOSTILE, heads=4)


@pytest.fixture(scope="session")
def unet():
    return terrain.profile(small_unet(), metrics="qk,sketch,sparsity")
