"""The calls through which the loop keeps the learning rate up to date."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from .._api.run import Run, Step
from .._base.errors import EngineError

_FLOAT32_MAX = 3.4e38


class Schedule:
    """A constant learning rate, and the base class of the schedules that change it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.has_progress = run.epoch_continuous is not None
        self.schedulers: list[Any] = []

    def require_progress(self) -> None:
        """Refuse a schedule that needs `epoch_continuous` if no plugin provides it."""

    def start_epoch(self) -> None:
        """Set the rate for an epoch's first update."""
        if self.has_progress:
            self._run.epoch_continuous = float(self._run.epoch - 1)

    def before_update(self, step: Step, optimizer: Optimizer) -> None:
        """Log the first group's rate, unless it is None because the optimizer finds its own."""
        if (groups := optimizer.param_groups) and (rate := groups[0].get("lr")) is not None:
            step.log("lr", rate)

    def after_turn(self, optimizer: Optimizer) -> None:
        """Advance this optimizer's scheduler, after a turn has updated it."""

    def advance(self) -> None:
        """Set the rate for the next update. Calling it twice does no harm, so a resume calls it too."""

    def evaluated(self, scores: dict[str, float]) -> None:
        """Step a plateau scheduler with the scores of the evaluation that has just ended."""

    def end_epoch(self, scores: dict[str, float]) -> None:
        """Step the schedulers that count epochs."""
        if self.has_progress:
            self._run.epoch_continuous = float(self._run.epoch)

    def state_dict(self) -> dict[str, Any]:
        return {"scheduled_updates": self._run.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore nothing, since only torch's schedulers keep a count apart from the run's."""


def require_rate_in_range(rate: object) -> None:
    if isinstance(rate, float | int) and rate > _FLOAT32_MAX:
        raise EngineError(f"the learning rate must be at most {_FLOAT32_MAX:g}, float32's limit, not {rate}")
