"""ResNets under the names of transformers, and under those of timm and torchvision."""

from collections.abc import Iterator

from terrain import Node, Site, Space, adapter
from terrain_plugins.adapters._convolutions import convolution, on_channels


@adapter("resnet")
def resnet(model: Node) -> Iterator[Site]:
    body = (model["resnet"] or model).at("vision")
    stem, trunk = "embedder.embedder", body.space("channels")
    pixels = None if "conv1.6" in body else Space("pixels")  # a deep stem has two convolutions before this
    yield from normed(
        body, "input", f"{stem}.convolution|conv1.6|conv1", f"{stem}.normalization|bn1", pixels, trunk
    )
    stages = [stage["layers"] for stage in body["encoder.stages"]] or [body[f"layer{n}"] for n in range(1, 9)]
    for number, block in enumerate(block for stage in stages for block in stage):
        here = block.at("vision", number)
        first = 1 if "downsample.2" in block else 0  # ResNet-D pools before its shortcut
        conv = f"downsample.{first}|shortcut.convolution"
        norm = f"downsample.{first + 1}|shortcut.normalization"
        reads = trunk
        if conv in block:
            trunk = here.space("channels")
        yield from normed(here, "shortcut", conv, norm, reads, trunk)
        for n in (1, 2, 3):
            writes = here.space("channels", f"conv{n}") if f"conv{n + 1}|layer.{n}" in block else trunk
            conv, norm = f"conv{n}|layer.{n - 1}.convolution", f"bn{n}|layer.{n - 1}.normalization"
            yield from normed(here, f"conv{n}", conv, norm, reads, writes)
            reads = writes
    yield model.other(classifier="classifier.1|fc").wire("classifier", reads=trunk)


def normed(
    place: Node, role: str, conv: str, norm: str, reads: Space | None, writes: Space
) -> Iterator[Site]:
    """A convolution and the batch norm that follows it."""
    if len(place[conv].shape) > 2:
        yield convolution(place, role, conv, reads, writes)
        node = place[norm]
        parts = {"norm": node, "norm.mean": node["running_mean"], "norm.variance": node["running_var"]}
        yield on_channels(place, writes, **{f"{role}.{name}": part for name, part in parts.items()})
