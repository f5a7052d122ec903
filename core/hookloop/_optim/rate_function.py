"""The recipe's `schedule`: the learning rate as a function of progress."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._api.run import Run, Step
from .._base.errors import EngineError, suggest
from .schedule import Schedule, require_rate_in_range

_INPUTS = ("learning_rate", "epoch", "epoch_continuous", "global_train_step", "updates")


class RateFunction(Schedule):
    def __init__(
        self, run: Run, function: Callable[..., float], history: Callable[[], list[dict[str, Any]]]
    ) -> None:
        super().__init__(run)
        self._function, self._history = function, history
        self._named, self._inputs = _inputs(function)
        self._counters: tuple[Any, ...] = ()
        self._served: dict[int, dict[str, Any]] = {}
        """The groups, by their `id`, that have the rate which belongs to `_counters`."""
        for optimizer in run.optimizers:
            for group in optimizer.param_groups:
                group.setdefault("initial_lr", float(group["lr"]))

    def require_progress(self) -> None:
        self.has_progress |= self._run.epoch_continuous is not None
        if not self.has_progress and "epoch_continuous" in self._named:
            raise EngineError(
                "the schedule names epoch_continuous, which no plugin provides; "
                'add "progress" to the recipe\'s plugins (the package is hookloop-progress)'
            )

    def start_epoch(self) -> None:
        super().start_epoch()
        self._move_to(float(self._run.epoch - 1))

    def before_update(self, step: Step, optimizer: Optimizer) -> None:
        if not self.has_progress:  # a plugin may only provide it from `pre_step` on
            self.require_progress()
        self._serve_groups()  # one may have been added since
        super().before_update(step, optimizer)

    def advance(self) -> None:
        self._move_to(self._run.epoch_continuous)

    def _move_to(self, epoch_continuous: float | None) -> None:
        run = self._run
        self._counters, self._served = (run.epoch, epoch_continuous, run.global_train_step, run.updates), {}
        self._serve_groups()

    def _serve_groups(self) -> None:
        for optimizer in self._run.optimizers:
            for group in optimizer.param_groups:
                if id(group) not in self._served:
                    self._served[id(group)] = group
                    self._set_rate(group)

    def _set_rate(self, group: dict[str, Any]) -> None:
        if "initial_lr" not in group:
            group["initial_lr"] = float(group["lr"])
        values = (group["initial_lr"], *self._counters)
        rate = self._function(**{name: values[place] for name, place in self._inputs})
        if not isinstance(rate, float | Real | Tensor) or not 0 <= rate < math.inf:
            raise EngineError(f"the schedule must return a finite rate of 0 or more, not {rate!r}")
        require_rate_in_range(rate)
        if isinstance(group["lr"], Tensor):  # a compiled or captured optimizer holds on to it
            group["lr"].fill_(rate)
        else:
            group["lr"] = float(rate)


def _inputs(function: Any) -> tuple[set[str], list[tuple[str, int]]]:
    """The arguments that a schedule names, and those it gets with their places in `_INPUTS`."""
    arguments = inspect.signature(function).parameters.values()
    for argument in arguments:
        optional = argument.default is not argument.empty or argument.kind in (
            argument.VAR_POSITIONAL,
            argument.VAR_KEYWORD,
        )
        if not optional and (argument.name not in _INPUTS or argument.kind is argument.POSITIONAL_ONLY):
            raise EngineError(
                f"the schedule's argument {argument.name!r} is not a keyword that it can get"
                + suggest(argument.name, _INPUTS)
            )
    named = {argument.name for argument in arguments}
    takes_all = any(argument.kind is argument.VAR_KEYWORD for argument in arguments)
    return named, [(name, place) for place, name in enumerate(_INPUTS) if takes_all or name in named]
