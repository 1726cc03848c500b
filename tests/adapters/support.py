"""Build the small models, write them to disk, and compare two descriptions."""

import json
import re
from functools import cache

import numpy as np
import torch
from safetensors.torch import save_file

import terrain
from adapters.small_models import SMALL_MODELS
from terrain.model.building import build


def randomised(module):
    """No two tensors are alike, and activations are large enough for nonlinearities to show."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in module.parameters():
            scale = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.5
            weight.copy_(scale * torch.randn(weight.shape, generator=generator))
    return module.eval().requires_grad_(False)


@cache
def small(name):
    return randomised(build(SMALL_MODELS[name]))


def renamed(tensors, *rules):
    """Apply each (pattern, replacement) in turn to every key."""
    for pattern, replacement in rules:
        tensors = {re.sub(pattern, replacement, key): value for key, value in tensors.items()}
    return tensors


def fused(tensors, parts, whole):
    """Join the rows of the tensors whose keys differ only in `parts`."""
    tensors = dict(tensors)
    for key in [key for key in tensors if parts[0] in key]:
        tensors[key.replace(parts[0], whole)] = torch.cat(
            [tensors.pop(key.replace(parts[0], p)) for p in parts]
        )
    return tensors


def prefixed(prefix, tensors):
    return {prefix + key: value for key, value in tensors.items()}


def written(folder, tensors, config=None, config_name="config.json"):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {key: value.contiguous().clone() for key, value in tensors.items()}, folder / "model.safetensors"
    )
    if config is not None:
        (folder / config_name).write_text(json.dumps(config))
    return folder


def layout_of(model, **options):
    layout = terrain.inspect(model, **options).layout
    assert not layout.failures
    return layout


def values(layout):
    return {address: weight.read() for address, weight in layout.items()}


def heads(layout):
    return {(site.stack, site.kind, site.layer): site.heads for site in layout.sites if site.is_block}


def assert_same(layout, reference, atol=0.0):
    """The same addresses, whatever the component, and the same numbers at each."""
    found, wanted = ({at[1:]: weight for at, weight in side.items()} for side in (layout, reference))
    assert found.keys() == wanted.keys()
    for at, weight in wanted.items():
        np.testing.assert_allclose(found[at].read(), weight.read(), 0, atol, err_msg=str(at), strict=True)
