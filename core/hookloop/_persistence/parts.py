"""Saving and loading what other people's classes hold: optimizers, schedulers and plugins."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from torch import Tensor

from .._api.run import Run
from .._api.run_state import Counters
from .._base.containers import as_plain, map_tensors
from .._base.errors import EngineError
from .._base.shards import is_sharded, sharded_like
from .._loop.seams import Stateful
from .._optim.gradients import parameters_of
from .settings import reconcile
from .structure import Plan, Structure

log = logging.getLogger("hookloop")


class OptimizerStates:
    """The optimizers and their schedulers, with the settings that they started from."""

    def __init__(
        self, run: Run, schedulers: list[Any], settings: dict[str, Any], structure: Structure
    ) -> None:
        self._run, self._schedulers = run, schedulers
        self._settings, self._structure = settings, structure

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
            "idle_optimizer_state": idle,
            "schedulers": as_plain([scheduler.state_dict() for scheduler in self._schedulers]),
            "settings": self._settings,
        }

    def reconciled(self, state: dict[str, Any], plan: Plan) -> dict[str, Any]:
        """What to load, with today's settings in it. Refuses what cannot be taken up."""
        optimizers, schedulers = reconcile(state, self._settings, self._structure.origins(plan))
        then = [[len(group["params"]) for group in each["param_groups"]] for each in optimizers]
        now = [list(map(len, groups)) for groups in plan.groups]
        if then != now:
            raise EngineError(
                f"cannot resume: the optimizers' groups had {then} parameters, and now have {now}"
            )
        return state | {"optimizers": optimizers, "schedulers": schedulers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, saved in zip(self._run.optimizers, state["optimizers"], strict=True):
            held = parameters_of([optimizer])
            optimizer.load_state_dict(_divided(saved, held) if any(map(is_sharded, held)) else saved)
        parameters, device = self._structure.parameters(), self._run.device
        for optimizer, idle in zip(self._run.optimizers, state.get("idle_optimizer_state", ()), strict=False):
            fused = optimizer.defaults.get("fused") or optimizer.defaults.get("capturable")
            for name, saved in idle.items():  # only those two kinds count their steps on the device
                optimizer.state[parameters[name]] = map_tensors(
                    lambda each: each.to(device),
                    _like(parameters[name], saved),
                    keep=() if fused else ("step",),
                )
        for scheduler, saved in zip(self._schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict(saved)


def _divided(saved: dict[str, Any], parameters: list[Any]) -> dict[Any, Any]:
    """An optimizer's state, in shards where its parameters are. Another kind of run may have saved it."""
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    owners = dict(zip(numbers, parameters, strict=False))
    return saved | {"state": {key: _like(owners.get(key), state) for key, state in saved["state"].items()}}


def _like(parameter: Any, state: Any) -> Any:
    return map_tensors(functools.partial(sharded_like, parameter), state) if is_sharded(parameter) else state


class PluginStates:
    """Each plugin's state, under its name."""

    def __init__(self, plugins: dict[str, Any], without: Collection[str]) -> None:
        self._plugins = {name: plugin for name, plugin in plugins.items() if hasattr(plugin, "state_dict")}
        self._without = without

    def state_dict(self) -> dict[str, Any]:
        states = {name: plugin.state_dict() for name, plugin in self._plugins.items()}
        return {
            "plugins": {name: state for name, state in states.items() if not _is_empty(state)},
            "empty_plugins": {name: state for name, state in states.items() if _is_empty(state)},
        }

    def require_all(self, state: dict[str, Any]) -> None:
        if missing := sorted(state["plugins"].keys() - {*self._plugins, *self._without}):
            raise EngineError(
                f"the checkpoint has the state of plugin {missing[0]!r}, which this run lacks; add it, "
                f"or drop its state with --no-plugin {missing[0]} (for an Engine, without=[{missing[0]!r}])"
            )

    def load_early(self, state: dict[str, Any]) -> None:
        """Let plugins change the model as they had. One that needs another's change fails only later."""
        for name, plugin in self._plugins.items():
            if name in state["plugins"]:
                with suppress(Exception):
                    plugin.load_state_dict(state["plugins"][name])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        empty = state.get("empty_plugins", {})
        for name, plugin in self._plugins.items():
            try:
                if name in state["plugins"]:
                    plugin.load_state_dict(state["plugins"][name])
                elif name in empty and not _is_empty(plugin.state_dict()):
                    _load_empty(plugin, empty[name])
            except Exception as error:
                error.add_note(f"While plugin {name!r} loaded its saved state.")
                raise


def _is_empty(state: Any) -> bool:
    return state is None or (isinstance(state, dict) and not state)


def _load_empty(plugin: Any, state: Any) -> None:
    """Other options may have given state to a plugin that had none, and that does not expect this."""
    try:
        plugin.load_state_dict(state)
    except (KeyError, TypeError):
        log.warning("plugin %r cannot load the empty state that it saved, and keeps its own", plugin.name)


class CounterStates:
    """The run's counters."""

    _NAMES = ("epoch", "global_train_step", "updates", "skipped")

    def __init__(self, run: Run, counters: Counters, has_progress: Callable[[], bool]) -> None:
        self._run, self._counters, self._has_progress = run, counters, has_progress

    def state_dict(self) -> Any:
        return as_plain({name: getattr(self._run, name) for name in (*self._NAMES, "epoch_continuous")})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._NAMES:
            setattr(self._counters, name, state[name])
        if self._has_progress():  # or it would stand still for ever
            self._run.epoch_continuous = state["epoch_continuous"]


class LoopStates:
    """The states of the loop's parts, which share one dict of the checkpoint."""

    def __init__(self, parts: list[Stateful]) -> None:
        self._parts = parts

    def state_dict(self) -> dict[str, Any]:
        return {key: value for part in self._parts for key, value in part.state_dict().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for part in self._parts:
            part.load_state_dict(state)
