"""One update, from `pre_step` to `report`."""

from __future__ import annotations

import math

import torch

from .._api.failures import note_batch
from .._api.hooks import Stage
from .._api.run import Event, Run, Step
from .._api.step_log import Skip
from .._base.containers import mover
from .._feed.batch_source import BatchSource
from .._nonfinite.check import NonfiniteCheck
from .._optim.gradients import Gradients
from .._optim.schedule import Schedule
from .._plugins.manager import Plugins, Transform, requires_closure
from .._step.step_function import END, StepCall
from .position import Position
from .seams import Strategy
from .window import Window


class Update:
    def __init__(
        self,
        run: Run,
        plugins: Plugins,
        strategy: Strategy,
        gradients: Gradients,
        nonfinite: NonfiniteCheck,
        schedule: Schedule,
    ) -> None:
        self._run, self._plugins, self._strategy = run, plugins, strategy
        self._gradients, self._nonfinite, self._schedule = gradients, nonfinite, schedule
        self._to_device = mover(run.device)
        self._before_check = [each for each in plugins.transforms if each.stage <= Stage.INSPECT]
        self._after_check = [each for each in plugins.transforms if each.stage > Stage.INSPECT]
        self._micro_batches = None
        if plugins.split_batch:
            from .micro_batches import MicroBatches

            self._micro_batches = MicroBatches(run, plugins, strategy, nonfinite.undo)

    def __call__(self, source: BatchSource, position: Position) -> bool:
        """Learn from the next window. False when no rank had a batch, which ends the epoch."""
        run, nonfinite = self._run, self._nonfinite
        batches = source.take(run.recipe.accumulate)
        window = Window(run, self._gradients, batches, source.index, nonfinite.reads_counts)
        nonfinite.before_window()
        try:
            while self._take_turn(window):  # a plain step has one
                run._turns_taken += 1
            if not window.size_on_all_ranks:
                return False
            self._strategy.sync_buffers()
        except BaseException:
            if window.stepped:
                window.end_turn(None)
            if window.learnt:  # the weights have changed, so it must not be run again
                self._count(window, source, position)
            else:
                run.global_train_step = window.first_step
            raise
        finally:
            run._turns_taken = 0
        self._count(window, source, position)
        if self._plugins.report:
            self._plugins.report(run=run, event=Event("step", "train", *window.event()))
        if window.skips:
            nonfinite.after_skips(window.skips, window.steps, window.unread_counts)
        return True

    def _take_turn(self, window: Window) -> bool:
        """Returns whether another may follow."""
        self._nonfinite.before_turn()
        if self._micro_batches:
            self._micro_batches.until_it_fits(self._accumulate, window)
        else:
            self._accumulate(window)
        if window.turn == END:
            return False
        skip = window.end_turn(self._apply(window))
        may_go_on = window.is_empty or self._nonfinite.count(window.turn, skip)
        return may_go_on and window.turn is not None

    def _accumulate(self, window: Window) -> None:
        """Leave the gradients of the turn's mean loss, over all batches and ranks."""
        run = self._run
        self._gradients.clear()
        window.begin_turn()
        for number, step in enumerate(window.steps):
            run.global_train_step = window.first_step + number
            try:
                calls = window.calls.get(step) or window.calls.setdefault(step, self._begin(step))
                for call in calls:
                    window.running = call
                    self._forward_and_backward(window, call, step is window.last_step and call is calls[-1])
                window.running = None
            except Exception as error:
                note_batch(error, run, step)
                raise
        self._strategy.reduce(window)
        run.global_train_step = window.first_step + window.size_on_all_ranks

    def _begin(self, step: Step) -> list[StepCall]:
        step._log.turn = None  # the batch before has named one, and `pre_step` is for all turns
        if self._micro_batches:
            return self._micro_batches.begin(step)
        step.batch = self._to_device(step.batch)
        if self._plugins.pre_step:
            self._plugins.pre_step(run=self._run, step=step)
        return [StepCall(self._run, self._plugins, step)]

    def _forward_and_backward(self, window: Window, call: StepCall, last: bool) -> None:
        turn, result = call.next_turn()
        window.name_turn(turn)
        total = window.add(result, call.weight, last)
        del result  # its logits would lie in memory through backward
        if last:
            self._gradients.refresh()
        self._strategy.before_backward(window)
        if total is not None:
            loss = window.share(total, call.weight)
            if self._plugins.backward:
                self._plugins.backward(run=self._run, step=call.step, loss=loss)
            else:
                loss.backward()

    def _apply(self, window: Window) -> Skip | None:
        """Check the gradients, transform them and step the turn's optimizers. Or say why not."""
        if window.turn is not None:
            self._gradients.drop_unselected()
        if window.has_gradients:
            self._transform(self._before_check, window)  # UNSCALE, INSPECT
        if self._nonfinite.enabled:
            window.log.grad_norm()
            window.read()
        self._strategy.agree(window)
        self._schedule.before_update(window.last_step, window.optimizers[0])
        if window.is_empty:
            return None
        if skip := self._nonfinite.reason_to_skip(window.sums, window.log):
            return skip
        self._transform(self._after_check, window)  # NOISE, CLIP_VALUE, CLIP_NORM
        if not window.log.first_veto() and not self._step_optimizers(window):
            return Skip("non-finite value in the optimizer's search", nonfinite=True)
        if veto := window.log.first_veto():
            return Skip(veto)
        if window.turn is not None:
            self._schedule.after_turn(window.optimizers[0])
            torch.clear_autocast_cache()  # an autocast around the whole of training has the old weights
        return None

    def _transform(self, transforms: list[Transform], window: Window) -> None:
        parameters = self._gradients.present() if transforms else []
        for transform in transforms:
            transform.function(window.last_step, parameters)
            self._strategy.gradients_changed(window)

    def _step_optimizers(self, window: Window) -> bool:
        """False if a closure's search had to be undone."""
        optimizers = window.optimizers
        if self._plugins.optimizer_step or any(map(requires_closure, optimizers)):
            from .._optim.closure import Closure

            closure = Closure(self._run, self._plugins, self._gradients, window, lambda: self._again(window))
            return closure.step_all(optimizers, window.last_step)
        for optimizer in optimizers:
            with window.stepping():
                optimizer.step()
        return True

    def _again(self, window: Window) -> float:
        """For a closure: the window's loss and gradients at the present weights."""
        with torch.enable_grad():
            self._accumulate(again := window.copy())
        return again.sums.means().get("loss", math.nan)

    def _count(self, window: Window, source: BatchSource, position: Position) -> None:
        run = self._run
        run.global_train_step = window.first_step + window.size_on_all_ranks
        run.updates += bool(window.learnt)
        run.skipped += len(window.skips)
        position.sums.include(window.learnt)
        position.windows += 1
        source.advance(window.size)
