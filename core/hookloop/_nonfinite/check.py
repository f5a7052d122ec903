"""Keeping non-finite values out of the run, and stopping when they will not go away."""

from __future__ import annotations

import logging
import math
from typing import Any

from .._api.run import Run, Step
from .._base import rng
from .._base.buffers import Statistics
from .._base.containers import listing, seq_tags
from .._base.errors import EngineError
from .._distributed.process_group import Ranks
from .._loop.window import Window
from .._optim.gradients import Gradients
from .._plugins.manager import Plugins

log = logging.getLogger("hookloop")

_MOST_SKIPS = 25


class Guard:
    def __init__(self, run: Run, plugins: Plugins, ranks: Ranks, gradients: Gradients) -> None:
        self._run, self._plugins, self._ranks, self._gradients = run, plugins, ranks, gradients
        self._policy = run.recipe.on_nonfinite
        self.checks = self._policy != "ignore"
        self.skips_in_a_row = 0
        self._streams: dict[str, Any] | None = None
        self.forget()

    def forget(self) -> None:
        """The model's buffers may have been loaded or replaced."""
        self._statistics = Statistics(self._run.model)

    def remember(self) -> None:
        """Before a window: keep what it takes to undo it, and to replay it if it may be the last."""
        if self.checks:
            self._statistics.remember()
        if self._policy == "stop" or self.skips_in_a_row >= _MOST_SKIPS - 1:
            self._streams = rng.capture(self._run.device)

    def judge(self, window: Window) -> str | None:
        """Why the window must not update, if there is a reason. All ranks come to the same one."""
        if not self.checks:
            return window.veto
        if not math.isfinite(sum(window.sums["loss"])):  # the total or the count
            problem = "non-finite loss"
        elif window.veto or math.isfinite(window.grad_norm()):
            return window.veto  # a scaler's overflow is routine, and says so itself
        elif math.isfinite(norm := self._gradients.huge_norm()):
            window.norm = norm
            return None
        else:
            problem = "non-finite gradient"
        self._statistics.restore()
        return problem

    def count(self, skipped: str | None, steps: list[Step]) -> None:
        """After a window has been reported: warn of a skip, or stop for it."""
        self.skips_in_a_row = self.skips_in_a_row + 1 if skipped else 0
        if not skipped:
            return
        run, spoiled = self._run, skipped.startswith("non-finite")
        where = f"epoch {run.epoch}, step {run.global_train_step}"
        if spoiled or self.skips_in_a_row >= _MOST_SKIPS:
            mine = [tag for step in steps for tag in seq_tags(step.batch)]
            if tags := [tag for part in self._ranks.gather(mine) for tag in part]:
                where += f", seq_tag {listing(tags)}"
        if spoiled and self._policy == "stop":
            self._stop(f"{skipped} in {where}", skipped, steps)
        if self.skips_in_a_row >= _MOST_SKIPS:
            self._stop(
                f"{self.skips_in_a_row} updates in a row were skipped, the last for {skipped} in {where}",
                skipped,
                steps,
            )
        log.log(logging.WARNING if spoiled else logging.INFO, "%s in %s: update skipped", skipped, where)

    def _stop(self, message: str, skipped: str, steps: list[Step]) -> None:
        from .report import examine  # it writes a file, and the loop knows none

        if skipped == "non-finite loss":  # its gradients say nothing, and may be another rank's
            self._gradients.clear()
        findings = examine(self._run, self._plugins, steps, self._streams)
        if self.checks:
            self._statistics.restore()
        raise EngineError(
            "\n".join([message, *(line for part in self._ranks.gather(findings) for line in part)])
        )
