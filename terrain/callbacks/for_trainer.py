"""A tracker in the transformers Trainer."""

import inspect
from copy import copy
from typing import cast

import torch
from transformers import (
    PrinterCallback,
    ProgressCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from terrain.callbacks.tracker import Tracker


class TrainerHooks(TrainerCallback):
    """Measures at the start, every so many steps, and at the last step."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker, self._own_log = tracker, tracker.log
        self._trainer: Trainer | None = None
        tracker.log = self._log

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: object
    ) -> None:
        self._trainer = _calling_trainer()
        self.tracker.begin(args.output_dir or ".")

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: object
    ) -> None:
        """Only the run's first step is due here. By now every logger is set up, in whatever order they stand."""
        self._step(state, control, given["model"], force=False)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: object
    ) -> None:
        self._step(state, control, given["model"], force=control.should_training_stop)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: object
    ) -> None:
        logs = cast(dict[str, float], given["logs"])
        self.tracker.note_loss(state.global_step, logs.get("loss"))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: object
    ) -> None:
        self.tracker.close()
        self._trainer = None

    def _step(self, state: TrainerState, control: TrainerControl, model: object, force: bool) -> None:
        # Under FSDP, callbacks are given the module inside the wrapper that holds the shards.
        model = self._trainer.model if self._trainer else model
        self.tracker.step(cast(torch.nn.Module, model), state.global_step, force=force)
        control.should_training_stop |= self.tracker.should_stop

    def _log(self, scalars: dict[str, float], step: int) -> None:
        """`Trainer.log` would print them all, and cancel the Trainer's own log of this step."""
        if trainer := self._trainer:
            handler = copy(trainer.callback_handler)
            handler.callbacks = [
                other
                for other in handler.callbacks
                if not isinstance(other, PrinterCallback | ProgressCallback)
            ]
            handler.on_log(trainer.args, trainer.state, copy(trainer.control), dict(scalars))
        if self._own_log:
            self._own_log(scalars, step)


def _calling_trainer() -> Trainer | None:
    """A Trainer gives its callbacks neither itself nor its loggers."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None
