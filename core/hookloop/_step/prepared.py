"""From a batch as it was loaded to the calls of the step function: the device, `pre_step`, `split_batch`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from .._api.hooks import Piece
from .._api.run import Run, Step
from .._api.step_log import StepLog
from .._base.containers import mover
from .._plugins.manager import Hooks
from .call import StepCall
from .examples import ExampleCounter
from .pieces import Cutter


class PreparedBatch(NamedTuple):
    """A batch that is on the device and has been through `pre_step`."""

    step: Step
    log: StepLog
    examples: int
    cutter: Cutter | None
    """None if no plugin may cut it."""


class Preparer:
    """Prepares the batches of training, evaluation and `forward` alike."""

    def __init__(self, run: Run, hooks: Hooks) -> None:
        self._run, self._hooks = run, hooks
        self._to_device = mover(run.device)
        self._cuts = "split_batch" in hooks.implemented

    def prepare(self, step: Step, log: StepLog, counter: ExampleCounter | None) -> PreparedBatch:
        """Move `step.batch` to the device, call `pre_step`, and count the examples that it leaves."""
        loaded, cutter = step.batch, None
        step.batch = self._to_device(loaded)
        if self._cuts and step.mode != "forward":
            cutter = Cutter(self._run, self._hooks, step, loaded)
        log.name_turn(None)  # the batch before may have named one, and `pre_step` is for all turns
        self._hooks.pre_step(run=self._run, step=step)
        return PreparedBatch(step, log, counter.count(step.batch) if counter else 1, cutter)

    def calls(self, batch: PreparedBatch, too_large: list[Piece]) -> Iterator[StepCall]:
        """One call for each piece that `split_batch` plans, or else one for the whole batch."""
        step, log, examples, cutter = batch
        if not cutter or not (pieces := cutter.plan(too_large)):
            yield StepCall(self._run, self._hooks, step, log, examples)
            return
        for piece in pieces:
            rows, share = cutter.cut(piece)
            part = replace(step, batch=rows)
            yield StepCall(self._run, self._hooks, part, log, examples * share, share, piece)
