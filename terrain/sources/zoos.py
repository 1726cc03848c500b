"""The models in a folder of models."""

import os
import re
from pathlib import Path

from terrain.sources.selection import CONFIGS, STANDARD_NAMES, is_weights

_STEP = re.compile(r"(?i)(?<![a-z])(?:checkpoint|ckpt|global_step|steps?|epoch|iter)[-_=]?(\d{1,12})(?!\d)")
_DEPTH = 4


def models_in(path: Path, depth: int = _DEPTH) -> list[Path]:
    """A model stands for itself, and for the checkpoints of its run. Any other folder is searched."""
    if not path.is_dir():
        return [path]
    entries = sorted(entry for entry in os.listdir(path) if not entry.startswith("."))
    if "model_index.json" in entries:
        return [path]
    files = [path / name for name in entries if is_weights(name) and (path / name).is_file()]
    is_model = any(name in entries for name in CONFIGS) and bool(files)
    found = [path] if _is_one_model(files) or (is_model and len(files) == 1) else files
    if not depth:
        return found
    for name in entries:
        if (path / name).is_dir() and (not is_model or _STEP.search(name)):
            found += models_in(path / name, depth - 1)
    return found


def run_and_step(name: str, home: str) -> tuple[str, int] | None:
    """Of a name such as `checkpoint-500`. The checkpoints of one run differ in the number alone."""
    found = [*_STEP.finditer(name)]
    return (f"{home}/{_STEP.sub('', name)}", int(found[-1][1])) if found else None


def _is_one_model(files: list[Path]) -> bool:
    """Shards, and copies in other types or formats, are one model. Files of two names are two."""
    stems = {re.sub(r"-\d+-of-\d+", "", file.stem) for file in files}
    has_standard_name = any(stem.partition(".")[0] in (*STANDARD_NAMES, "consolidated") for stem in stems)
    return has_standard_name or (len(files) > 1 and len(stems) == 1)
