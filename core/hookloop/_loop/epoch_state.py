"""The state of the present epoch, and the records of the finished ones."""

from __future__ import annotations

import logging
import math
from typing import Any, Literal

from .._api.metrics import Sums, is_loss
from .._api.run import Run
from .._base.errors import EngineError
from .window import WindowResult

log = logging.getLogger("hookloop")


class EpochState:
    """The phase and the sums of the present epoch, and the history."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._sums = Sums()
        """The sums of this epoch's applied updates."""
        self._skipped = 0
        self.phase: Literal["new", "open", "cut", "done"] = "new"
        """How far `run.epoch` has got. One that `max_updates` has cut short can be taken up again."""
        self.windows = 0
        """The windows of all epochs together."""
        self.history: list[dict[str, Any]] = []

    @property
    def is_under_way(self) -> bool:
        return self.phase in ("open", "cut")

    @property
    def reached_max_updates(self) -> bool:
        return self._run.updates >= (self._run.recipe.max_updates or math.inf)

    @property
    def is_last(self) -> bool:
        """Whether training is over once this epoch has been closed."""
        return self.reached_max_updates or self._run.epoch >= (self._run.epochs or math.inf)

    @property
    def run_is_done(self) -> bool:
        if self.phase == "cut":
            return self.reached_max_updates or self._run.epoch > (self._run.epochs or math.inf)
        return self.phase == "done" and self.is_last

    def clear(self) -> None:
        """Begin an epoch afresh."""
        self.phase, self._sums, self._skipped = "new", Sums(), 0

    def open(self) -> None:
        if self.phase == "cut":
            self.history.pop()  # it is recorded again when it ends
        self.phase = "open"

    def restart(self) -> bool:
        """Start the epoch again, since the place in the data is lost. False if none was under way."""
        if not self.is_under_way or self.run_is_done:
            return False
        self.open()
        self.clear()
        return True

    def add(self, result: WindowResult) -> None:
        self._sums.include(result.learnt)
        self._skipped += result.skips
        self.windows += 1

    def close(self, scores: dict[str, float]) -> dict[str, Any]:
        """End the epoch, and return its record."""
        run, means = self._run, self._sums.means("train/")
        if not any(map(is_loss, means)) and not self._skipped:
            problem = f"epoch {run.epoch} had nothing to learn from: each step gave None or a count of 0"
            if run.epochs is None:
                raise EngineError(f"{problem}, so max_updates would never be reached")
            log.warning("%s. Does the step function lack a `return`?", problem)
        skipped = {"skipped": self._skipped} if self._skipped else {}
        self.history.append({"epoch": run.epoch, **means, **skipped, **scores})
        self.phase = "cut" if self.reached_max_updates else "done"
        return self.history[-1]

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.phase,
            "windows": self.windows,
            "sums": self._sums.plain(),
            "skipped": self._skipped,
            "history": self.history,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.phase, self.windows, self.history = state["epoch"], state["windows"], state["history"]
        self._sums, self._skipped = Sums(state["sums"]), state["skipped"]
