"""Putting a changed scheduler where it would be in a fresh run, and noticing a change in its functions."""

from __future__ import annotations

import copy
import math
import warnings
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from torch.optim.lr_scheduler import MultiplicativeLR

from .._base.errors import EngineError
from .._base.torch_private import parts_of_scheduler
from .schedulers import is_plateau, is_timm, step_scheduler


def replay(scheduler: Any, updates: int, epochs: int) -> None:
    """Step a scheduler from its initial state through so many updates and finished epochs."""
    if is_plateau(scheduler):
        return
    if is_timm(scheduler):  # its rate is a function of the time that it is told
        if epochs:
            scheduler.step(epochs, None)
        if updates:
            scheduler.step_update(updates)
        return
    for update in range(1, updates + 1):
        try:
            step_scheduler(scheduler, update)
        except Exception as error:
            raise EngineError(
                f"cannot resume: the run has made {updates} updates, and its new lr_scheduler "
                f"fails at update {update}: {error}"
            ) from error


def steps_taken(state: dict[str, Any], updates: int) -> int:
    """How often a scheduler with this state has stepped. One that does not count has seen all `updates`."""
    if "last_epoch" in state and "best" not in state:
        return int(state["last_epoch"])
    return steps_taken(state["_schedulers"][0], updates) if state.get("_schedulers") else updates


def has_new_function(scheduler: Any, initial: dict[str, Any]) -> bool:
    """Whether a scheduler that has loaded its state computes another rate than the one that it had saved.

    A state dict holds no code, so this is how an edited lambda or subclass shows. `initial` is the
    scheduler's state before its first step.
    """
    with suppress(Exception):  # a scheduler that cannot be tried in this way keeps its state
        if parts := parts_of_scheduler(scheduler):
            return any(map(has_new_function, parts, initial["_schedulers"]))
        # State besides the count of steps may have been changed by a plugin, and a replay would lose that.
        state, options = scheduler.state_dict(), initial.keys() - {"last_epoch", "_step_count", "_last_lr"}
        if scheduler.last_epoch >= 0 and all(state[key] == initial[key] for key in options):
            rates = _rates_anew(scheduler, 1.0)
            # Rates that build on the previous ones cannot be computed again.
            return rates == _rates_anew(scheduler, 2.0) and rates != list(map(float, scheduler.get_last_lr()))
    return False


def _rates_anew(scheduler: Any, previous: float) -> list[float]:
    """The rates of the scheduler's latest step, if each group's rate had been `previous` before it."""
    if isinstance(scheduler, MultiplicativeLR):
        steps = range(1, scheduler.last_epoch + 1)
        pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
        return [math.prod(map(function, steps), start=float(base)) for base, function in pairs]
    trial = copy.copy(scheduler)
    groups = [group | {"lr": previous} for group in scheduler.optimizer.param_groups]
    trial.optimizer = SimpleNamespace(param_groups=groups)
    with warnings.catch_warnings(action="ignore"):  # torch warns of a `get_lr` outside `step`
        return list(map(float, trial.get_lr()))
