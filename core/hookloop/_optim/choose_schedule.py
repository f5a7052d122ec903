"""Choosing the kind of schedule that a recipe asks for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._api.run import Run
from .rate_function import RateFunction
from .schedule import Schedule
from .schedulers import Schedulers


def make_schedule(run: Run, history: Callable[[], list[dict[str, Any]]] = list) -> Schedule:
    """`history` gives the records of the finished epochs."""
    if run.recipe.schedule:
        return RateFunction(run, run.recipe.schedule, history)
    return Schedulers(run) if run.recipe.lr_scheduler else Schedule(run)
