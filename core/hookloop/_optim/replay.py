"""Putting a changed scheduler where it would be in a fresh run, and noticing a change in its functions."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch.optim.lr_scheduler import LambdaLR, MultiplicativeLR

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


def first_factors(schedulers: list[Any]) -> list[float]:
    """What each `MultiplicativeLR` multiplies by in its first step, which stands for its function."""
    parts = [part for scheduler in schedulers for part in _parts(scheduler)]
    return [
        float(each(1)) for part in parts if isinstance(part, MultiplicativeLR) for each in part.lr_lambdas
    ]


def has_new_function(scheduler: Any, factors_then: list[float] | None, factors_now: list[float]) -> bool:
    """Whether a scheduler that has loaded its state has other functions than when that was saved.

    Functions cannot be compared, so each `LambdaLR` computes its latest rate again.
    """
    for part in _parts(scheduler):
        if isinstance(part, LambdaLR) and part.last_epoch >= 0:
            for base, function, rate in zip(part.base_lrs, part.lr_lambdas, part.get_last_lr(), strict=False):
                with suppress(Exception):  # the replay will say where it fails
                    if float(base * function(part.last_epoch)) == float(rate):
                        continue
                return True
    return factors_then not in (None, factors_now)


def _parts(scheduler: Any) -> Iterator[Any]:
    """The scheduler, and those that a `SequentialLR` or a `ChainedScheduler` is made of."""
    yield scheduler
    for part in parts_of_scheduler(scheduler):
        yield from _parts(part)
