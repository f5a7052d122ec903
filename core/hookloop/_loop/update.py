"""One update, from `pre_step` to `report`."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._api.hooks import Stage
from .._api.run import Event, Run, Step
from .._base.containers import mover
from .._nonfinite.check import NonfiniteCheck, Skip
from .._optim.gradients import Gradients
from .._optim.schedule import Schedule
from .._plugins.manager import Plugins, Transform, requires_closure
from .._plugins.step_function import call_in_context, note_batch
from .batch_source import BatchSource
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

    def __call__(self, source: BatchSource, position: Position) -> bool:
        """Learn from the next window. False when no rank had a batch, which ends the epoch."""
        run, plugins, strategy, nonfinite = self._run, self._plugins, self._strategy, self._nonfinite
        batches = source.take(run.recipe.accumulate)
        window, first_step = (
            Window(run, self._gradients, len(batches), nonfinite.reads_counts),
            run.global_train_step,
        )
        self._gradients.clear()
        nonfinite.before_window()
        try:
            for index, batch in enumerate(batches, source.index):
                self._accumulate(window, window.new_step(index, batch))
                run.global_train_step += 1
            if not (on_all_ranks := strategy.reduce(window)):
                return False
            run.global_train_step = first_step + on_all_ranks
            # A rank that has run out of data still takes part in the update.
            skip = self._apply(window, window.steps[-1] if batches else window.new_step(source.index, None))
            strategy.sync_buffers()
        except BaseException:
            if window.stepped:
                self._count(window, None, source, position)
            else:
                run.global_train_step = first_step  # the window will be run again
            raise
        self._count(window, skip, source, position)
        if plugins.report:
            plugins.report(run=run, event=Event("step", "train", window.metrics(), skip and skip.reason))
        if not window.is_empty:
            nonfinite.after_window(skip, window.steps[: window.size], window.unread_counts)
        return True

    def _count(self, window: Window, skip: Skip | None, source: BatchSource, position: Position) -> None:
        if skip:
            self._run.skipped += 1
        elif not window.is_empty:
            self._run.updates += 1
            position.sums.include(window.sums)
        source.advance(window.size)
        position.windows += 1

    def _accumulate(self, window: Window, step: Step) -> None:
        """Add one batch's gradients to the window's."""
        run, plugins = self._run, self._plugins
        try:
            step.batch = self._to_device(step.batch)
            if plugins.pre_step:
                plugins.pre_step(run=run, step=step)
            total = window.add(call_in_context(run.recipe.step, run, plugins, step))
            if window.is_full:
                self._gradients.refresh()
            self._strategy.before_backward(window)
            if total is not None:
                self._backward(step, window.share(total))
        except Exception as error:
            note_batch(error, run, step)
            raise

    def _backward(self, step: Step, loss: Tensor) -> None:
        if self._plugins.backward:
            self._plugins.backward(run=self._run, step=step, loss=loss)
        else:
            loss.backward()

    def _apply(self, window: Window, step: Step) -> Skip | None:
        """Check the gradients, transform them and step the optimizers. Returns the reason for a skip."""
        if window.has_gradients:
            self._transform(self._before_check, window, step)  # UNSCALE, INSPECT
        if self._nonfinite.enabled:
            window.log.grad_norm()
            window.read()
        self._strategy.agree(window)
        self._schedule.before_update(step)
        if window.is_empty:
            return None
        if skip := self._nonfinite.reason_to_skip(window.sums, window.log):
            return skip
        self._transform(self._after_check, window, step)  # NOISE, CLIP_VALUE, CLIP_NORM
        if not window.log.first_veto() and not self._step_optimizers(window, step):
            return Skip("non-finite value in the optimizer's search", nonfinite=True)
        return Skip(veto) if (veto := window.log.first_veto()) else None

    def _transform(self, transforms: list[Transform], window: Window, step: Step) -> None:
        parameters = self._gradients.present() if transforms else []
        for transform in transforms:
            transform.function(step, parameters)
            window.log.norm = None

    def _step_optimizers(self, window: Window, step: Step) -> bool:
        """False if a closure's search had to be undone."""
        run, plugins = self._run, self._plugins
        if plugins.optimizer_step or any(map(requires_closure, run.optimizers)):
            from .._optim.closure import Closure

            closure = Closure(run, plugins, self._gradients, window, lambda: self._again(window))
            return closure.step_all(run.optimizers, step)
        for optimizer in run.optimizers:
            with window.stepping():
                optimizer.step()
        return True

    def _again(self, window: Window) -> float:
        """For a closure: the window's loss and gradients at the present weights."""
        run, again = self._run, Window(self._run, self._gradients, window.size, reads_counts=True)
        self._gradients.clear()
        with torch.enable_grad():
            for step in window.steps:
                try:
                    total = again.add(call_in_context(run.recipe.step, run, self._plugins, step))
                    if total is not None:
                        self._backward(step, again.share(total))
                except Exception as error:
                    note_batch(error, run, step)
                    raise
        again.normalize(again.count)
        return again.sums.means().get("loss", math.nan)
