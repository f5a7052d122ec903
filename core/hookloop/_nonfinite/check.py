"""Keeping non-finite values out of the run, and stopping when they will not go away."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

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
from .._plugins.manager import Plugins

if TYPE_CHECKING:
    from .rollback import BufferBackup

_MOST_SKIPS = 25


class NonfiniteCheck:
    def __init__(self, run: Run, plugins: Plugins, ranks: Ranks, gradients: Gradients) -> None:
        self._run, self._plugins, self._ranks, self._gradients = run, plugins, ranks, gradients
        self._policy = run.recipe.on_nonfinite
        self.enabled = self._policy != "ignore"
        self.skips_in_a_row: dict[str | None, int] = {}
        """By turn, for those whose last update was skipped."""
        self.reads_counts = run.world_size > 1
        """Whether a count on the device is read before its backward, to leave out a batch that has none."""
        self._streams: dict[str, Any] | None = None
        self.start()

    def start(self) -> None:
        """The model's buffers may have been loaded or replaced."""
        self._buffers: BufferBackup | None = None
        self._scans = -1

    def before_window(self) -> None:
        """Keep what it takes to replay it, if it may be the last."""
        if self._policy == "stop" or self.skips_in_a_row:
            self._streams = rng.capture(self._run.device)

    def before_turn(self) -> None:
        """Keep what it takes to undo it."""
        if self._scans != self._gradients.scans and (self.enabled or self._plugins.split_batch):
            self._scans = self._gradients.scans
            if self._buffers:
                self._buffers.scan()
            elif any(map(persistent_buffers, self._run.model.modules())):
                from .rollback import BufferBackup

                self._buffers = BufferBackup(self._run.model)
        if self._buffers:
            self._buffers.save()

    def undo(self) -> None:
        """Put the model's buffers back to where the turn found them."""
        if self._buffers:
            self._buffers.restore()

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
        self.undo()
        return Skip(problem, nonfinite=True)

    def count(self, turn: str | None, skip: Skip | None) -> bool:
        """After a turn that had something to learn from. False if the run has to stop."""
        if skip is None:
            self.skips_in_a_row.pop(turn, None)
            return True
        self.skips_in_a_row[turn] = self.skips_in_a_row.get(turn, 0) + 1
        return not self._is_fatal(skip)

    def _is_fatal(self, skip: Skip) -> bool:
        hopeless = self.skips_in_a_row.get(skip.turn, 0) >= _MOST_SKIPS
        return hopeless or (skip.nonfinite and self._policy == "stop")

    def after_skips(self, skips: list[Skip], steps: list[Step], counts: list[Tensor]) -> None:
        """Warn of them, or stop. `counts` are the window's that are on the device and have not been read."""
        from . import report

        self.reads_counts = self.reads_counts or 0 in read(counts)
        if not self._is_fatal(last := skips[-1]):
            return report.warn(self._run, self._ranks, skips, steps)
        if last[:2] == ("non-finite loss", True):  # its gradients say nothing, and may be another rank's
            self._gradients.clear()
        count = self.skips_in_a_row[last.turn]
        before = f"{count} updates in a row were skipped, the last for " * (count >= _MOST_SKIPS)
        message = before + report.explain(self._run, self._plugins, self._ranks, last, steps, self._streams)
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
        counts = {None: state["skips_in_a_row"], **state.get("skips_by_turn", {})}
        self.skips_in_a_row = {turn: count for turn, count in counts.items() if count}
        self.reads_counts = self._run.world_size > 1 or state.get("reads_counts", False)
