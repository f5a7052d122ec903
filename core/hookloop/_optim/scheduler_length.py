"""Refusing a torch scheduler that is plainly sized for another run than this one."""

from __future__ import annotations

import math
from collections.abc import Sized
from typing import Any

from torch.optim import lr_scheduler

from .._api.run import Run
from .._base.errors import EngineError

_FEWEST_UPDATES = 100  # in a shorter epoch, a scheduler's numbers could look wrong by chance
_VANISHED = 1e-9


def require_fitting_length(run: Run, scheduler: Any) -> None:
    """Called before the first update of each start, when the epoch's length is known."""
    lengths, accumulate = [length or 0 for length in run.data_lengths], run.recipe.accumulate
    assert isinstance(accumulate, int)
    if run.recipe.max_updates or sum(lengths) / accumulate < _FEWEST_UPDATES:
        return
    epochs, per_epoch = run.epochs or 1, math.ceil(max(lengths) / accumulate)
    kind, updates = type(scheduler).__name__, epochs * per_epoch
    if not run.updates and _counts_epochs(scheduler, epochs, updates):
        raise EngineError(
            f"the {kind} is sized in epochs, but lr_scheduler is stepped after each update, and an epoch has "
            f"{per_epoch}. Size it in updates, or give a schedule in its place, such as "
            "`lambda learning_rate, epoch: learning_rate * 0.7 ** (epoch - 1)`"
        )
    data = run.recipe.train_data
    if isinstance(data, Sized) and len(data) == sum(lengths) > max(lengths):
        windows = len(data) / accumulate
        undivided = {epochs * math.ceil(windows), epochs * int(windows), int(epochs * windows)}
        if found := (undivided - {updates}) & _whole_numbers(scheduler):
            raise EngineError(
                f"the {kind} is sized for {found.pop()} updates, but the ranks divide train_data's "
                f"{len(data)} batches, so the run has {updates}. Give it that number, or use a schedule that "
                "needs none, such as hookloop.WarmupCosine()"
            )


def _counts_epochs(scheduler: Any, epochs: int, updates: int) -> bool:
    """Whether its whole course takes no more steps than there are epochs, or its decay leaves no rate."""
    match scheduler:
        case lr_scheduler.StepLR(gamma=gamma, step_size=size):
            return bool(gamma < _VANISHED ** (size / updates))
        case lr_scheduler.ExponentialLR(gamma=gamma):
            return bool(gamma < _VANISHED ** (1 / updates))
        case lr_scheduler.MultiStepLR(milestones=milestones):
            return bool(0 < max(milestones, default=0) <= epochs)
        case lr_scheduler.CosineAnnealingLR(T_max=length) | lr_scheduler.PolynomialLR(total_iters=length):
            return bool(length <= epochs)
    return False


def _whole_numbers(scheduler: Any) -> set[int]:
    """A scheduler's settings, such as `T_max`, and those that are bound to a `LambdaLR`'s functions."""
    values = [value for name, value in vars(scheduler).items() if name not in ("last_epoch", "_step_count")]
    for function in getattr(scheduler, "lr_lambdas", ()):
        values += getattr(function, "keywords", {}).values()
    return {value for value in values if isinstance(value, int)}
