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

_COUNTERS = ("learning_rate", "epoch", "epoch_continuous", "global_train_step", "updates")
_ON_REQUEST = ("fraction", "history")  # these go only to a parameter of that name with no default
_ADD_PROGRESS = 'add "progress" to the recipe\'s plugins (the package is hookloop-progress)'


class RateFunction(Schedule):
    """Sets each parameter group's rate to what the recipe's `schedule` returns for it."""

    def __init__(
        self, run: Run, function: Callable[..., float], history: Callable[[], list[dict[str, Any]]]
    ) -> None:
        super().__init__(run)
        self._function, self._history = function, history
        self._named, self._keywords = _keywords(function)
        self._inputs: dict[str, Any] = {}
        """The schedule's arguments for the next update."""
        self._served: dict[int, dict[str, Any]] = {}
        """The groups, by their `id`, whose rate has been computed from `_inputs`."""
        for optimizer in run.optimizers:
            for group in optimizer.param_groups:
                group.setdefault("initial_lr", float(group["lr"]))

    def require_progress(self) -> None:
        self.has_progress |= self._run.epoch_continuous is not None
        if not self.has_progress and "epoch_continuous" in self._named:
            raise EngineError(
                f"the schedule names epoch_continuous, which no plugin provides; {_ADD_PROGRESS}"
            )
        if not self.has_progress and "fraction" in self._keywords and self._run.epochs:
            raise EngineError(
                f"the schedule's fraction needs to know how far an epoch has got; {_ADD_PROGRESS}, "
                "or end the run by max_updates alone"
            )

    def start_epoch(self) -> None:
        super().start_epoch()
        self._move_to(float(self._run.epoch - 1))

    def before_update(self, step: Step, optimizer: Optimizer) -> None:
        if not self.has_progress:  # a plugin may only provide it from `pre_step` on
            self.require_progress()
        self._serve_groups()  # one may have been added since
        if "fraction" in self._keywords and not self._run.updates:
            self._before_first_update(optimizer)
        super().before_update(step, optimizer)

    def _before_first_update(self, optimizer: Optimizer) -> None:
        """Refuse data of unknown length, and keep a warm-up from wasting a run's only update."""
        run = self._run
        after = run.gather(self._fraction(run.updates + 1, run.epoch_continuous))  # ranks may differ here
        if max(after) == 1 and not any(group["lr"] for group in optimizer.param_groups):
            self._inputs["fraction"], self._served = 0.5, {}
            self._serve_groups()

    def _fraction(self, updates: int, epoch_continuous: float | None) -> float:
        epochs, max_updates = self._run.epochs, self._run.recipe.max_updates
        share = updates / max_updates if max_updates else 0.0
        if epochs:
            if epoch_continuous is None:
                self.require_progress()
                raise EngineError(
                    "the schedule's fraction needs the length of the training data, which is unknown; give "
                    "it a __len__, put seq_idx and num_seqs in its batches, or set only max_updates"
                )
            share = max(share, epoch_continuous / epochs)
        return min(share, 1.0)

    def advance(self) -> None:
        self._move_to(self._run.epoch_continuous)

    def _move_to(self, epoch_continuous: float | None) -> None:
        run = self._run
        self._served = {}
        self._inputs = {
            "epoch": run.epoch,
            "epoch_continuous": epoch_continuous,
            "global_train_step": run.global_train_step,
            "updates": run.updates,
        }
        if "fraction" in self._keywords:
            self._inputs["fraction"] = self._fraction(run.updates, epoch_continuous)
        if "history" in self._keywords:
            self._inputs["history"] = [dict(record) for record in self._history()]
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
        self._inputs["learning_rate"] = group["initial_lr"]
        rate = self._function(**{name: self._inputs[name] for name in self._keywords})
        if not isinstance(rate, float | Real | Tensor) or not 0 <= rate < math.inf:
            raise EngineError(f"the schedule must return a finite rate of 0 or more, not {rate!r}")
        require_rate_in_range(rate)
        if isinstance(group["lr"], Tensor):  # a compiled or captured optimizer holds on to it
            group["lr"].fill_(rate)
        else:
            group["lr"] = float(rate)


def _keywords(function: Any) -> tuple[set[str], list[str]]:
    """The names of a schedule's parameters, and the keywords that it is called with."""
    parameters = inspect.signature(function).parameters.values()
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    required = [each for each in parameters if each.default is each.empty and each.kind not in variadic]
    for each in required:
        if each.name not in _COUNTERS + _ON_REQUEST or each.kind is each.POSITIONAL_ONLY:
            raise EngineError(
                f"the schedule's argument {each.name!r} is not a keyword that it can get"
                + suggest(each.name, _COUNTERS + _ON_REQUEST)
            )
    named = {each.name for each in parameters}
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
    keywords = [name for name in _COUNTERS if takes_all or name in named]
    return named, keywords + [each.name for each in required if each.name in _ON_REQUEST]
