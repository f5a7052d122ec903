"""Evaluation and forward passes, which leave training as they found it."""

from __future__ import annotations

import logging
import math
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import torch

from .._api.failures import is_out_of_memory, note_batch, place
from .._api.metrics import Metrics, Sums, is_loss
from .._api.run import Event, Run, Step
from .._api.run_state import Pass, RunState
from .._api.step_log import StepLog
from .._base import rng
from .._base.containers import describe, map_leaves
from .._base.errors import EngineError
from .._base.modes import restoring_modes
from .._base.ranks import Ranks
from .._feed.feed import Feed
from .._feed.share import Share, require_same_stream
from .._plugins.manager import Hooks, Trace
from .._step.call import StepCall, call_in_context
from .._step.examples import ExampleCounter
from .._step.pieces import Cutter
from .._step.prepared import Preparer
from .._step.results import interpret
from .gather import Numbered, gather_on_disk
from .rounds import in_rounds
from .rows import rows
from .score import Rows, score
from .scored_weights import ScoredWeights

log = logging.getLogger("hookloop")


class Evaluator:
    """Runs the recipe's `step` and `forward` over a set of batches, in eval mode and without gradients."""

    def __init__(
        self,
        run: Run,
        hooks: Hooks,
        ranks: Ranks,
        live: RunState,
        feed: Feed,
        preparer: Preparer,
        scored: ScoredWeights,
        keep_rows: Callable[[str, Rows], None] | None,
        traced: Trace,
    ) -> None:
        self._run, self._hooks, self._ranks, self._feed = run, hooks, ranks, feed
        self._requests, self._iterating = live.requests, live.iterating
        self._preparer, self._scored, self._keep_rows = preparer, scored, keep_rows
        self._score = traced("scoring", "(recipe)", score)

    def evaluate(self, data: Iterable[Any], name: str | None = None, scored: bool = True) -> dict[str, float]:
        """All ranks' means and scores. A set with a `name` is part of training, and may raise `Stopped`."""
        run, sums, count = self._run, Sums(), 0
        found: list[Numbered] | None = [] if run.recipe.score and scored else None
        examples = ExampleCounter(self._ranks)
        with (
            rng.undisturbed(run.device, data if name else None),
            self._scored.applied(),
            self._evaluating(Pass(name, data, ())),
        ):
            share = self._feed.for_evaluation(data, run.epoch if name else None)
            self._iterating.now = Pass(name, data, tuple(self._ranks.gather(share.length)))
            for batch, counts in in_rounds(
                share,
                self._ranks,
                stop=lambda: bool(name) and self._requests.stop,
                idle=lambda: examples.decide([]),
            ):
                metrics, own, results = self._evaluate_batch(count, batch, examples, found is not None)
                if counts:
                    self._hooks.report(run=run, event=Event("step", "eval", metrics))
                    sums.include(own)
                    count += 1
                if counts and found is not None:
                    found += [(count, row) for row in results]
        if share.division.by == "stride":
            require_same_stream(share, self._ranks)
        means = self._means(sums, count, name)
        return means if found is None else means | self._scores(found, share, name, means)

    def _evaluate_batch(
        self, index: int, batch: Any, examples: ExampleCounter, with_rows: bool
    ) -> tuple[Metrics, Sums, Rows]:
        """The batch also goes through `forward` if `with_rows`, so that a score reads the data only once."""
        step, sums, found = Step("eval", index, batch, notes := StepLog(), self._run), Sums(), Rows()
        try:
            prepared = self._preparer.prepare(step, notes, examples)
            if with_rows:
                found = self._rows(replace(step, mode="forward", batch=_copied(step.batch)))
            for call in self._preparer.calls(prepared, []):
                sums.include(self._sums(call.step, notes, call.examples))
        except Exception as error:
            note_batch(error, self._run, step)
            raise
        return Metrics(sums, notes.values, "eval"), sums, found

    def _sums(self, step: Step, notes: StepLog, examples: float) -> Sums:
        def measure(part: Step, share: float) -> Sums:
            sums = Sums()
            for turn, result in StepCall(self._run, self._hooks, part, notes).all_turns():
                if result is not None:
                    sums.include(interpret(self._run, result, examples * share).sums.of_turn(turn))
            return sums

        whole = Sums()
        for part in self._in_halves(measure, step):
            whole.include(part)
        return whole

    def _rows(self, step: Step) -> Rows:
        def compute(part: Step, share: float) -> Rows:
            assert self._run.recipe.forward
            result = call_in_context(self._run.recipe.forward, self._run, self._hooks, part)
            return [] if result is None else rows(result, part.batch)

        return [row for part in self._in_halves(compute, step) for row in part]

    def _in_halves(self, function: Callable[[Step, float], Any], step: Step, share: float = 1) -> list[Any]:
        """The function's result for the batch, or for its halves, and theirs, as long as memory runs out."""
        batch = _copied(step.batch)
        try:
            return [function(step, share)]
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # which frees the memory of the attempt
            failure = error
        halves = Cutter(self._run, self._hooks, replace(step, batch=batch)).halves(failure)
        log.warning("out of memory in %s: splitting %s", place(self._run, step), describe(step.batch))
        return [each for half, part in halves for each in self._in_halves(function, half, share * part)]

    def _scores(
        self, found: list[Numbered], share: Share, name: str | None, means: dict[str, float]
    ) -> dict[str, float]:
        with rng.undisturbed(self._run.device):
            scores: dict[str, float] = self._score(
                self._run, self._ranks, found, share, name, self._keep_rows
            )
        for key in scores.keys() & means.keys():
            raise EngineError(f"score and step both give {key!r}; rename one of them")
        return scores

    def _means(self, sums: Sums, count: int, name: str | None) -> dict[str, float]:
        whole, label = Sums(), f"eval_data {name!r}" if name else "the data to evaluate"
        counts, parts = zip(*self._ranks.gather((count, sums.plain())), strict=True)
        if not any(counts):
            raise EngineError(f"{label} is empty, or is an iterator that is exhausted: it gave no batch")
        for part in parts:
            whole.include(part)
        means = whole.means()
        losses = [means["loss"]] if "loss" in means else [means[key] for key in means if is_loss(key)]
        if not losses or not math.isfinite(sum(losses)):
            log.warning(
                "%s has no finite loss: it is %s", label, sum(losses) if losses else "a mean over nothing"
            )
        return means

    def forward(self, data: Iterable[Any], collect: bool) -> Iterator[dict[str, Any]]:
        """One dict for each sequence: this rank's as they come, or with `collect` all of them on rank 0."""
        run = self._run
        with self._scored.applied():
            with rng.undisturbed(run.device), self._evaluating(Pass(None, data, ())):
                share = self._feed.for_evaluation(data, None, together=collect)
                streams = rng.capture(run.device)
            with closing(self._forward_batches(share, streams, collect)) as found:
                yield from gather_on_disk(found, share, self._ranks) if collect else (row for _, row in found)

    def _forward_batches(self, share: Share, streams: dict[str, Any], collect: bool) -> Generator[Numbered]:
        """The caller's code runs between batches, in its own modes and with its own random numbers."""
        run, batches = self._run, enumerate(share)
        own = Pass(None, share.data, (share.length,) * run.world_size)  # ranks do not wait for each other
        while True:
            self._scored.enter()  # the caller may have trained in between
            with rng.undisturbed(run.device), self._evaluating(own):
                rng.restore(streams, run.device)
                if (numbered := next(batches, None)) is None:
                    self._ranks.wait()  # the others' batches need this rank's shards
                    break
                ready = self._forward_batch(*numbered)
                streams = rng.capture(run.device)
            try:
                yield from ((numbered[0], row) for row in ready)
            except GeneratorExit:
                self._ranks.wait()
                raise
        if collect:
            require_same_stream(share, self._ranks)

    def _forward_batch(self, index: int, batch: Any) -> Rows:
        step = Step("forward", index, batch, notes := StepLog(), self._run)
        try:
            found = self._rows(self._preparer.prepare(step, notes, None).step)
        except Exception as error:
            note_batch(error, self._run, step)
            raise
        metrics = Metrics(Sums(), notes.values, "forward")
        self._hooks.report(run=self._run, event=Event("step", "forward", metrics))
        return found

    @contextmanager
    def _evaluating(self, own: Pass) -> Iterator[None]:
        before, self._iterating.now = self._iterating.now, own
        try:
            with restoring_modes(self._run.model), torch.no_grad():  # inference mode's tensors break training
                self._run.model.eval()
                yield
        finally:
            self._iterating.now = before


def _copied(batch: Any) -> Any:
    """The batch in new containers, since the recipe's functions may pop from theirs."""
    return map_leaves(lambda leaf: leaf, batch)
