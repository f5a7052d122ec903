"""Keeping non-finite values out of the run, and stopping when they will not go away."""

from __future__ import annotations

import logging
import math
from typing import Any, NamedTuple

from torch import Tensor

from .._api.metrics import Sums
from .._api.run import Run, Step
from .._api.step_log import StepLog
from .._base import rng
from .._base.errors import EngineError
from .._base.numbers import read
from .._base.ranks import Ranks
from .._optim.gradients import Gradients
from .._plugins.manager import Plugins
from .rollback import BufferBackup

log = logging.getLogger("hookloop")

_MOST_SKIPS = 25


class Skip(NamedTuple):
    reason: str
    nonfinite: bool = False
    """Whether it is this check's own, whatever words a plugin may choose for a veto."""


class NonfiniteCheck:
    def __init__(self, run: Run, plugins: Plugins, ranks: Ranks, gradients: Gradients) -> None:
        self._run, self._plugins, self._ranks, self._gradients = run, plugins, ranks, gradients
        self._policy = run.recipe.on_nonfinite
        self.enabled = self._policy != "ignore"
        self.skips_in_a_row = 0
        self.reads_counts = run.world_size > 1
        """Whether a count on the device is read before its backward, to leave out a batch that has none."""
        self._streams: dict[str, Any] | None = None
        self.start()

    def start(self) -> None:
        """The model's buffers may have been loaded or replaced."""
        self._buffers, self._scans = BufferBackup(self._run.model), self._gradients.scans

    def before_window(self) -> None:
        """Keep what it takes to undo it, and to replay it if it may be the last."""
        if self.enabled:
            if self._scans != self._gradients.scans:
                self._scans = self._gradients.scans
                self._buffers.scan()
            self._buffers.save()
        if self._policy == "stop" or self.skips_in_a_row >= _MOST_SKIPS - 1:
            self._streams = rng.capture(self._run.device)

    def reason_to_skip(self, sums: Sums, notes: StepLog) -> Skip | None:
        """All ranks come to the same one."""
        veto = notes.first_veto()
        if self.enabled and not math.isfinite(sum(sums["loss"])):  # the total or the count
            problem = "non-finite loss"
        elif veto:
            return Skip(veto)  # a scaler's overflow is routine, and says so itself
        elif not self.enabled or math.isfinite(notes.grad_norm()):
            return None
        elif math.isfinite(norm := self._gradients.huge_norm()):
            notes.norm = norm
            return None
        else:
            problem = "non-finite gradient"
        self._buffers.restore()
        return Skip(problem, nonfinite=True)

    def after_window(self, skip: Skip | None, steps: list[Step], counts: list[Tensor]) -> None:
        """Warn of a skip, or stop for it. `counts` are those on the device that nobody has read."""
        self.skips_in_a_row = self.skips_in_a_row + 1 if skip else 0
        if not skip:
            return
        self.reads_counts = self.reads_counts or (len(counts) > 1 and 0 in read(counts))
        from . import report

        run, hopeless = self._run, self.skips_in_a_row >= _MOST_SKIPS
        where = f"epoch {run.epoch}, step {run.global_train_step}"
        if skip.nonfinite or hopeless:
            where += report.tags(self._ranks, steps)
        message = f"{skip.reason} in {where}"
        if skip.nonfinite and self._policy == "stop":
            self._stop(message, skip, steps)
        if hopeless:
            self._stop(
                f"{self.skips_in_a_row} updates in a row were skipped, the last for {message}", skip, steps
            )
        if skip.nonfinite:
            report.require_sound_parameters(run.model, self._ranks, message)
        log.log(logging.WARNING if skip.nonfinite else logging.INFO, "%s: update skipped", message)

    def _stop(self, message: str, skip: Skip, steps: list[Step]) -> None:
        from .report import find_cause

        if skip == ("non-finite loss", True):  # its gradients say nothing, and may be another rank's
            self._gradients.clear()
        findings = find_cause(self._run, self._plugins, steps, self._streams)
        if self.enabled:
            self._buffers.restore()
        raise EngineError(
            "\n".join([message, *(line for part in self._ranks.gather(findings) for line in part)])
        )

    def state_dict(self) -> dict[str, Any]:
        return {"skips_in_a_row": self.skips_in_a_row, "reads_counts": self.reads_counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skips_in_a_row = state["skips_in_a_row"]
        self.reads_counts = self._run.world_size > 1 or state.get("reads_counts", False)
