"""The learning rates that a run will have, for `engine run --dry-run`."""

from __future__ import annotations

import copy
import dataclasses

from .._api.run import Run
from .._api.run_state import RunState
from .choose_schedule import make_schedule


def preview_rates(run: Run, updates: list[int], per_epoch: int | None) -> dict[int, list[float]]:
    """Each group's rate at each of the sorted `updates`, if every epoch has `per_epoch` of them.

    It plays made-up counters through a schedule like the engine's, and leaves the optimizers as they were.
    """
    live = RunState()
    run, recipe, counters = dataclasses.replace(run, _state=live), run.recipe, live.counters
    groups = [group for optimizer in run.optimizers for group in optimizer.param_groups]
    before = [dict(group) for group in groups]
    for group in groups:  # a new scheduler starts from the initial rate, and may write into a tensor
        group["lr"] = copy.deepcopy(group.get("initial_lr", group.get("lr")))
    schedule, has_progress, rates = make_schedule(run), run.epoch_continuous is not None, {}
    for update in range(updates[-1] + 1) if recipe.lr_scheduler else updates:
        counters.updates, counters.epoch = update, update // per_epoch + 1 if per_epoch else 1
        counters.global_train_step = update * recipe.accumulate * run.world_size
        if has_progress:
            run.epoch_continuous = update / per_epoch if per_epoch else None if update else 0.0
        schedule.advance()
        if update in updates:
            rates[update] = [float(group["lr"]) for group in groups]
    for group, values in zip(groups, before, strict=True):
        group.update(values)
    return rates
