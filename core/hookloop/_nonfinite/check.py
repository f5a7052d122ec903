"""Keeping non-finite values out of the run, and stopping when they will not go away."""

from __future__ import annotations

import logging
import math
from typing import Any

from .._api.metrics import Sums
from .._api.run import Run, Step
from .._api.step_log import StepLog
from .._base import rng
from .._base.containers import listing, seq_tags
from .._base.errors import EngineError
from .._base.ranks import Ranks
from .._optim.gradients import Gradients
from .._plugins.manager import Plugins
from .rollback import BufferBackup

log = logging.getLogger("hookloop")

_MOST_SKIPS = 25


class NonfiniteCheck:
    def __init__(self, run: Run, plugins: Plugins, ranks: Ranks, gradients: Gradients) -> None:
        self._run, self._plugins, self._ranks, self._gradients = run, plugins, ranks, gradients
        self._policy = run.recipe.on_nonfinite
        self.enabled = self._policy != "ignore"
        self.skips_in_a_row = 0
        self._streams: dict[str, Any] | None = None
        self._buffers = BufferBackup(run.model)

    def start(self) -> None:
        """The model's buffers may have been loaded or replaced."""
        self._buffers = BufferBackup(self._run.model)

    def before_window(self) -> None:
        """Keep what it takes to undo it, and to replay it if it may be the last."""
        if self.enabled:
            self._buffers.save()
        if self._policy == "stop" or self.skips_in_a_row >= _MOST_SKIPS - 1:
            self._streams = rng.capture(self._run.device)

    def reason_to_skip(self, sums: Sums, notes: StepLog) -> str | None:
        """Why the window must not update, if there is a reason. All ranks come to the same one."""
        if not self.enabled:
            return notes.first_veto()
        if not math.isfinite(sum(sums["loss"])):  # the total or the count
            problem = "non-finite loss"
        elif notes.first_veto() or math.isfinite(notes.grad_norm()):
            return notes.first_veto()  # a scaler's overflow is routine, and says so itself
        elif math.isfinite(norm := self._gradients.huge_norm()):
            notes.norm = norm
            return None
        else:
            problem = "non-finite gradient"
        self._buffers.restore()
        return problem

    def after_window(self, skipped: str | None, steps: list[Step]) -> None:
        """Warn of a skip, or stop for it."""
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

    def state_dict(self) -> dict[str, Any]:
        return {"skips_in_a_row": self.skips_in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skips_in_a_row = state["skips_in_a_row"]

    def _stop(self, message: str, skipped: str, steps: list[Step]) -> None:
        from .report import find_cause  # few runs ever need it

        if skipped == "non-finite loss":  # its gradients say nothing, and may be another rank's
            self._gradients.clear()
        findings = find_cause(self._run, self._plugins, steps, self._streams)
        if self.enabled:
            self._buffers.restore()
        raise EngineError(
            "\n".join([message, *(line for part in self._ranks.gather(findings) for line in part)])
        )
