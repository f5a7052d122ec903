"""Epochs: updates, with evaluations, saves and stops between them."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from typing import Any, Literal

from .._api.failures import note_position
from .._api.metrics import Sums, is_loss
from .._api.recipe import eval_sets, last_epoch
from .._api.run import Event, Run
from .._base.errors import EngineError
from .._base.ranks import Ranks
from .._feed.batch_source import BatchSource
from .._nonfinite.check import NonfiniteCheck
from .._optim.gradients import Gradients
from .._optim.schedule import Schedule
from .._plugins.manager import Plugins
from .position import Position
from .seams import CheckpointStore, Snapshot, Strategy
from .update import Update

log = logging.getLogger("hookloop")


class Loop:
    def __init__(
        self,
        run: Run,
        plugins: Plugins,
        ranks: Ranks,
        *,
        strategy: Strategy,
        store: CheckpointStore,
        source: BatchSource,
        gradients: Gradients,
        schedule: Schedule,
        set_accumulate: Callable[[int], None],
        evaluate: Callable[[Any, str], dict[str, float] | None],
    ) -> None:
        self._run, self._plugins, self._ranks, self._evaluate_set = run, plugins, ranks, evaluate
        self._strategy, self._store, self._source, self._schedule = strategy, store, source, schedule
        self._nonfinite = NonfiniteCheck(run, plugins, ranks, gradients)
        self._update = Update(run, plugins, strategy, gradients, self._nonfinite, schedule)
        self._position, self._set_accumulate = Position(), set_accumulate
        self._unseen_monitor = run.recipe.monitor
        self._limits = run.recipe.epochs, run.recipe.max_updates

    def train(self, snapshot: Snapshot) -> None:
        """Run epochs until the recipe is done or someone asks for a stop."""
        self._nonfinite.start()
        self._strategy.start()
        try:
            while not self.done:
                if self._stop_requested() or not self._run_epoch(snapshot):
                    self._store.save(snapshot)
                    break
        except BaseException as error:
            note_position(error, self._run)
            self._source.suspend(failed=True)
            raise
        self._source.suspend(failed=False)

    def _run_epoch(self, snapshot: Snapshot) -> bool:
        """Run one epoch, or the rest of one. False when a stop cuts it short."""
        if not self._open_epoch():
            return False
        if not self._evaluate_and_save(snapshot, save=False):  # a stop may have left an evaluation owing
            return False
        while not self._has_all_updates():
            if not self._update(self._source, self._position):
                self._source.require_batches()
                return self._close_epoch("done", snapshot)
            due = self._store.is_due(self._position.windows)
            stop, save = self._strategy.end_window(self._run._stopping, due)
            self._schedule.advance()
            if stop or not self._evaluate_and_save(snapshot, save):
                return False
        return self._close_epoch("cut", snapshot)

    def _open_epoch(self) -> bool:
        run, position = self._run, self._position
        if not self._source.prepare(run.epoch + (position.epoch == "done")):
            return False
        self._set_accumulate(run.epoch + (position.epoch == "done"))
        if position.epoch in ("open", "cut"):
            if not self._source.resume():
                return False
            if position.epoch == "cut":
                position.history.pop()  # it is reported again when it ends
            if self._source.under_way:
                self._schedule.advance()
            else:
                self._schedule.start_epoch()
        else:
            if position.epoch == "done":
                run.epoch += 1
            position.epoch, position.sums = "new", Sums()
            self._schedule.start_epoch()
            self._source.start()
        position.epoch = "open"
        return True

    def _evaluate_and_save(self, snapshot: Snapshot, save: bool) -> bool:
        """What is due between two windows. False for a stop."""
        position, every = self._position, self._run.recipe.eval_every
        if not every or position.windows % every or position.evaluated_at == position.windows:
            if save:
                self._store.save(snapshot)
            return True
        if not self._evaluate(snapshot):
            return False
        if save or self._store.is_best(self._run.global_train_step, position.scores):
            self._store.save(snapshot, position.scores)
        return not self._stop_requested()

    def _close_epoch(self, state: Literal["cut", "done"], snapshot: Snapshot) -> bool:
        run, position = self._run, self._position
        if position.evaluated_at < position.windows and not self._evaluate(snapshot):
            return False
        means = position.sums.means("train/")
        if not any(map(is_loss, means)) and not self._nonfinite.skips_in_a_row:
            problem = f"epoch {run.epoch} had nothing to learn from: each step gave None or a count of 0"
            if run.epochs is None:
                raise EngineError(f"{problem}, so max_updates would never be reached")
            log.warning("%s. Does the step function lack a `return`?", problem)
        record = {"epoch": run.epoch, **means, **position.scores}
        position.history.append(record)
        position.epoch = state
        if state == "done":
            self._schedule.end_epoch(position.scores)
        if self._plugins.report:
            self._plugins.report(run=run, event=Event("epoch", "train", dict(record)))
        self._store.save(snapshot, record)
        return True

    def _evaluate(self, snapshot: Snapshot) -> bool:
        """Evaluate every set. False when a stop cuts that short; a resume then starts it again."""
        scores: dict[str, float] = {}
        sets = eval_sets(self._run.recipe)
        for name, data in sets.items():
            means = self._evaluate_set(data, name)
            if means is None:
                return False
            scores |= {f"{name}/{key}": value for key, value in means.items()}
        if sets and self._unseen_monitor and self._unseen_monitor not in scores:
            self._store.save(snapshot)  # so that a misspelling costs no training
            raise EngineError(f"monitor is {self._unseen_monitor!r}, and evaluation gave {', '.join(scores)}")
        self._unseen_monitor = None
        self._position.scores, self._position.evaluated_at = scores, self._position.windows
        self._schedule.evaluated(scores)
        if sets and self._plugins.report:
            self._plugins.report(run=self._run, event=Event("eval", "eval", dict(scores)))
        return True

    def _stop_requested(self) -> bool:
        return any(self._ranks.gather(self._run._stopping))

    def _has_all_updates(self) -> bool:
        return self._run.updates >= (self._run.recipe.max_updates or math.inf)

    @property
    def done(self) -> bool:
        run, state = self._run, self._position.epoch
        if self._limits != (limits := (run.recipe.epochs, run.recipe.max_updates)):
            self._limits, run.epochs = limits, last_epoch(run.recipe)
        if state not in ("cut", "done"):
            return False
        beyond = run.epochs is not None and run.epoch + (state == "done") > run.epochs
        return beyond or self._has_all_updates()

    @property
    def history(self) -> list[dict[str, Any]]:
        return self._position.history

    def restart_epoch(self) -> bool:
        """For when the place in the data is lost. False if no epoch was under way."""
        if self._position.epoch not in ("open", "cut") or self.done:
            return False
        if self._position.epoch == "cut":
            self._position.history.pop()
        self._position.epoch = "new"
        return True

    def state_dict(self) -> dict[str, Any]:
        return self._position.state_dict() | self._schedule.state_dict() | self._nonfinite.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for part in (self._position, self._schedule, self._nonfinite):
            part.load_state_dict(state)
