"""The training loop: AdamW on a cosine schedule, in mixed precision where the hardware has it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import terrain

from .models.base import Model
from .precision import fast_dtype, mixed_precision


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch: int
    learning_rate: float
    weight_decay: float
    warmup: float = 0.0
    """The share of the steps over which the learning rate rises from zero."""

    def factor(self, step: int, steps: int) -> float:
        rise = min(1.0, (step + 1) / max(1.0, self.warmup * steps))
        return rise * (1 + math.cos(math.pi * step / steps)) / 2


def optimise(
    model: Model, loss: Callable[[Tensor], Tensor], items: int, schedule: Schedule, device: str
) -> None:
    """Minimises `loss(rows)` over shuffled batches of `range(items)`."""
    per_epoch = math.ceil(items / schedule.batch)
    steps = schedule.epochs * per_epoch
    model.to(device).train()
    optimiser = torch.optim.AdamW(
        model.parameters(), schedule.learning_rate, weight_decay=schedule.weight_decay, fused=True
    )
    rates = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: schedule.factor(step, steps))
    scaler = torch.GradScaler(torch.device(device).type, enabled=fast_dtype(device) == torch.float16)
    with terrain.progress("Training", steps) as advance:
        for _ in range(schedule.epochs):
            # Batches of even size: a last one of two or three items would give a wild step.
            for rows in torch.randperm(items).tensor_split(per_epoch):
                with mixed_precision(device):
                    value = loss(rows)
                if not value.isfinite():
                    raise terrain.TerrainError("training diverged: the loss is no longer a number")
                optimiser.zero_grad()
                scaler.scale(value).backward()
                scaler.step(optimiser)
                scaler.update()
                rates.step()
                advance(1)
    model.eval()
