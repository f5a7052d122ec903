"""One update: forward and backward over a window's batches, the gradient transforms, and the optimizer."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from .._api.run import Run
from .._api.step_log import Skip, StepLog
from .._nonfinite.check import NonfiniteCheck
from .._optim.gradients import Gradients
from .._optim.schedule import Schedule
from .._optim.stepper import Stepper
from .._plugins.manager import Hooks, Transform
from .._step.retry import Retry
from .._step.turns import END
from .seams import Strategy, UnevenWindow
from .turn import Turn
from .window import Window


@dataclass
class Update:
    """Trains on one window. A plain step function takes one turn, and a generator one for each `yield`."""

    run: Run
    hooks: Hooks
    strategy: Strategy
    gradients: Gradients
    nonfinite: NonfiniteCheck
    schedule: Schedule
    stepper: Stepper
    retry: Retry

    def __call__(self, window: Window) -> None:
        self.nonfinite.before_window()
        try:
            self.strategy.before_window(window.first_index, len(window.steps))
            while self._take_turn(window):
                window.end_turn()
        except UnevenWindow:  # the step makes collectives, and some rank has too few batches: the epoch ends
            return
        self.strategy.sync_buffers()

    def _take_turn(self, window: Window) -> bool:
        """Compute one turn's gradients and apply them. Returns whether another turn may follow."""
        self.nonfinite.before_turn()
        turn = self.retry.until_it_fits(self._new_turn, window)
        window.add(turn)
        if turn.name == END:  # the generator has no more turns, or no rank has a batch
            return False
        skip = self._apply(window, turn)
        turn.end(skip)
        if not turn.is_empty and self.nonfinite.record(turn.name, turn.skip):
            return False  # too many skips: `report_skips` raises once the window has been reported
        return turn.name is not None  # a plain step function has one turn, which has no name

    def _new_turn(self, window: Window) -> Turn:
        window.log.begin_turn()
        return self._accumulate(window, window.log, self.nonfinite.reads_counts)

    def _accumulate(self, window: Window, log: StepLog, reads_counts: bool) -> Turn:
        """Leave in each `grad` the gradient of the turn's mean loss, over all batches and ranks.

        Each loss is divided by a provisional count, and `normalize` corrects for the true one.
        """
        turn = Turn(self.run, self.gradients, log, len(window.steps), reads_counts)
        self.gradients.clear()
        with self.strategy.watching_collectives():
            for call, is_last in window.calls():  # to the device, pre_step, split_batch
                with call:  # names the batch in an error, and lets a piece that does not fit be retried
                    name, returned = call.advance()  # run_ctx, the step function, post_step
                    to_backward = turn.add(call, name, returned)
                    del returned  # it may hold logits, which the backward pass does not need
                    if is_last:
                        self.gradients.refresh()  # the step may have given an optimizer new parameters
                    if shared_count := self.strategy.before_backward(turn.tally(), call.share, is_last):
                        turn.divide_for(shared_count)
                    if to_backward:
                        loss = turn.scaled(to_backward, call.share)
                        self.hooks.backward(run=self.run, step=call.step, loss=loss)
            turn.normalize(self.strategy.reduce(turn.tally()))
        return turn

    def _apply(self, window: Window, turn: Turn) -> Skip | None:
        """Check the gradients, transform them and step the turn's optimizers. Or return why not."""
        self.gradients.drop_other_optimizers()
        turn.log.reset_norm(self.gradients.norm_if_sharded())
        if turn.has_gradients:
            self._transform(self.hooks.transforms_before_check, window)  # UNSCALE, INSPECT
        if self.nonfinite.enabled or self.run.world_size > 1:
            turn.read_from_device(norm=self.nonfinite.enabled)
        if self.run.world_size > 1:
            turn.merge(self.strategy.agree(turn.reading()))
        self.schedule.before_update(window.last_step, self.gradients.optimizers[0])  # logs the rate
        if turn.is_empty:
            return None  # there is nothing to learn from, which does not count as a skip
        if skip := self.nonfinite.reason_to_skip(turn.sums, turn.log):
            return skip
        self._transform(self.hooks.transforms_after_check, window)  # NOISE, CLIP_VALUE, CLIP_NORM
        if skip := self.stepper.step(turn, window.last_step, lambda: self._recompute(window)):
            return skip
        if turn.name is not None:  # a plain step function's schedule advances between windows
            self.schedule.after_turn(self.gradients.optimizers[0])
        return None

    def _transform(self, transforms: list[Transform], window: Window) -> None:
        parameters = self.gradients.present() if transforms else []
        for transform in transforms:
            transform.function(window.last_step, parameters)
            window.log.reset_norm(self.gradients.norm_if_sharded())

    def _recompute(self, window: Window) -> float:
        """The closure of an optimizer such as LBFGS: the loss and the gradients at the present weights."""
        with torch.enable_grad():
            return self._accumulate(window, StepLog(), reads_counts=True).sums.means().get("loss", math.nan)
