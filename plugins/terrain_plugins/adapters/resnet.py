"""ResNets under the names of transformers, and under those of timm and torchvision."""

from collections.abc import Iterator

from terrain import Node, Site, adapter


@adapter("resnet")
def resnet(model: Node) -> Iterator[Site]:
    body = model["resnet"] or model
    stages = [stage["layers"] for stage in body["encoder.stages"]] or [body[f"layer{n}"] for n in range(1, 9)]
    for number, block in enumerate(block for stage in stages for block in stage):
        here = block.at("vision", number)
        for n in (1, 2, 3):
            unit = f"layer.{n - 1}"
            yield from normed(here, f"conv{n}", f"conv{n}|{unit}.convolution", f"bn{n}|{unit}.normalization")
        first = 1 if "downsample.2" in block else 0  # ResNet-D pools before its shortcut
        conv, norm = (
            f"downsample.{first}|shortcut.convolution",
            f"downsample.{first + 1}|shortcut.normalization",
        )
        yield from normed(here, "shortcut", conv, norm)
    stem = "embedder.embedder"
    yield from normed(
        body.at("vision"), "input", f"{stem}.convolution|conv1.6|conv1", f"{stem}.normalization|bn1"
    )
    yield model.other(classifier="classifier.1|fc")


def normed(place: Node, role: str, conv: str, norm: str) -> Iterator[Site]:
    """A convolution and the batch norm that follows it."""
    weight, node = place[conv].weight, place[norm]
    if weight and len(weight.shape) > 2:
        yield place.conv(**{role: weight})
        parts = {"norm": node, "norm.mean": node["running_mean"], "norm.variance": node["running_var"]}
        yield place.other(**{f"{role}.{name}": part for name, part in parts.items()})
