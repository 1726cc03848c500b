from functools import cache

import pytest

from adapters.hub_names import save_as_on_the_hub


@pytest.fixture(scope="session")
def hub_folder(tmp_path_factory):
    """The folder of a small model, by its name."""
    return cache(lambda name: save_as_on_the_hub(name, tmp_path_factory.mktemp("model")))
