"""Whichever tensor of whichever family is damaged, it is named, and the model is not called the same."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import terrain
from adapters.small_models import SMALL_MODELS
from adapters.support import small, written

DAMAGE = {
    "nan": lambda weight: weight * torch.nan,
    "zeroed": torch.zeros_like,
    "emptied": lambda weight: torch.empty(0),
    "removed": lambda weight: None,
}
VARIANTS = {"unet-sdxl", "vae-flux1", "vae-flux2"}  # slow, and read by the same code as another


@pytest.mark.parametrize("family", [family for family in SMALL_MODELS if family not in VARIANTS])
def test_damage_to_any_one_tensor_is_named(family, tmp_path):
    config, weights = SMALL_MODELS[family], small(family).state_dict()
    base = written(tmp_path / "base", weights, config)
    keys = sorted(dict(small(family).named_parameters()))

    @settings(max_examples=2, phases=[Phase.generate])
    @given(st.randoms(use_true_random=True))
    def damage(rng):
        key, change = rng.choice(keys), rng.choice(list(DAMAGE.values()))
        changed = {name: w for name, w in (weights | {key: change(weights[key])}).items() if w is not None}
        if key not in changed:  # a tied tensor is not lost while it stands under its other name
            changed = {name: w for name, w in changed.items() if w.data_ptr() != weights[key].data_ptr()}
        broken = written(tmp_path / "broken", changed, config)
        assert key in {finding.tensor for finding in terrain.check(broken, against=base).findings}
        summary = terrain.summary(
            terrain.compare(base, broken, out=None, settings={"delta.decompose": False})
        )
        assert summary["verdict"] not in ("identical", "unrelated")
        assert key in {finding["tensor"] for finding in summary["findings"]}

    damage()
