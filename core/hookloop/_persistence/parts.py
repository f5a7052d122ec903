"""The smaller parts of a checkpoint: the plugins' states, the counters and the loop's position."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from .._api.run import Run
from .._api.run_state import Counters
from .._base.containers import as_plain
from .._base.errors import EngineError
from .._loop.seams import Stateful

log = logging.getLogger("hookloop")


class PluginStates:
    """Each plugin's state, under its name."""

    def __init__(self, plugins: dict[str, Any], without: Collection[str]) -> None:
        self._plugins = {name: plugin for name, plugin in plugins.items() if hasattr(plugin, "state_dict")}
        self._without = without
        self.swapping = [name for name, plugin in plugins.items() if hasattr(plugin, "eval_ctx")]
        """The plugins that may put other weights into the model for evaluation."""

    def state_dict(self) -> dict[str, Any]:
        states = {name: plugin.state_dict() for name, plugin in self._plugins.items()}
        return {
            "plugins": {name: state for name, state in states.items() if not _is_empty(state)},
            "empty_plugins": {name: state for name, state in states.items() if _is_empty(state)},
        }

    def require_all(self, state: dict[str, Any]) -> None:
        """Refuse to lose a plugin's saved state, unless the caller has asked for that."""
        if missing := sorted(state["plugins"].keys() - {*self._plugins, *self._without}):
            raise EngineError(
                f"the checkpoint has the state of plugin {missing[0]!r}, which this run lacks; add it, "
                f"or drop its state with --no-plugin {missing[0]} (for an Engine, without=[{missing[0]!r}])"
            )

    def without_trackers(self, state: dict[str, Any]) -> dict[str, Any]:
        """The checkpoint for a new run, which must not write into the old one's W&B or MLflow run."""
        trackers = {name for name, plugin in self._plugins.items() if getattr(plugin, "tracker", False)}
        kept = {name: own for name, own in state["plugins"].items() if name not in trackers}
        return state | {"plugins": kept}

    def load_early(self, state: dict[str, Any]) -> None:
        """Load before the weights, so that plugins rebuild their modules. Errors wait for the second load."""
        for name, plugin in self._plugins.items():
            if name in state["plugins"]:
                with suppress(Exception):
                    plugin.load_state_dict(state["plugins"][name])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        empty = state["empty_plugins"]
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
    """Load an empty state into a plugin that has state now, which new options may have given it."""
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
        if self._has_progress():  # if nothing updates it, it has to stay None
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
