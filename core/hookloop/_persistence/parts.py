"""Saving and loading what other people's classes hold: optimizers, schedulers and plugins."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from .._api.run import Run
from .._base.errors import EngineError
from .._base.weights_only import as_plain
from .settings import reconcile
from .structure import Structure


class OptimizerStates:
    """The optimizers and their schedulers, with the settings that they started from."""

    def __init__(
        self, run: Run, schedulers: list[Any], settings: dict[str, Any], structure: Structure
    ) -> None:
        self._optimizers, self._schedulers = run.optimizers, schedulers
        self._settings, self._structure = settings, structure

    def state_dict(self) -> dict[str, Any]:
        states = [optimizer.state_dict() for optimizer in self._optimizers]
        return {
            "optimizers": [each | {"param_groups": as_plain(each["param_groups"])} for each in states],
            "schedulers": as_plain([scheduler.state_dict() for scheduler in self._schedulers]),
            "settings": self._settings,
        }

    def reconciled(self, state: dict[str, Any]) -> dict[str, Any]:
        """What to load, with today's settings in it. Refuses what cannot be taken up."""
        optimizers, schedulers = reconcile(state, self._settings)
        then = [[len(group["params"]) for group in each["param_groups"]] for each in optimizers]
        now = [[len(group["params"]) for group in each.param_groups] for each in self._optimizers]
        for sizes, groups in zip(now, self._structure.lacking_groups(state["structure"]), strict=True):
            sizes += map(len, groups)
        if then != now:
            raise EngineError(
                f"cannot resume: the optimizers' groups had {then} parameters, and now have {now}"
            )
        return {"optimizers": optimizers, "schedulers": schedulers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        for scheduler, saved in zip(self._schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict(saved)


class PluginStates:
    """Each plugin's state, under its name."""

    def __init__(self, plugins: dict[str, Any], without: Collection[str]) -> None:
        self._plugins = {name: plugin for name, plugin in plugins.items() if hasattr(plugin, "state_dict")}
        self._without = without

    def state_dict(self) -> dict[str, Any]:
        states = {name: plugin.state_dict() for name, plugin in self._plugins.items()}
        return {name: state for name, state in states.items() if not _is_empty(state)}

    def require_all(self, state: dict[str, Any]) -> None:
        if missing := sorted(state.keys() - {*self._plugins, *self._without}):
            raise EngineError(
                f"the checkpoint has the state of plugin {missing[0]!r}, which this run lacks; add it, "
                f"or drop its state with --no-plugin {missing[0]} (for an Engine, without=[{missing[0]!r}])"
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, plugin in self._plugins.items():
            if name in state:
                try:
                    plugin.load_state_dict(state[name])
                except Exception as error:
                    error.add_note(f"While plugin {name!r} loaded its saved state.")
                    raise


def _is_empty(state: Any) -> bool:
    return state is None or (isinstance(state, dict) and not state)


class Counters:
    """The run's own counters."""

    _NAMES = ("epoch", "global_train_step", "updates", "skipped", "epoch_continuous")

    def __init__(self, run: Run, has_progress: Callable[[], bool]) -> None:
        self._run, self._has_progress = run, has_progress

    def state_dict(self) -> Any:
        return as_plain({name: getattr(self._run, name) for name in self._NAMES})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._NAMES:
            if name != "epoch_continuous" or self._has_progress():  # or it would stand still for ever
                setattr(self._run, name, state[name])
