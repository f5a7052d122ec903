"""The recipe's `lr_scheduler`: one of torch's or timm's schedulers for each optimizer."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from .._api.recipe import require_arguments
from .._api.run import Run, Step
from .._base.errors import EngineError
from .._base.torch_private import mark_stepped
from .schedule import Schedule
from .scheduler_length import require_fitting_length


class Schedulers(Schedule):
    """Steps each optimizer's scheduler after each update, and a plateau scheduler after each evaluation."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.schedulers = [_scheduler(run, optimizer) for optimizer in run.optimizers]
        self._stepped = 0
        """The number of updates that the schedulers have been stepped for."""
        self._is_checked = False

    def before_update(self, step: Step, optimizer: Optimizer) -> None:
        if not self._is_checked:
            for scheduler in self.schedulers:
                require_fitting_length(self._run, scheduler)
            self._is_checked = True
        super().before_update(step, optimizer)

    def after_turn(self, optimizer: Optimizer) -> None:
        """Step this optimizer's scheduler at once, since the optimizer may have the next turn too."""
        self._stepped = self._run.updates + 1
        for scheduler in self.schedulers:
            if scheduler.optimizer is optimizer:
                step_scheduler(scheduler, self._stepped)

    def advance(self) -> None:
        if self._stepped < self._run.updates:
            self._stepped = self._run.updates
            for scheduler in self.schedulers:
                step_scheduler(scheduler, self._stepped)

    def evaluated(self, scores: dict[str, float]) -> None:
        for scheduler in self.schedulers:
            if isinstance(scheduler, ReduceLROnPlateau) and (value := self._followed(scores)) is not None:
                scheduler.step(value)

    def end_epoch(self, scores: dict[str, float]) -> None:
        super().end_epoch(scores)
        for scheduler in filter(is_timm, self.schedulers):
            if (value := self._followed(scores)) is not None or not is_plateau(scheduler):
                scheduler.step(self._run.epoch, value)

    def _followed(self, scores: dict[str, float]) -> float | None:
        """The monitor's value, or without one the loss. None if this evaluation was not scored."""
        losses = (key for key in ("dev/loss", *scores) if key in scores and key.endswith("/loss"))
        return scores.get(self._run.recipe.monitor or next(losses, ""))

    def state_dict(self) -> dict[str, Any]:
        return {"scheduled_updates": self._stepped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stepped = state["scheduled_updates"]


def is_timm(scheduler: Any) -> bool:
    """Whether it is one of timm's schedulers, which are told the epoch and the update."""
    return hasattr(scheduler, "step_update")


def is_plateau(scheduler: Any) -> bool:
    """Whether it follows a metric: torch's `ReduceLROnPlateau`, or timm's wrapper around one."""
    return isinstance(getattr(scheduler, "lr_scheduler", scheduler), ReduceLROnPlateau)


def step_scheduler(scheduler: Any, updates: int) -> None:
    if is_timm(scheduler):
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
    if not isinstance(scheduler, ReduceLROnPlateau) and not is_timm(scheduler):
        require_arguments(f"{type(scheduler).__name__}.step", scheduler.step)
    if isinstance(scheduler, ReduceLROnPlateau):
        if run.recipe.eval_data is None:
            raise EngineError("ReduceLROnPlateau follows the evaluation loss, so it needs eval_data")
        if scheduler.mode != (mode := run.recipe.monitor_mode if run.recipe.monitor else "min"):
            followed = run.recipe.monitor or "the evaluation loss"
            raise EngineError(f"ReduceLROnPlateau follows {followed}, so its mode must be {mode!r}")
    return scheduler
