"""Images with their captions. Only whole images are selected, so that none is on two sides of a split."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import terrain

from .captions import Caption
from .files import file_hash
from .pictures import find_pictures, loose_name, why_unreadable

MAX_HELD_OUT = 1000


@dataclass(frozen=True)
class Example:
    name: str
    path: Path
    key: str
    """A hash of the file's bytes: a copy under another name is the same image."""
    captions: list[str] = field(default_factory=list)


def gather(captions: Iterable[Caption], folder: Path) -> tuple[list[Example], dict[str, str]]:
    """The images that exist and have captions, and for each of the others the reason."""
    texts = defaultdict(list)
    for caption in captions:
        texts[caption.image].append(caption.text)
    loose_index = cache(lambda: _loose_index(folder))
    examples: dict[str, Example] = {}
    skipped = {}
    for name, given in texts.items():
        path = folder / name
        try:
            if not any(given):
                skipped[name] = "no caption"
            elif len(paths := [path] if path.is_file() else loose_index()[loose_name(name)]) != 1:
                skipped[name] = "several files differ only in letter case" if paths else "missing"
            else:
                key = file_hash(paths[0])
                examples.setdefault(key, Example(name, paths[0], key)).captions.extend(filter(None, given))
        except OSError as error:
            skipped[name] = why_unreadable(error)
    if not examples:
        name, reason = next(iter(skipped.items()))
        raise terrain.TerrainError(f"{folder}: holds none of the {len(skipped):,} images ({name}: {reason})")
    return list(examples.values()), skipped


def shuffled(examples: Sequence[Example], seed: int) -> list[Example]:
    """A random order that does not depend on the order of the caption file."""
    return random.Random(seed).sample(sorted(examples, key=lambda example: example.key), len(examples))


def hold_out(examples: Sequence[Example], share: float) -> tuple[list[Example], list[Example]]:
    """Training and held-out images. The cut ignores the training seed, so that runs can be compared."""
    count = min(int(share * len(examples)), MAX_HELD_OUT)
    if count < 2:
        return list(examples), []
    order = shuffled(examples, seed=0)
    return order[count:], order[:count]


def _loose_index(folder: Path) -> defaultdict[str, list[Path]]:
    index = defaultdict(list)
    for path in find_pictures(folder):
        index[loose_name(path.relative_to(folder).as_posix())].append(path)
    return index
