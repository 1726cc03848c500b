"""Real files, from the Hub."""

import pytest

from adapters.support import assert_same, heads, layout_of
from terrain import locate

pytestmark = pytest.mark.hub


def test_the_two_files_of_sdxl_vae_agree():
    own, original = (
        layout_of(locate(name).files[0]) for name in ("sdxl-vae", "stabilityai/sdxl-vae/sdxl_vae.safetensors")
    )
    assert {weight.key for _, weight in own.items()} != {weight.key for _, weight in original.items()}
    assert_same(original, own)
    assert heads(original) == heads(own)
