"""Settings that a checkpoint would overwrite: a change takes effect or is refused, and is never lost."""

from __future__ import annotations

import logging
from typing import Any

from torch import Tensor

from .._base.errors import EngineError

log = logging.getLogger("hookloop")

_RATES = {"lr", "initial_lr", "max_lr", "min_lr"}


def reconcile(
    state: dict[str, Any], now: dict[str, Any], origins: list[list[int | None]]
) -> tuple[list[Any], list[Any]]:
    """The saved states of the optimizers and the schedulers, with today's settings in them.

    `origins` has, for each saved group, the number of the recipe's group that it stems from.
    """
    then = state["settings"]
    if then["optimizers"] != now["optimizers"]:
        raise _refusal(
            f"the optimizer changed from {_names(then['optimizers'])} to {_names(now['optimizers'])}"
        )
    if now["schedulers"] and then["schedulers"] != now["schedulers"]:
        raise _refusal(
            f"lr_scheduler changed from {_names(then['schedulers'])} to {_names(now['schedulers'])}"
        )
    _report("", _changes(then["recipe"], now["recipe"]), then["recipe"])
    unscheduled = (then["scheduled"] and not now["scheduled"]) or then["schedulers"] != now["schedulers"]
    if unscheduled:
        log.warning("the learning rate's schedule was removed or replaced since the checkpoint")

    optimizers = []
    for saved, old, new, numbers in zip(
        state["optimizers"], then["groups"], now["groups"], origins, strict=True
    ):
        groups = [dict(group) for group in saved["param_groups"]]
        for group, number in zip(groups, numbers, strict=False):
            if number is None or number >= len(old):
                continue
            before, after = old[number], new[number]
            changes = _changes(before, after)
            if now["schedulers"] and (rates := sorted(_RATES & changes.keys())):
                raise _refusal(
                    f"the learning rate ({rates[0]}) changed from {before[rates[0]]} to {after[rates[0]]}, "
                    "which a torch scheduler cannot take up half-way (a `schedule` can)"
                )
            _report("the optimizer's ", {k: v for k, v in changes.items() if k != "initial_lr"}, before)
            if unscheduled or "lr" in changes:
                changes |= {"lr": after["lr"], "initial_lr": after["lr"]}
            for key, value in changes.items():
                group[key] = group[key].new_tensor(value) if isinstance(group.get(key), Tensor) else value
        optimizers.append(saved | {"param_groups": groups})

    schedulers = []
    for saved, before, after in zip(
        state["schedulers"], then["scheduler_options"], now["scheduler_options"], strict=False
    ):
        changes = _changes(before, after)
        if "_schedulers" in changes:
            raise _refusal("the parts of the chained lr_scheduler changed")
        _report("lr_scheduler's ", changes, before)
        schedulers.append(saved | changes)
    return optimizers, schedulers


def _changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in after.items() if key in before and before[key] != value}


def _report(owner: str, changes: dict[str, Any], before: dict[str, Any]) -> None:
    for key, value in changes.items():
        log.warning("%s%s changed from %r to %r; going on with the new value", owner, key, before[key], value)


def _names(names: list[str]) -> str:
    return ", ".join(names) or "none"


def _refusal(problem: str) -> EngineError:
    return EngineError(
        f"cannot resume: {problem}. Change it back, or start a new run from these weights with load_weights"
    )
