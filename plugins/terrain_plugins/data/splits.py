"""Which images of a caption file are for training and which for testing."""

from pathlib import Path, PurePosixPath
from typing import Literal

import terrain

from .captions import Caption
from .files import blaming, read_text
from .pictures import loose_name

Part = Literal["train", "test"]
# What a split column may call each part, in order of preference.
NAMES = {"train": ("train", "training"), "test": ("test", "val", "validation", "dev")}

# The lists that come with a public caption file, used when they lie beside it.
OFFICIAL_LISTS = {
    "Flickr8k.token.txt": "Flickr_8k.{part}Images.txt",
    "results_20130124.token": "{part}.txt",
}


def select(
    captions: list[Caption], file: Path, part: Part, names: Path | None
) -> tuple[list[Caption], str] | None:
    """The captions of one part and what chose them; None if the data comes with no split."""
    if names := names or _official_list(file, part):
        return _listed(captions, names), names.name
    if splits := {caption.split for caption in captions} - {""}:
        for split in NAMES[part]:
            if split in splits:
                return [caption for caption in captions if caption.split == split], f"split '{split}'"
        raise terrain.TerrainError(
            f"{file}: the split column has no '{part}' rows, only {', '.join(sorted(splits))}; "
            "list the images with --split"
        )
    return None


def _official_list(file: Path, part: Part) -> Path | None:
    if file.name not in OFFICIAL_LISTS:
        return None
    path = file.with_name(OFFICIAL_LISTS[file.name].format(part=part))
    return path if path.exists() else None


def _listed(captions: list[Caption], path: Path) -> list[Caption]:
    """A list may leave out the extension, as Flickr30k's do. Names without captions stay, to be reported."""
    with blaming(path):
        listed = {
            loose_name(line.strip()): line.strip() for line in read_text(path).split("\n") if line.strip()
        }
    chosen, found = [], set()
    for caption in captions:
        name = loose_name(caption.image)
        if matches := {name, name.removesuffix(PurePosixPath(name).suffix)} & listed.keys():
            chosen.append(caption)
            found |= matches
    if not chosen:
        raise terrain.TerrainError(f"{path}: names no image of the caption file; give one file name a line")
    return chosen + [Caption(name, "") for key, name in listed.items() if key not in found]
