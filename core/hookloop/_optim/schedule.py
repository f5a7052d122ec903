"""When the learning rate moves."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from .._api.run import Run, Step
from .._base.errors import EngineError

_FLOAT32_MAX = 3.4e38


class Schedule:
    """Keeps the optimizers' rates in step with a run's counters. Here they stay as they are."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.has_progress = run.epoch_continuous is not None
        self.schedulers: list[Any] = []

    def require_progress(self) -> None:
        """Refuse a schedule that needs `epoch_continuous` if nobody provides it."""

    def start_epoch(self) -> None:
        if self.has_progress:
            self._run.epoch_continuous = float(self._run.epoch - 1)

    def before_update(self, step: Step, optimizer: Optimizer) -> None:
        """Log the first group's rate. Some optimizers find their own, and have None."""
        if (groups := optimizer.param_groups) and (rate := groups[0].get("lr")) is not None:
            step.log("lr", rate)

    def after_turn(self, optimizer: Optimizer) -> None:
        """One of a window's turns has been applied."""

    def advance(self) -> None:
        """Catch up with the run. A second call changes nothing, so a resume can make it."""

    def evaluated(self, scores: dict[str, float]) -> None:
        """All sets have been."""

    def end_epoch(self, scores: dict[str, float]) -> None:
        if self.has_progress:
            self._run.epoch_continuous = float(self._run.epoch)

    def state_dict(self) -> dict[str, Any]:
        return {"scheduled_updates": self._run.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Only schedulers count for themselves."""


def require_rate_in_range(rate: object) -> None:
    if isinstance(rate, float | int) and rate > _FLOAT32_MAX:
        raise EngineError(f"the learning rate must be at most {_FLOAT32_MAX:g}, float32's limit, not {rate}")
