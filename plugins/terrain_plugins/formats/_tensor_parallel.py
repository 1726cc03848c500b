"""Llama as its authors save it: a file for each tensor-parallel rank, with a slice of every matrix."""

import json
import re
from collections.abc import Sequence

import numpy as np

from terrain import Checkpoint, File, Tensor, TerrainError
from terrain_plugins.formats._mosaic import Mosaic
from terrain_plugins.formats._torch_objects import read_torch

_BY_ROWS = re.compile(r"(^output|\.w[qkv13])\.weight$|\.w[qkv]\.bias$")
_BY_COLUMNS = re.compile(r"\.w[o2]\.weight$")
_QUERY = "layers.0.attention.wq.weight"


def read_ranks(files: Sequence[File], settings: File | None) -> Checkpoint:
    """Join the slices. `settings` is params.json."""
    params = json.loads(settings.read_header(0, settings.size)) if settings else {}
    ranks = [read_torch(file) for file in files]
    whole = ranks[0]
    if query := whole.tensors.get(_QUERY):
        rows, width = query.shape
        expected = params["n_heads"] * params["head_dim"] if params.get("head_dim") else width
        if rows * len(ranks) != expected:
            raise TerrainError(
                f"{files[0]} is one of {expected // rows} tensor-parallel files, and its folder has {len(ranks)}"
            )
    if len(ranks) == 1:
        return whole
    designs = [{key: (tensor.shape, tensor.dtype) for key, tensor in rank.tensors.items()} for rank in ranks]
    if not query or any(design != designs[0] for design in designs):
        raise TerrainError(
            f"{files[0]} and the files beside it are not slices of one Llama; merge them first"
        )
    # With more ranks than key heads, neighbouring ranks hold the same head.
    copies = max(len(ranks) // (params.get("n_kv_heads") or len(ranks)), 1)
    for key, first in list(whole.tensors.items()):
        slices = [rank.tensors[key] for rank in ranks]
        if key == "tok_embeddings.weight":  # by columns up to Llama 2, and by rows since
            whole.tensors[key] = _joined(slices, axis=int(first.shape[1] != query.shape[1]))
        elif _BY_ROWS.search(key):
            distinct = slices[::copies] if re.search(r"\.w[kv]\.", key) else slices
            whole.tensors[key] = _joined(distinct, axis=0)
        elif _BY_COLUMNS.search(key):
            whole.tensors[key] = _joined(slices, axis=1)
        elif len(first.shape) > 1:
            whole.set_aside(key, "split between ranks along an axis that is not known", unread=True)
        elif first.at_hand and not _all_equal(slices):
            whole.set_aside(f"{key} of the other ranks", "differs from the first rank's", unread=True)
    return whole


def _all_equal(copies: Sequence[Tensor]) -> bool:
    first = copies[0].read()
    return all(np.array_equal(first, copy.read(), equal_nan=True) for copy in copies[1:])


def _joined(slices: Sequence[Tensor], axis: int) -> Tensor:
    part = slices[0].shape
    shape = tuple(n * len(slices) if a == axis else n for a, n in enumerate(part))
    corners = (tuple(rank * n if a == axis else 0 for a, n in enumerate(part)) for rank in range(len(slices)))
    return Mosaic(shape, slices[0].dtype, tuple(slices), tuple(corners))
