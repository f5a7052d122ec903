"""Saving and loading the optimizers and their schedulers, whose settings may have changed in between."""

from __future__ import annotations

import copy
import functools
import logging
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from .._api.run import Run
from .._base.containers import as_plain, map_tensors
from .._base.shards import is_sharded, sharded_like
from .._optim.build import add_missing_state, initial_settings
from .._optim.gradients import parameters_of
from .._optim.replay import has_new_function, replay, steps_taken
from .._optim.schedule import Schedule
from .._optim.schedulers import is_plateau
from .changes import changes, follow_options, refusal, report, set_options
from .matching import regrouped
from .structure import Plan, Structure

log = logging.getLogger("hookloop")


class Resumed(NamedTuple):
    """What one optimizer is to be loaded with."""

    state: dict[str, Any]
    origins: list[int | None]
    """For each group, the number of the recipe's group that it stems from, if it does."""
    old_rates: list[Any]
    has_new_rate: bool
    has_new_switch: bool
    """Whether an option has been turned on, which may need state that the checkpoint lacks."""


class OptimizerStates:
    """The optimizers and their schedulers, with the settings that they started from."""

    def __init__(self, run: Run, schedule: Schedule, structure: Structure, takes_turns: bool) -> None:
        self._run, self._schedule, self._structure, self._takes_turns = run, schedule, structure, takes_turns
        self._settings = initial_settings(run, schedule.schedulers)

    def state_dict(self) -> dict[str, Any]:
        names: dict[Tensor, str] = {each: name for name, each in self._structure.parameters().items()}
        states, idle = [], []
        for optimizer in self._run.optimizers:
            # Torch keeps the state of a parameter that has left its groups, and then fails to save it.
            held = set(parameters_of([optimizer]))
            gone = [key for key in optimizer.state if isinstance(key, Tensor) and key not in held]
            left = {key: optimizer.state.pop(key) for key in gone}
            try:
                states.append(optimizer.state_dict())
            finally:
                optimizer.state.update(left)
            idle.append({names[key]: state for key, state in left.items() if key in names})
        return {
            "optimizers": [each | {"param_groups": as_plain(each["param_groups"])} for each in states],
            "optimizer_names": list(self._run.optimizer_names),
            "parameter_names": self._structure.groups(),
            "idle_optimizer_state": idle,
            "schedulers": as_plain([scheduler.state_dict() for scheduler in self._schedule.schedulers]),
            "settings": self._settings,
        }

    def prepare(self, state: dict[str, Any], plan: Plan) -> list[Resumed]:
        """What to load, with today's settings in it. It changes nothing, and refuses the impossible."""
        then, now = state["settings"], self._settings
        if then["optimizers"] != now["optimizers"]:
            raise refusal(
                f"the optimizer changed from {_names(then['optimizers'])} to {_names(now['optimizers'])}"
            )
        if self._takes_turns and now["schedulers"] and not state["schedulers"]:
            raise refusal("lr_scheduler is new, and the checkpoint does not say how many turns it has missed")
        resumed = [self._prepare(state, plan, number) for number in range(len(self._run.optimizers))]
        report("", then["recipe"], now["recipe"])
        if (old := _kind_of_schedule(then)) != (new := _kind_of_schedule(now)):
            log.warning("the learning rate's schedule changed from %s to %s", old, new)
        return resumed

    def _prepare(self, state: dict[str, Any], plan: Plan, number: int) -> Resumed:
        then, now, schedulers = state["settings"], self._settings, self._schedule.schedulers
        names = state["parameter_names"] and state["parameter_names"][number]
        if names and names != plan.groups[number] and isinstance(self._run.optimizers[number], LBFGS):
            raise refusal("LBFGS keeps one state for all its parameters, and their order has changed")
        saved, sources = regrouped(state["optimizers"][number], names, plan.groups[number])
        groups, origins = (
            [dict(group) for group in saved["param_groups"]],
            self._structure.origins(plan)[number],
        )
        # Where training has changed the groups, a saved group's place says nothing of where it came from.
        is_regrouped = state["structure"]["groups"][number] or state["structure"]["group_counts"][number]
        old_rates, has_new_rate, has_new_switch = [group.get("lr") for group in groups], False, False
        for group, old, new in zip(groups, origins if is_regrouped else sources, origins, strict=True):
            if new is not None and old is not None and old < len(then["groups"][number]):
                before, after = then["groups"][number][old], now["groups"][number][new]
                has_new_switch |= any(not before[key] for key in changes(before, after))
                has_new_rate |= follow_options(
                    group,
                    before,
                    after,
                    is_plateau=bool(schedulers) and is_plateau(schedulers[number]),
                    is_reset=_kind_of_schedule(then) != _kind_of_schedule(now),
                )
        return Resumed(saved | {"param_groups": groups}, origins, old_rates, has_new_rate, has_new_switch)

    def load_state_dict(self, state: dict[str, Any], resumed: list[Resumed]) -> None:
        for optimizer, each, idle in zip(
            self._run.optimizers, resumed, state["idle_optimizer_state"], strict=True
        ):
            held = parameters_of([optimizer])
            optimizer.load_state_dict(
                _divided(each.state, held) if any(map(is_sharded, held)) else each.state
            )
            self._load_idle(optimizer, idle)
            if each.has_new_switch:
                add_missing_state(optimizer)
        for number, scheduler in enumerate(self._schedule.schedulers):
            self._load_scheduler(scheduler, state, number, resumed[number])

    def _load_idle(self, optimizer: Optimizer, idle: dict[str, Any]) -> None:
        """Load the state of parameters that have left the optimizer's groups, and may come back."""
        parameters, device = self._structure.parameters(), self._run.device
        counts_on_device = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
        for name, saved in idle.items():
            optimizer.state[parameters[name]] = map_tensors(
                lambda each: each.to(device),
                _like(parameters[name], saved),
                keep=() if counts_on_device else ("step",),
            )

    def _load_scheduler(self, scheduler: Any, state: dict[str, Any], number: int, resumed: Resumed) -> None:
        """Load its state if nothing has changed, and otherwise put it where a fresh run's would be."""
        then, now = state["settings"], self._settings
        initial = copy.deepcopy(now["scheduler_options"][number])
        if then["schedulers"] == now["schedulers"]:
            before = then["scheduler_options"][number]
            options = {key: value for key, value in initial.items() if key[0] != "_" and key != "base_lrs"}
            report("lr_scheduler's ", before, options)
            if is_plateau(scheduler):
                self._load_plateau(
                    scheduler, state["schedulers"][number] | changes(before, initial), then, initial
                )
                return
            if not resumed.has_new_rate and not changes(before, initial):
                scheduler.load_state_dict(state["schedulers"][number])
                if not has_new_function(scheduler, initial):
                    return
        scheduler.load_state_dict(initial)
        for group, origin in zip(scheduler.optimizer.param_groups, resumed.origins, strict=True):
            if origin is not None:
                options = now["groups"][number][origin]
                set_options(
                    group, {key: options[key] for key in ("lr", "momentum", "betas") if key in options}
                )
        updates = state["position"]["scheduled_updates"]
        if self._takes_turns:  # each scheduler has stepped at its own optimizer's turns
            updates = steps_taken(state["schedulers"][number], updates)
        replay(scheduler, updates, state["counters"]["epoch"] - (state["position"]["epoch"] != "done"))

    def _load_plateau(
        self, scheduler: Any, saved: dict[str, Any], then: dict[str, Any], initial: dict[str, Any]
    ) -> None:
        if then["recipe"].get("monitor") != self._settings["recipe"]["monitor"]:
            # Another metric's best says nothing of this one.
            saved |= {key: initial[key] for key in ("best", "num_bad_epochs") if key in initial}
        scheduler.load_state_dict(saved)
        floors = zip(
            scheduler.optimizer.param_groups,
            saved.get("min_lrs", ()),
            initial.get("_last_lr", ()),
            strict=False,
        )
        for group, floor, first in floors:
            if group["lr"] < min(floor, first):
                set_options(group, {"lr": min(floor, first)})

    def report_new_rates(self, state: dict[str, Any], resumed: list[Resumed]) -> None:
        """Log how changed settings have moved the rates. The run's counters have been loaded."""
        is_changed = any(each.has_new_rate for each in resumed)
        is_changed |= bool(changes(state["settings"]["recipe"], self._settings["recipe"]))
        # Within an epoch a `schedule` gives the saved rate again, unless its code has been edited.
        if self._run.recipe.schedule and (is_changed or state["position"]["epoch"] == "open"):
            with suppress(Exception):  # the loop makes the same call, and raises then
                self._schedule.advance()
        rates = [
            (float(old), float(group["lr"]))
            for optimizer, each in zip(self._run.optimizers, resumed, strict=True)
            for old, group in zip(each.old_rates, optimizer.param_groups, strict=False)
            if old is not None
        ]
        for old, new in dict.fromkeys(rates):
            if old != new:
                log.warning("the learning rate was %.6g at the checkpoint, and is now %.6g", old, new)


def _kind_of_schedule(settings: dict[str, Any]) -> str:
    return "a function" if settings["scheduled"] else _names(settings["schedulers"])


def _names(names: list[str]) -> str:
    return ", ".join(names) or "none"


def _divided(saved: dict[str, Any], parameters: list[Any]) -> dict[Any, Any]:
    """An optimizer's state, in shards where its parameters are. An unsharded run may have saved it."""
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    owners = dict(zip(numbers, parameters, strict=False))
    return saved | {"state": {key: _like(owners.get(key), state) for key, state in saved["state"].items()}}


def _like(parameter: Any, state: Any) -> Any:
    return map_tensors(functools.partial(sharded_like, parameter), state) if is_sharded(parameter) else state
