"""Settings that have changed since a checkpoint: each takes effect or is refused, and none is ignored."""

from __future__ import annotations

import logging
from typing import Any

from torch import Tensor

from .._base.errors import EngineError

log = logging.getLogger("hookloop")


def changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """The new values of the keys that both have."""
    return {key: value for key, value in after.items() if key in before and before[key] != value}


def report(owner: str, before: dict[str, Any], after: dict[str, Any]) -> None:
    for key, value in changes(before, after).items():
        log.warning("%s%s changed from %r to %r; going on with the new value", owner, key, before[key], value)


def refusal(problem: str) -> EngineError:
    return EngineError(
        f"cannot resume: {problem}. Change it back, or start a new run from these weights with load_weights"
    )


def base_rate(options: dict[str, Any]) -> Any:
    """The rate that the recipe has given a group, before any schedule has scaled it."""
    return options.get("initial_lr", options.get("lr"))


def set_options(group: dict[str, Any], options: dict[str, Any]) -> None:
    """Set options of a parameter group. One that is a tensor stays a tensor."""
    for key, value in options.items():
        group[key] = group[key].new_tensor(value) if isinstance(group.get(key), Tensor) else value


def follow_options(
    group: dict[str, Any], before: dict[str, Any], after: dict[str, Any], *, is_plateau: bool, is_reset: bool
) -> bool:
    """Bring a saved group up to the recipe's options, which were `before` and are `after`.

    With `is_reset`, the schedule is of another kind now, and the rate starts from the recipe's.
    Returns whether the rate has to be worked out anew.
    """
    rates = ("lr", "initial_lr")
    old, new = (
        {k: v for k, v in each.items() if k not in rates} | {"lr": base_rate(each)}
        for each in (before, after)
    )
    report("the optimizer's ", old, new)
    changed = changes(old, new)
    if is_plateau and not is_reset and "lr" in changed and old["lr"]:  # it keeps its reductions so far
        changed["lr"] *= float(group["lr"]) / old["lr"]
        changed |= {"initial_lr": new["lr"]} if "initial_lr" in group else {}
    elif is_reset or "lr" in changed:
        changed = {key: value for key, value in after.items() if key not in group} | changed
        changed |= {"lr": after.get("lr"), "initial_lr": new["lr"]}
    set_options(group, changed)
    return any(key.endswith(("lr", "_momentum")) for key in changed)
