"""Skipping updates whose loss or gradient is not finite, and stopping after too many in a row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from .._api.metrics import Sums
from .._api.run import Run, Step
from .._api.step_log import Skip, StepLog
from .._base import rng
from .._base.errors import EngineError
from .._base.numbers import read
from .._base.ranks import Ranks
from .._base.torch_private import persistent_buffers
from .._optim.gradients import Gradients
from .._plugins.manager import Hooks
from . import report
from .rollback import BufferBackup

_MOST_SKIPS = 25


class EndedTurn(Protocol):
    """What a report of skips needs of a turn."""

    skip: Skip | None
    unread_counts: list[Tensor]

    def nonfinite_steps(self) -> list[Step]: ...


class NonfiniteCheck:
    """Decides which updates to skip, undoes what their batches did to the buffers, and says so."""

    def __init__(self, run: Run, hooks: Hooks, ranks: Ranks, gradients: Gradients) -> None:
        self._run, self._hooks, self._ranks, self._gradients = run, hooks, ranks, gradients
        self._policy = run.recipe.on_nonfinite
        self.enabled = self._policy != "ignore"
        self.skips_in_a_row: dict[str | None, int] = {}
        """For each turn's name whose latest update was skipped, how many have been in a row."""
        self.reads_counts = run.world_size > 1
        """Whether a count on the device is read before its backward, to leave out a batch that has none."""
        self._streams: dict[str, Any] | None = None
        self._buffers: BufferBackup | None = None
        self._scans = -1

    def start(self) -> None:
        """Forget the model's buffers, which may have been loaded or replaced since training last ran."""
        self._buffers, self._scans = None, -1

    def before_window(self) -> None:
        """Keep the random streams for a replay, if this window may be the one that stops the run."""
        if self._policy == "stop" or self.skips_in_a_row:
            self._streams = rng.capture(self._run.device)

    def before_turn(self) -> None:
        """Copy the buffers that the turn may change, so that it can be undone."""
        if self._scans != self._gradients.scans and (
            self.enabled or "split_batch" in self._hooks.implemented
        ):
            self._scans = self._gradients.scans
            if self._buffers:
                self._buffers.scan()
            elif any(map(persistent_buffers, self._run.model.modules())):
                self._buffers = BufferBackup(self._run.model)
        if self._buffers:
            self._buffers.save()

    def undo(self) -> None:
        """Put the model's buffers back to where the turn found them."""
        if self._buffers:
            self._buffers.restore()

    def reason_to_skip(self, sums: Sums, notes: StepLog) -> Skip | None:
        """Why the update must not be applied, or None. All ranks come to the same answer."""
        veto = notes.first_veto()
        if self.enabled and not math.isfinite(sum(sums["loss"])):  # the total or the count
            problem = "non-finite loss"
        elif veto:
            return Skip(veto)  # such as a loss scaler's overflow, which is routine
        elif not self.enabled or math.isfinite(notes.grad_norm()):
            return None
        elif math.isfinite(norm := self._gradients.huge_norm()):
            notes.norm = norm
            return None
        else:
            problem = "non-finite gradient"
        self.undo()
        return Skip(problem, nonfinite=True)

    def record(self, turn: str | None, skip: Skip | None) -> bool:
        """Count the outcome of a turn that had something to learn from. Returns whether the run must stop."""
        if skip is None:
            self.skips_in_a_row.pop(turn, None)
            return False
        self.skips_in_a_row[turn] = self.skips_in_a_row.get(turn, 0) + 1
        return self._is_fatal(skip)

    def _is_fatal(self, skip: Skip) -> bool:
        hopeless = self.skips_in_a_row.get(skip.turn, 0) >= _MOST_SKIPS
        return hopeless or (skip.nonfinite and self._policy == "stop")

    def report_skips(self, steps: list[Step], turns: Sequence[EndedTurn]) -> None:
        """Log why a window's updates were skipped, or raise if the run must stop."""
        skips = [turn.skip for turn in turns if turn.skip]
        spoiled = [
            step for turn in turns if turn.skip and turn.skip.nonfinite for step in turn.nonfinite_steps()
        ]
        self.reads_counts = self.reads_counts or 0 in read([n for turn in turns for n in turn.unread_counts])
        if not self._is_fatal(last := skips[-1]):
            return report.warn(self._run, self._ranks, skips, steps, spoiled)
        if last[:2] == ("non-finite loss", True):  # its gradients say nothing, and may be another rank's
            self._gradients.clear()
        count = self.skips_in_a_row[last.turn]
        before = f"{count} updates in a row were skipped, the last for " * (count >= _MOST_SKIPS)
        message = before + report.explain(
            self._run, self._hooks, self._ranks, last, steps, spoiled, self._streams
        )
        self.undo()  # what the replay has done
        raise EngineError(message)

    def state_dict(self) -> dict[str, Any]:
        by_turn = dict(self.skips_in_a_row)
        return {
            "skips_in_a_row": by_turn.pop(None, 0),
            "skips_by_turn": by_turn,
            "reads_counts": self.reads_counts,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        counts = {None: state["skips_in_a_row"], **state["skips_by_turn"]}
        self.skips_in_a_row = {turn: count for turn, count in counts.items() if count}
        self.reads_counts = self._run.world_size > 1 or state["reads_counts"]
