"""The checkpoints of a run: where they are, and what the trainer says of each."""

import csv
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from terrain.aliases import Config, Json
from terrain.errors import TerrainError
from terrain.files import read_json
from terrain.sources.selection import is_weights
from terrain.sources.source import Stamp, stamp

TRAINER_STATE = "trainer_state.json"
_DEEPEST = 3  # as in lightning_logs/version_0/checkpoints
_STEP_KEYS = ("global_step", "step", "steps", "ss_steps", "iter_num", "iteration", "iter", "num_updates")
_LOSS_KEYS = ("loss", "train_loss", "train_loss_step", "train/loss", "val_loss", "best_val_loss")
_NUMBER = r"[=_-]?(\d{1,15})(k(?![a-z]))?(?!\d|\.\d)"
_STEP = re.compile(rf"(?:steps?|iter|iteration|updates?){_NUMBER}", re.IGNORECASE)
_LABELLED = re.compile(rf"(?:checkpoint|ckpt|epoch){_NUMBER}", re.IGNORECASE)
_BARE = re.compile(r"(?<![a-z\d])(?<!\d\.)(\d{1,15})(k)?(?![a-z\d]|\.\d)", re.IGNORECASE)
_EPOCH = re.compile(r"epoch[=_-]?(\d{1,15})", re.IGNORECASE)
_DAY, _TIME = r"20\d\d{0}[01]\d{0}[0-3]\d", r"[T_ -][0-2]\d(?:[:_-]?[0-5]\d){1,2}"
_DATE = re.compile(rf"(?<!\d)(?:{_DAY.format('[_-]?')}{_TIME}|{_DAY.format('[_-]')})(?!\d)")
_ONE_STEP = re.compile(rf"(?:(?:global_)?step|iter|checkpoint|epoch){_NUMBER}", re.IGNORECASE)
_VERSION = re.compile(r"version_\d+")
_UNFINISHED = (".", "tmp")


@dataclass(frozen=True)
class Progress:
    """Where training stood. `finished` says that the trainer had taken its last step.

    `by_epoch` says that `step` is the epoch stored in the file, for want of anything else.
    """

    step: int | None = None
    loss: float | None = None
    learning_rate: float | None = None
    finished: bool = False
    by_epoch: bool = False


def find_checkpoints(folder: Path, depth: int = _DEEPEST) -> list[Path]:
    """Its numbered folders, or else its files of weights, or else those of its subfolders.

    So the final model that a Trainer leaves beside its checkpoints, which may be the best and not the last, is
    not among them.
    """
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith(_UNFINISHED))
    folders = [path for path in entries if path.is_dir()]
    if numbered := [path for path in folders if _is_checkpoint(path)]:
        return numbered
    files = [path for path in entries if path.is_file() and is_weights(path.name)]
    if any(step_in_name(path.name) is not None for path in files) or not depth:
        return files
    return [found for path in folders for found in find_checkpoints(path, depth - 1)] or files


def is_one_checkpoint(folder: Path) -> bool:
    """As opposed to a run's folder."""
    of_a_trainer = (folder / TRAINER_STATE).exists() and folder.name.startswith("checkpoint-")
    return of_a_trainer or bool(_ONE_STEP.fullmatch(folder.name) and any(folder.glob("*config.json")))


def _is_checkpoint(folder: Path) -> bool:
    if _STEP.search(folder.name) or _LABELLED.search(folder.name):
        return True
    numbered = step_in_name(folder.name) is not None and not _VERSION.fullmatch(folder.name)
    return (numbered or folder.suffix == ".ckpt") and any(map(is_weights, os.listdir(folder)))


def require_one_run(run: Path, steps: Mapping[Path, int]) -> None:
    """Checkpoints in several folders are one run only where each of Lightning's versions resumes the last."""
    starts: dict[Path, int] = {}
    for path, step in steps.items():
        starts[path.parent] = min(step, starts.get(path.parent, step))
    folders = sorted(starts, key=lambda folder: [int(n) for n in re.findall(r"\d+", str(folder))])
    versions = len({_VERSION.sub("", str(folder)) for folder in folders}) == 1
    firsts = [starts[folder] for folder in folders]
    if folders[1:] and not (versions and firsts == sorted(set(firsts))):
        names = ", ".join(folder.relative_to(run).as_posix() for folder in folders[:4])
        raise TerrainError(
            f"{run} holds several runs: {names}{', …' if len(folders) > 4 else ''}. Name one of them"
        )


def count_within_epochs(steps: Iterable[tuple[str, int | None]]) -> bool:
    """Whether these steps, each beside its checkpoint's name, start again in each epoch that the names give."""
    named = ((_EPOCH.search(name), step) for name, step in steps)
    in_order = sorted({(int(epoch[1]), step) for epoch, step in named if epoch and step is not None})
    counts = [step for _, step in in_order]
    return counts != sorted(counts) or (len(counts) > 1 and len(set(counts)) == 1)


def step_in_name(name: str) -> int | None:
    """The number after `step`, else after `checkpoint` or `epoch`, else the last that stands alone.

    A date or a time of day is no step.
    """
    name = _DATE.sub("date", name)
    for pattern in (_STEP, _LABELLED, _BARE):
        if found := pattern.findall(name):
            digits, thousands = found[-1]
            return int(digits) * (1000 if thousands else 1)
    return None


def name_pattern(name: str) -> str | None:
    """What the names of one model's checkpoints have in common; None for one such as `last.ckpt`."""
    name = re.sub(r"-v\d+(?=\.|$)", "", name)  # Lightning's mark of a second save
    return re.sub(r"\d+(\.\d+)?", "", name) if re.search(r"\d", name) else None


def trainer_progress(checkpoint: Path) -> Progress | None:
    """From the state that the transformers Trainer writes last into a checkpoint."""
    try:
        return _trainer_progress(checkpoint / TRAINER_STATE, stamp(checkpoint / TRAINER_STATE))
    except OSError, TerrainError:
        return None


@lru_cache(maxsize=2**12)  # a watch asks every few seconds, and each file holds the whole log
def _trainer_progress(file: Path, version: Stamp) -> Progress | None:
    state = read_json(file)
    if (step := _count(state, ["global_step"])) is None:
        return None
    history = state.get("log_history")
    logs = [log for log in history if isinstance(log, dict)] if isinstance(history, list) else []
    # A loss from before the previous checkpoint says nothing of this one.
    since = step - (_count(state, ["save_steps"]) or step)
    last = next((log for log in logs[::-1] if "loss" in log and (_count(log, ["step"]) or 0) > since), {})
    finished = step >= (_count(state, ["max_steps"]) or math.inf)
    return Progress(step, number(last, ["loss"]), number(last, ["learning_rate"]), finished)


def own_progress(checkpoint: Path, config: Config) -> Progress:
    """From the numbers stored beside the weights, and then from the name."""
    stored: Json = {}
    for section in ("file_metadata", "records"):
        stored |= config[section] if isinstance(config.get(section), dict) else {}
    steps = _count(stored, _STEP_KEYS), step_in_name(checkpoint.name), _count(stored, ["epoch"])
    step = next((step for step in steps if step is not None), None)
    named = dict(re.findall(r"([a-z_]+)=(\d+\.\d+)", checkpoint.name))
    loss = number(named | stored, _LOSS_KEYS)
    by_epoch = step is not None and steps[:2] == (None, None)
    return Progress(step, loss, number(stored, ["lr", "learning_rate"]), by_epoch=by_epoch)


def logged_losses(folder: Path) -> dict[int, float]:
    """By the number of steps taken, from the `metrics.csv` that Lightning writes beside `checkpoints/`."""
    try:
        return _logged_losses(folder.parent / "metrics.csv", stamp(folder.parent / "metrics.csv"))
    except OSError, csv.Error:
        return {}


@lru_cache(maxsize=8)
def _logged_losses(file: Path, version: Stamp) -> dict[int, float]:
    with file.open(newline="", encoding="utf-8", errors="replace") as lines:
        rows = list(csv.DictReader(lines))
    key = next((key for key in _LOSS_KEYS if rows and key in rows[0]), "")
    pairs = ((_count(row, ["step"]), number(row, [key])) for row in rows)
    return {step + 1: loss for step, loss in pairs if step is not None and loss is not None}


def number(values: Config, keys: Iterable[str]) -> float | None:
    """The first of the keys that holds a finite number, or text that spells one."""
    for key in keys:
        try:
            if math.isfinite(value := float(values[key])):
                return value
        except KeyError, TypeError, ValueError, OverflowError:
            continue
    return None


def _count(values: Config, keys: Iterable[str]) -> int | None:
    value = number(values, keys)
    return int(value) if value is not None and 0 <= value < 1e15 and value.is_integer() else None
