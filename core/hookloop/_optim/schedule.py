"""The learning rate: a function of progress, or torch's schedulers."""

from __future__ import annotations

import inspect
import math
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from .._api.recipe import require_arguments
from .._api.run import Run, Step
from .._base.errors import EngineError, suggest
from .._base.torch_private import mark_stepped

_INPUTS = ("learning_rate", "epoch", "epoch_continuous", "global_train_step", "updates")


class Schedule:
    """Keeps the optimizers' rates in step with a run's counters."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._function = run.recipe.schedule
        self._named, self._inputs = _inputs(self._function)
        self.has_progress = run.epoch_continuous is not None
        self.schedulers = [
            _scheduler(run, optimizer) for optimizer in run.optimizers if run.recipe.lr_scheduler
        ]
        self._groups: list[int] = []
        self._counters: tuple[Any, ...] = ()
        """What the function was last given, and `_groups` for whom."""
        self._stepped = 0
        """The updates that the schedulers have seen."""
        if self._function:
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
        done = float(self._run.epoch - 1)
        if self.has_progress:
            self._run.epoch_continuous = done
        self._apply(done)

    def end_epoch(self, scores: dict[str, float]) -> None:
        for scheduler in filter(_is_told_the_time, self.schedulers):
            scheduler.step(self._run.epoch, scores.get(self._run.recipe.monitor or "dev/loss"))
        if self.has_progress:
            self._run.epoch_continuous = float(self._run.epoch)

    def advance(self) -> None:
        """Catch up with the run. A second call changes nothing, so a resume can make it."""
        if self._function:
            self._apply(self._run.epoch_continuous)
        elif self._stepped < self._run.updates:
            self._stepped = self._run.updates
            for scheduler in self.schedulers:
                _step(scheduler, self._run.updates)

    def after_turn(self, optimizer: Optimizer) -> None:
        """It has been applied. Its scheduler steps at once, as the same optimizer may have the next too."""
        self._stepped = self._run.updates + 1
        for scheduler in self.schedulers:
            if scheduler.optimizer is optimizer:
                _step(scheduler, self._stepped)

    def before_update(self, step: Step, optimizer: Optimizer) -> None:
        """Log the first group's rate. Some optimizers find their own, and have None."""
        if not self.has_progress and self._function:  # a plugin may only provide it from `pre_step` on
            self.require_progress()
        optimizers = self._run.optimizers
        if self._function and self._groups != [id(g) for each in optimizers for g in each.param_groups]:
            self._set_rates(done=self._groups)  # a group that was added since the last call
        if (groups := optimizer.param_groups) and (rate := groups[0].get("lr")) is not None:
            step.log("lr", rate)

    def evaluated(self, scores: dict[str, float]) -> None:
        losses = (key for key in ("dev/loss", *scores) if key in scores and key.endswith("/loss"))
        value = scores.get(self._run.recipe.monitor or next(losses, ""))
        for scheduler in self.schedulers:
            if isinstance(scheduler, ReduceLROnPlateau) and value is not None:
                scheduler.step(value)

    def state_dict(self) -> dict[str, Any]:
        return {"scheduled_updates": self._stepped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stepped = state["scheduled_updates"]

    def _apply(self, epoch_continuous: float | None) -> None:
        if not self._function:
            return
        run = self._run
        self._counters = (run.epoch, epoch_continuous, run.global_train_step, run.updates)
        self._set_rates(done=[])

    def _set_rates(self, done: list[int]) -> None:
        assert self._function
        self._groups = []
        for optimizer in self._run.optimizers:
            for group in optimizer.param_groups:
                self._groups.append(id(group))
                if id(group) in done and "initial_lr" in group:
                    continue
                values = (group.setdefault("initial_lr", float(group["lr"])), *self._counters)
                rate = self._function(**{name: values[place] for name, place in self._inputs})
                if not isinstance(rate, float | Real | Tensor) or not 0 <= rate < math.inf:
                    raise EngineError(f"the schedule must return a finite rate of 0 or more, not {rate!r}")
                if isinstance(group["lr"], Tensor):  # a compiled or captured optimizer holds on to it
                    group["lr"].fill_(rate)
                else:
                    group["lr"] = float(rate)


def _inputs(function: Any) -> tuple[set[str], list[tuple[str, int]]]:
    """The arguments that a schedule names, and those it gets with their places in `_INPUTS`."""
    arguments = inspect.signature(function).parameters.values() if function else ()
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


def _is_told_the_time(scheduler: Any) -> bool:
    """timm's schedulers count nothing themselves."""
    return hasattr(scheduler, "step_update")


def _step(scheduler: Any, updates: int) -> None:
    if _is_told_the_time(scheduler):
        scheduler.step_update(updates)
    elif not isinstance(scheduler, ReduceLROnPlateau):
        mark_stepped(scheduler.optimizer)
        try:
            scheduler.step()
        except ValueError as error:
            if len(getattr(scheduler, "base_lrs", ())) != len(scheduler.optimizer.param_groups):
                error.add_note("If the optimizer's groups have changed: only a `schedule` follows that.")
            raise


def _scheduler(run: Run, optimizer: Any) -> Any:
    assert run.recipe.lr_scheduler
    scheduler = run.recipe.lr_scheduler(optimizer)
    if getattr(scheduler, "optimizer", None) is not optimizer or not hasattr(scheduler, "state_dict"):
        raise EngineError(f"lr_scheduler must return a torch scheduler for its optimizer, not {scheduler!r}")
    if not isinstance(scheduler, ReduceLROnPlateau) and not _is_told_the_time(scheduler):
        require_arguments(f"{type(scheduler).__name__}.step", scheduler.step)
    if isinstance(scheduler, ReduceLROnPlateau):
        if run.recipe.eval_data is None:
            raise EngineError("ReduceLROnPlateau follows the evaluation loss, so it needs eval_data")
        if scheduler.mode != (mode := run.recipe.monitor_mode if run.recipe.monitor else "min"):
            followed = run.recipe.monitor or "the evaluation loss"
            raise EngineError(f"ReduceLROnPlateau follows {followed}, so its mode must be {mode!r}")
    return scheduler
