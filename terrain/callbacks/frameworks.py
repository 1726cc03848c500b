"""The callbacks' public names. A framework is imported only when its callback is asked for."""

from __future__ import annotations  # or `inspect.signature` fails on the names under TYPE_CHECKING

from typing import TYPE_CHECKING, Unpack

from terrain.api.keywords import Keywords, Names
from terrain.callbacks.tracker import Log, Tracker

if TYPE_CHECKING:
    from terrain.callbacks.for_lightning import LightningHooks
    from terrain.callbacks.for_trainer import TrainerHooks


class TrackerKeywords(Keywords, total=False):
    """The keyword arguments of `Tracker`."""

    every: int
    stop: bool
    ignore: Names
    log: Log | None


def trainer_callback(name: str | None = None, **options: Unpack[TrackerKeywords]) -> TrainerHooks:
    """A callback for the transformers Trainer, which logs to wherever `report_to` says.

    Args:
        name: What to call the run; by default, the name of `output_dir`.
        options: Those of `Tracker`, such as `every` and `stop`.

    Returns:
        The callback. Its `tracker` has the `findings` and the table's `path`.

    Example:
        Trainer(model, args, train_dataset=data, callbacks=[terrain.trainer_callback(every=100)]).train()
    """
    from terrain.callbacks.for_trainer import TrainerHooks

    return TrainerHooks(Tracker(name, **options))


def lightning_callback(name: str | None = None, **options: Unpack[TrackerKeywords]) -> LightningHooks:
    """A callback for Lightning, which logs to the trainer's loggers.

    Args:
        name: What to call the run; by default, the name of the trainer's `log_dir`.
        options: Those of `Tracker`, such as `every` and `stop`.

    Returns:
        The callback. Its `tracker` has the `findings` and the table's `path`.

    Example:
        lightning.Trainer(callbacks=[terrain.lightning_callback(every=100)]).fit(module, loader)
    """
    from terrain.callbacks.for_lightning import callback_class

    return callback_class()(Tracker(name, **options))
