"""A tracker in Lightning."""

from __future__ import annotations  # or `inspect.signature` fails on the names under TYPE_CHECKING

import sys
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from terrain.callbacks.tracker import Tracker
from terrain.errors import TerrainError
from terrain.sources.source import local_origin

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.loggers import Logger
    from lightning.pytorch.utilities.types import STEP_OUTPUT
    from torch import Tensor

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


class LightningHooks:
    """Measures at the start, every so many steps, and at the end."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker, self._own_log = tracker, tracker.log
        self._loggers: list[Logger] = []
        self._loss: Tensor | None = None
        self._run: dict[str, str] = {}  # the folder that names the table, as a checkpoint records it
        self._resumed: Mapping[str, str] = {}
        tracker.log = self._log

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._loggers, self._loss = trainer.loggers, None
        folder = Path(trainer.log_dir or trainer.default_root_dir).resolve()
        # A resumed run gets a new `version_N`, and goes on in the table of the one that it started in.
        place = local_origin(str(folder.parent))
        if self._resumed.get("place") == place and folder.name.startswith("version_"):
            folder = folder.parent / self._resumed["folder"]
        self._run, self._resumed = {"place": place, "folder": folder.name}, {}
        self.tracker.begin(folder)
        self._step(trainer, force=False)

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Mapping[str, str]]
    ) -> None:
        checkpoint["terrain"] = self._run

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Mapping[str, str]]
    ) -> None:
        self._resumed = checkpoint.get("terrain", {}) if trainer.state.fn == "fit" else {}

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: STEP_OUTPUT, batch: object, index: int
    ) -> None:
        self._loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if self._loss is not None and module.automatic_optimization:  # Lightning has divided it
            self._loss = self._loss * trainer.accumulate_grad_batches
        self._step(trainer, force=False)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._step(trainer, force=True)
        self.tracker.close()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self.tracker.close()

    def _step(self, trainer: Trainer, force: bool) -> None:
        model = trainer.lightning_module if trainer.model is None else trainer.model
        self.tracker.step(model, trainer.global_step, loss=self._loss, force=force)
        trainer.should_stop = trainer.should_stop or self.tracker.should_stop

    def _log(self, scalars: dict[str, float], step: int) -> None:
        for logger in self._loggers:
            logger.log_metrics(scalars, step)
        if self._own_log:
            self._own_log(scalars, step)

    def __reduce__(self) -> tuple[object, ...]:
        """Spawned ranks get their callbacks through pickle, which cannot find a class that was put together."""
        return _blank, (), vars(self)


def _blank() -> LightningHooks:
    return object.__new__(callback_class())


def callback_class() -> type[LightningHooks]:
    """Lightning comes under two names, and each accepts only its own `Callback`."""
    packages = [name for name in _PACKAGES if name in sys.modules]
    packages = packages or [name for name in _PACKAGES if find_spec(name.partition(".")[0])]
    if not packages:
        raise TerrainError("this callback needs Lightning: pip install lightning")
    return _with_bases(tuple(import_module(name).Callback for name in packages))


@cache
def _with_bases(bases: tuple[type, ...]) -> type[LightningHooks]:
    return type("TerrainCallback", (LightningHooks, *bases), {})
