"""Describe a model from its headers."""

from typing import Any

from terrain.model.loading import Model, load


def inspect(model: Any, **options: Any) -> Model:
    """Find a model's sites without measuring them. Safetensors files on the Hub are not downloaded."""
    return load(model, download="headers", **options)
