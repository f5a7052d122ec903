"""Matching saved optimizer state with today's optimizers by name, whatever their order is now."""

from __future__ import annotations

from collections import Counter
from typing import Any

from .._base.containers import listing
from .._base.errors import EngineError

Groups = list[list[str | int]]
"""One optimizer's groups, each as its parameters' names. A number is a parameter outside the model."""

_BY_OPTIMIZER = ("optimizers", "schedulers", "idle_optimizer_state", "optimizer_names", "parameter_names")
_SETTINGS_BY_OPTIMIZER = ("optimizers", "groups", "schedulers", "scheduler_options")


def in_present_order(state: dict[str, Any], names: list[str], present: list[Groups]) -> dict[str, Any]:
    """The checkpoint as it would be if the recipe had always listed its optimizers as it does now."""
    saved: list[Groups] | None = state["parameter_names"]
    if saved is None or len(saved) != len(present):
        return state
    if names and sorted(names) == sorted(state["optimizer_names"]):
        order = [state["optimizer_names"].index(name) for name in names]
    else:
        members = [[name for name in _members(each) if isinstance(name, str)] for each in saved]
        order = [_most_alike(_members(each), members, place) for place, each in enumerate(present)]
    if order == sorted(order) or len(set(order)) < len(order):
        return state

    def reordered(holder: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
        return holder | {key: [holder[key][place] for place in order] for key in keys if holder[key]}

    state = reordered(state, _BY_OPTIMIZER)
    state["structure"] = reordered(state["structure"], ("groups", "group_counts"))
    state["settings"] = reordered(state["settings"], _SETTINGS_BY_OPTIMIZER)
    return _renumbered(state)


def _renumbered(state: dict[str, Any]) -> dict[str, Any]:
    """Parameters outside the model are numbered in the optimizers' order, so their numbers follow it."""
    held = [each for groups in state["parameter_names"] for each in _members(groups) if isinstance(each, int)]
    order = list(dict.fromkeys([*held, *range(len(state["extra_parameters"]))]))

    def renumber(group: list[str | int]) -> list[str | int]:
        return [order.index(each) if isinstance(each, int) else each for each in group]

    changed = [{n: renumber(group) for n, group in each.items()} for each in state["structure"]["groups"]]
    extras = ("extra_parameters", "scored_extra_parameters")
    return state | {
        "parameter_names": [list(map(renumber, groups)) for groups in state["parameter_names"]],
        "structure": state["structure"] | {"groups": changed},
        **{key: [state[key][place] for place in order] for key in extras if state[key]},
    }


def regrouped(saved: dict[str, Any], then: Groups | None, now: Groups) -> tuple[dict[str, Any], list[int]]:
    """One optimizer's state dict for the groups `now`, and the saved group whose options each one takes.

    `then` has the saved groups' parameters. Without it, as in older formats, they go by position.
    """
    groups = saved["param_groups"]
    if then is None or then == now:
        if (before := [len(group["params"]) for group in groups]) != (after := list(map(len, now))):
            raise EngineError(
                f"cannot resume: the optimizer's groups had {before} parameters, and now have {after}"
            )
        return saved, list(range(len(groups)))
    old, new = Counter(_members(then)), Counter(_members(now))
    if old != new:
        gained, lost = (listing(list(each), most=5) for each in (new - old, old - new))
        raise EngineError(
            f"cannot resume: since the checkpoint, an optimizer has gained the parameters {gained} and lost "
            f"{lost}. Change it back, or start a new run from these weights with load_weights. "
            "To train a part for only some of the time, leave it in the optimizer and use the plugin freeze"
        )
    keys = dict(zip(_members(then), (key for group in groups for key in group["params"]), strict=True))
    sources = [_most_alike(group, then, place) for place, group in enumerate(now)]
    groups = [
        groups[n] | {"params": [keys[name] for name in group]} for n, group in zip(sources, now, strict=True)
    ]
    for group in groups:
        group.pop("param_names", None)  # torch then keeps the optimizer's own
    return saved | {"param_groups": groups}, sources


def _members(groups: Groups) -> list[str | int]:
    return [name for group in groups for name in group]


def _most_alike(names: list[str | int], candidates: list[Any], place: int) -> int:
    """The candidate that shares the most names. Of equals, the one that is in the same place."""
    wanted = set(names)
    return max(range(len(candidates)), key=lambda n: (len(wanted.intersection(candidates[n])), n == place))
