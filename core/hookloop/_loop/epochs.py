"""The training loop. `_update` is one update from top to bottom."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from torch import Tensor

from .._api.hooks import Stage
from .._api.metrics import Sums
from .._api.recipe import eval_sets
from .._api.run import Event, Run, Step
from .._base.containers import mover
from .._base.errors import EngineError
from .._distributed.process_group import Ranks
from .._distributed.strategy import Replicas, Solo
from .._inference.evaluator import Inference
from .._nonfinite.check import Guard
from .._optim.build import step_quickly
from .._optim.closure import Closure
from .._optim.gradients import Gradients
from .._optim.schedule import Schedule
from .._plugins.manager import Plugins, Transform, requires_closure
from .._plugins.step_function import call, explain, locate
from .batch_source import Feed
from .window import Window

log = logging.getLogger("hookloop")


@dataclass
class Position:
    """Where the loop is, beyond the run's counters."""

    epoch: Literal["new", "open", "cut", "done"] = "new"
    """The state of `run.epoch`. One that `max_updates` has cut can be taken up again."""
    windows: int = 0
    evaluated_at: int = 0
    scores: dict[str, float] = field(default_factory=dict)
    sums: Sums = field(default_factory=Sums)
    history: list[dict[str, Any]] = field(default_factory=list)


class Keeper(Protocol):
    """Whoever saves the run."""

    def is_due(self) -> bool: ...
    def is_best(self, scores: dict[str, float]) -> bool: ...
    def save(self, scores: dict[str, float] | None = None) -> None: ...


class Loop:
    def __init__(self, run: Run, plugins: Plugins, ranks: Ranks) -> None:
        self.run, self.plugins, self.ranks = run, plugins, ranks
        self.position = Position()
        self.gradients = Gradients(run.model, run.optimizers)
        self.feed = Feed(run, ranks)
        self.schedule = Schedule(run)
        self.guard = Guard(run, plugins, ranks, self.gradients)
        self.inference = Inference(run, plugins, ranks, self.gradients)
        self.team = Replicas(run, ranks, self.gradients) if ranks.world_size > 1 else Solo()
        self._move = mover(run.device)
        self._early = [transform for transform in plugins.transforms if transform.stage <= Stage.INSPECT]
        self._late = [transform for transform in plugins.transforms if transform.stage > Stage.INSPECT]
        self._steps_done = 0
        self._needs_closure = any(map(requires_closure, run.optimizers))

    def _update(self, batches: list[Any]) -> bool:
        """Learn from one window. False when no rank had a batch, which ends the epoch."""
        run, plugins, team, guard = self.run, self.plugins, self.team, self.guard
        window = Window(self.gradients, len(batches))
        self.gradients.clear()
        if not batches and not team.begin(window, 0):
            return False
        guard.remember()

        steps: list[Step] = []
        for index, batch in enumerate(batches, self.feed.index):
            steps.append(step := Step("train", index, batch, window))
            try:
                step.batch = self._move(batch)
                if plugins.pre_step:
                    plugins.pre_step(run=run, step=step)
                total = window.add(call(run.recipe.step, run, plugins, step))
                if len(steps) == len(batches):
                    self.gradients.refresh()
                    team.begin(window, len(batches))  # the last backward carries the reduction
                if total is not None:
                    self._backward(step, window.share(total))
            except Exception as error:
                explain(error, run, step)
                raise
            run.global_train_step += 1
        if not steps:  # this rank has run out of data, and others have not
            step = Step("train", self.feed.index, None, window)

        if team.finish(window):  # divides the gradients by the count over all ranks
            self._transform(self._early, step)  # UNSCALE, INSPECT
        if guard.checks:
            window.grad_norm()
            window.fetch()
        team.agree(window)
        self.schedule.before_update(step)

        skipped = None
        if not window.empty:
            skipped = guard.judge(window)
            if not skipped:
                self._transform(self._late, step)  # NOISE, CLIP_VALUE, CLIP_NORM
                skipped = window.veto or self._step_optimizers(steps, step)
            if skipped:
                run.skipped += 1
            else:
                run.updates += 1
                self.position.sums.include(window.sums)
        team.share_buffers()
        self.feed.index += len(batches)
        self.position.windows += 1
        self._steps_done = run.global_train_step
        if plugins.report:
            plugins.report(run=run, event=Event("step", "train", window.metrics(), skipped))
        if not window.empty:
            guard.count(skipped, steps)
        return True

    def _backward(self, step: Step, loss: Tensor) -> None:
        if self.plugins.backward:
            self.plugins.backward(run=self.run, step=step, loss=loss)
        else:
            loss.backward()

    def _transform(self, transforms: list[Transform], step: Step) -> None:
        parameters = self.gradients.present() if transforms else []
        for transform in transforms:
            transform.function(step, parameters)
            step._window.norm = None

    def _step_optimizers(self, steps: list[Step], step: Step) -> str | None:
        """Returns the reason, if a closure's search had to be undone."""
        if self.plugins.optimizer_step or self._needs_closure:
            return Closure(self.run, self.plugins, self.gradients, self._backward, steps).step_all(step)
        for optimizer in self.run.optimizers:
            step_quickly(optimizer)
        return None

    @property
    def finished(self) -> bool:
        run, state = self.run, self.position.epoch
        if state not in ("cut", "done"):
            return False
        beyond = run.epochs is not None and run.epoch + (state == "done") > run.epochs
        return beyond or self._has_all_updates()

    def _has_all_updates(self) -> bool:
        return self.run.updates >= (self.run.recipe.max_updates or float("inf"))

    def train(self, keeper: Keeper | None) -> None:
        """Run epochs until the recipe is done or someone asks for a stop."""
        self.team.prepare()
        self._steps_done = self.run.global_train_step
        try:
            while not self.finished:
                if any(self.ranks.gather(self.run._stopping)) or not self._epoch(keeper):
                    if keeper:
                        keeper.save()
                    break
        except BaseException as error:
            locate(error, self.run)
            self.run.global_train_step = self._steps_done  # an unfinished window will be run again
            raise

    def _epoch(self, keeper: Keeper | None) -> bool:
        """Run one epoch, or the rest of one. False when a stop cuts it short."""
        run, position = self.run, self.position
        self._open_epoch()
        stop = save = False
        while True:
            every = run.recipe.eval_every
            if (
                not stop
                and every
                and position.windows % every == 0
                and position.evaluated_at < position.windows
            ):
                stop = not self._evaluate()
                if keeper and not stop and (save or keeper.is_best(position.scores)):
                    keeper.save(position.scores)
                    save = False
                stop = stop or any(self.ranks.gather(run._stopping))
            if stop:
                return False
            if keeper and save:
                keeper.save()
            if self._has_all_updates():
                return self._close_epoch("cut", keeper)
            if not self._update(self.feed.take(run.recipe.accumulate)):
                self.feed.require_batches()
                return self._close_epoch("done", keeper)
            stop, save = self.team.end(run._stopping, keeper is not None and keeper.is_due())
            self.schedule.advance()

    def _open_epoch(self) -> None:
        run, position = self.run, self.position
        if position.epoch in ("open", "cut"):
            if position.epoch == "cut":
                position.history.pop()  # it is reported again when it ends
            self.feed.resume()
            if self.feed.under_way:
                self.schedule.advance()
            else:
                self.schedule.start_epoch()
        else:
            if position.epoch == "done":
                run.epoch += 1
            position.epoch, position.sums = "new", Sums()
            self.schedule.start_epoch()
            self.feed.start()
        position.epoch = "open"

    def _close_epoch(self, state: Literal["cut", "done"], keeper: Keeper | None) -> bool:
        run, position = self.run, self.position
        if position.evaluated_at < position.windows and not self._evaluate():
            return False
        means = position.sums.means("train/")
        if "train/loss" not in means and not self.guard.skips_in_a_row:
            problem = f"epoch {run.epoch} had nothing to learn from: each step gave None or a count of 0"
            if run.epochs is None:
                raise EngineError(f"{problem}, so max_updates would never be reached")
            log.warning("%s. Does the step function lack a `return`?", problem)
        record = {"epoch": run.epoch, **means, **position.scores}
        position.history.append(record)
        position.epoch = state
        if state == "done" and self.schedule.has_progress:
            run.epoch_continuous = float(run.epoch)
        if self.plugins.report:
            self.plugins.report(run=run, event=Event("epoch", "train", dict(record)))
        if keeper:
            keeper.save(record)
        return True

    def _evaluate(self) -> bool:
        """Evaluate every set. False when a stop cuts that short; a resume then starts it again."""
        scores: dict[str, float] = {}
        sets = eval_sets(self.run.recipe)
        for name, data in sets.items():
            means = self.inference.evaluate(data, name)
            if means is None:
                return False
            scores |= {f"{name}/{key}": value for key, value in means.items()}
        self.position.scores, self.position.evaluated_at = scores, self.position.windows
        self.schedule.evaluated(scores)
        if sets and self.plugins.report:
            self.plugins.report(run=self.run, event=Event("eval", "eval", dict(scores)))
        return True
