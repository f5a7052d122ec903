"""The time that the whole run has left: training, evaluation and the pauses for saving."""

import math
from contextlib import suppress
from typing import Any

from hookloop import Run

from ._cost import work_before
from ._fit import Array
from ._pass import Pass

_FORWARD_SHARE = 1 / 3  # of a training step, since backward costs about twice as much


class Forecast:
    """Estimates the seconds until the run ends."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._sizes = [_size(data) for data in run.eval_sets.values()]
        self.evaluation: float | None = None
        """The seconds that the latest evaluation took."""
        self.paused = 0.0
        """The seconds spent on saving and between epochs."""
        self.trained = 0.0
        """The seconds of the epochs that have ended."""

    def remaining(self, current: Pass, in_epoch: float | None) -> float | None:
        """The seconds left in the run. `in_epoch` is the slowest rank's estimate for this epoch."""
        run, cost, end = self._run, current.cost, current.end
        if cost.per_batch is None or (end is None and run.epochs is not None):
            return None  # the last epoch may end at any moment
        size = run.recipe.accumulate
        windows = math.inf if current.limit is None else (current.limit - current.done) // size
        if end is None:
            seconds, ends = windows * size * cost.per_batch, range(0)
        else:
            # An epoch's last window may be short, and is an update all the same.
            this, each = math.ceil(max(end - current.done, 0) / size), math.ceil(end / size)
            if run.epochs is not None:
                windows = min(windows, this + (run.epochs - run.epoch) * each)
            whole, part = divmod(max(windows - this, 0), each)
            seconds = (in_epoch or 0) + whole * (cost.between(0, end) or 0)
            seconds += cost.between(0, part * size) or 0
            ends = range(this, int(windows), each)
        if trained := self.trained + current.seconds:
            seconds *= 1 + self.paused / trained
        return seconds + self._evaluations(int(windows), ends) * self._evaluation(current)

    def _evaluations(self, windows: int, ends: range) -> float:
        """The evaluations in the next `windows` windows. Epochs before the last end after `ends`."""
        if not (every := self._run.recipe.eval_every):
            return len(ends) + 1
        done = self._run.updates + self._run.skipped
        periodic = (done + windows) // every - (done - 1) // every
        sample = ends[:1000]  # one evaluation serves both the period and an epoch's end that falls on it
        apart = sum((done + end) % every > 0 for end in sample) / max(len(sample), 1)
        return periodic + apart * len(ends) + ((done + windows) % every > 0)

    def _evaluation(self, current: Pass) -> float:
        if self.evaluation is not None:
            return self.evaluation
        return _FORWARD_SHARE * sum(current.cost.of(*size) or 0 for size in self._sizes)


def _size(data: Any) -> tuple[Array | None, int | None]:
    work = batches = None
    with suppress(Exception):  # data may refuse either question, and evaluation will report a real fault
        batches = len(data)
    with suppress(Exception):
        work = work_before(data)
    return None if work is None else work[-1:].copy(), batches
