"""Small checkpoints, and ways to look at their results."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import save_file

import terrain
from terrain import registry
from terrain.measure import Metric

TERRAIN = [sys.executable, "-m", "terrain"]
ADDRESS = ["component", "stack", "kind", "layer", "role", "expert", "head", "metric", "statistic"]
BERT_NAMES = {
    "q": "attention.self.query",
    "k": "attention.self.key",
    "v": "attention.self.value",
    "o": "attention.output.dense",
    "up": "intermediate.dense",
    "down": "output.dense",
}


def key(layer, role, ending="weight"):
    return f"encoder.layer.{layer}.{BERT_NAMES[role]}.{ending}"


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def rotation(side, seed=0):
    q, r = np.linalg.qr(gaussian(side, side, seed=seed).astype(float))
    return q * np.sign(np.diag(r))


def with_spectrum(sigma, rows, columns, seed=0):
    return rotation(rows, seed)[:, : len(sigma)] * sigma @ rotation(columns, seed + 1)[: len(sigma)]


def bert_weights(layers=3, width=64, seed=0):
    """Random weights under BERT's names, with a few strong directions as trained ones have."""
    rng = np.random.default_rng(seed)

    def matrix(rows, columns):
        strong = rng.standard_normal((rows, 4)) * rng.uniform(0.1, 0.3, 4) @ rng.standard_normal((4, columns))
        return 0.05 * (rng.standard_normal((rows, columns)) + strong)

    weights = {"embeddings.word_embeddings.weight": matrix(150, width)}
    for layer in range(layers):
        for role in BERT_NAMES:
            shape = {"up": (2 * width, width), "down": (width, 2 * width)}.get(role, (width, width))
            weights[key(layer, role)] = matrix(*shape)
            weights[key(layer, role, "bias")] = 0.05 * rng.standard_normal(shape[0])
        weights[f"encoder.layer.{layer}.output.LayerNorm.weight"] = 1 + 0.1 * rng.standard_normal(width)
    return {name: values.astype(np.float32) for name, values in weights.items()}


def save(folder, weights, config=None):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: np.ascontiguousarray(w) for name, w in weights.items()}, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def bert_config(heads=4):
    return {"model_type": "bert", "num_attention_heads": heads}


def save_bert(folder, weights=None, heads=4):
    return save(folder, bert_weights() if weights is None else weights, bert_config(heads))


def measure(weight, metric, **options):
    """One metric's rows for one array, by statistic."""
    return by_statistic(terrain.profile({"x.weight": weight}, metrics=metric, **options))


def measure_pair(a, b, metric, **options):
    return by_statistic(terrain.compare({"x.weight": a}, {"x.weight": b}, metrics=metric, **options))


def by_statistic(result):
    assert not result.failures
    rows = result.table.to_pylist()
    return {row["statistic"]: pd.Series(row, dtype=object) for row in rows}


def numbers(result):
    """The rows by address, without the names that differ from file to file."""
    assert not result.failures
    frame = result.frame().sort_values(ADDRESS, ignore_index=True)
    return frame[[*ADDRESS, "value", "chance", "chance_sd", "values"]]


def assert_same_numbers(a, b, rtol=1e-9, atol=1e-12):
    a, b = numbers(a), numbers(b)
    assert len(a)
    pd.testing.assert_frame_equal(a.drop(columns="values"), b.drop(columns="values"), rtol=rtol, atol=atol)
    lists = (np.concatenate([[], *frame["values"].dropna()]) for frame in (a, b))
    np.testing.assert_allclose(*lists, rtol=rtol, atol=atol)


def install_metric(monkeypatch, name, metric, release="1"):
    plugin = registry.Plugin(name, metric, "tests", release)
    monkeypatch.setitem(registry.plugins(Metric).working, name, plugin)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
