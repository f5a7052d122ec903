"""The training loop: epochs of updates, with evaluations, saves and stops between them."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

from .._api.run import Event, Run
from .._api.run_state import Counters, Requests, Stopped
from .._feed.batch_source import BatchSource
from .._inference.validation import Validation
from .._nonfinite.check import NonfiniteCheck
from .._optim.schedule import Schedule
from .._plugins.manager import Hooks
from .._step.examples import ExampleCounter
from .epoch_state import EpochState
from .seams import CheckpointStore, Decision, Strategy
from .update import Update
from .window import Window, WindowResult


@dataclass
class Loop:
    """Runs epochs until the recipe is done or a stop is requested. All ranks take every step together."""

    run: Run
    counters: Counters
    requests: Requests
    epoch: EpochState
    hooks: Hooks
    strategy: Strategy
    store: CheckpointStore
    source: BatchSource
    examples: ExampleCounter
    make_window: Callable[[list[Any], int], Window]
    update: Update
    nonfinite: NonfiniteCheck
    schedule: Schedule
    validation: Validation

    def steps(self) -> Generator[Event]:
        """Train, and yield each window's event."""
        try:
            while not self.epoch.run_is_done:
                self._stop_if_requested()
                self._open_epoch()
                self._evaluate_and_save(save_is_due=False)  # a stop may have come just before an evaluation
                while not self.epoch.reached_max_updates and (event := self._train_window()):
                    yield event
                    self._between_windows()
                self._close_epoch()
        except Stopped:  # preparing the data, seeking in it and evaluating may raise it too
            self.store.save()

    def _open_epoch(self) -> None:
        """Begin the next epoch, or go back to the place in the one that a stop has interrupted."""
        number = self.counters.epoch
        if self.epoch.phase == "done":
            number += 1
        self.source.prepare(number)
        if resumed := self.epoch.is_under_way:
            self.source.resume()
        else:
            self.counters.epoch = number
            self.epoch.clear()
            self.examples.start_pass()
        if resumed and self.source.has_progressed:
            self.schedule.advance()  # the stop may have come before the next rate was set
        else:
            self.schedule.start_epoch()
        if not resumed:
            self.source.start()
        self.epoch.open()

    def _train_window(self) -> Event | None:
        """Make one update and report it. Returns None when the epoch has no batches left."""
        window = self.counters.window = self.make_window(self.source.take(), self.source.index)
        try:
            self.update(window)
            result = window.result()
        except BaseException:
            if (result := window.result()).applied:  # the weights have changed, so it must not be run again
                self._commit(result)
            raise
        finally:
            self.counters.window = None
        self._commit(result)
        if not result.batches_on_all_ranks:
            self.source.refuse_empty_pass()
            return None
        self.hooks.report(run=self.run, event=result.event)
        if result.skips:
            self.nonfinite.report_skips(window.steps, window.turns)
        return result.event

    def _commit(self, result: WindowResult) -> None:
        self.source.advance(result.batches)
        if result.batches_on_all_ranks:
            self.counters.global_train_step += result.batches_on_all_ranks  # it counts batches, not updates
            self.counters.updates += result.applied
            self.counters.skipped += result.skips
            self.epoch.add(result)

    def _between_windows(self) -> None:
        asked, self.requests.save = self.requests.save, False
        decision = self.agree(save=self.store.is_due(self.epoch.windows) or asked)
        self.schedule.advance()
        if decision.stop:
            raise Stopped
        self._evaluate_and_save(decision.save)

    def agree(self, save: bool = False) -> Decision:
        """Settle with the other ranks whether to stop, whether to save, and how far the epoch has got."""
        decision = self.strategy.decide(Decision(self.requests.stop, save, self.run.epoch_continuous))
        self.run.epoch_continuous = decision.epoch_continuous  # that of the furthest rank
        return decision

    def _evaluate_and_save(self, save_is_due: bool) -> None:
        """Evaluate if `eval_every` says so. Save if that is due, or if the scores are among the best."""
        if self.validation.is_due(self.epoch.windows):
            scores = self.validation.evaluate(self.epoch.windows, is_last=self.epoch.reached_max_updates)
            if save_is_due or self.store.is_best(self.run.global_train_step, scores):
                self.store.save(scores)
            self._stop_if_requested()
        elif save_is_due:
            self.store.save()

    def _close_epoch(self) -> None:
        scores = self.validation.evaluate(self.epoch.windows, is_last=self.epoch.is_last)
        record = self.epoch.close(scores)
        if self.epoch.phase == "done":  # not if `max_updates` has cut it short
            self.schedule.end_epoch(scores)
        self.hooks.report(run=self.run, event=Event("epoch", "train", dict(record)))
        self.store.save(record)

    def _stop_if_requested(self) -> None:
        if self.agree().stop:
            raise Stopped
