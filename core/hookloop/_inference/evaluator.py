"""Evaluation and forward passes, which leave training as they found it."""

from __future__ import annotations

import itertools
import logging
import math
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data import DistributedSampler

from .._api.failures import is_out_of_memory, note_batch, place
from .._api.metrics import Metrics, Sums, interpret, is_loss
from .._api.run import Event, Mode, Run, Step
from .._api.step_log import StepLog
from .._base import rng
from .._base.containers import describe, map_leaves, mover
from .._base.errors import EngineError
from .._base.loaders import length, one_pass, set_epoch
from .._base.modes import restoring_modes
from .._base.ranks import Ranks
from .._optim.gradients import Gradients
from .._plugins.manager import Plugins
from .._step.step_function import StepCall, call_in_context
from .rows import rows
from .score import Rows, score
from .scored_weights import ScoredWeights

log = logging.getLogger("hookloop")

Take = Callable[[Step, Any, float], Sums]

_ROUND = 16  # batches between two agreements of the ranks on whether to go on


def _collector(found: Rows) -> Take:
    def take(step: Step, result: Any, weight: float) -> Sums:
        if result is not None:
            found.extend(rows(result, step.batch))
        return Sums()

    return take


class Evaluator:
    def __init__(
        self,
        run: Run,
        plugins: Plugins,
        ranks: Ranks,
        gradients: Gradients,
        keep_rows: Callable[[str, Rows], None],
    ) -> None:
        self._run, self._plugins, self._ranks, self._gradients = run, plugins, ranks, gradients
        self._keep_rows = keep_rows
        self.scored = ScoredWeights(run, plugins)
        self._move = mover(run.device)
        self._seen: WeakSet[Any] = WeakSet()

    def evaluate(self, data: Iterable[Any], name: str | None = None) -> dict[str, float] | None:
        """All ranks' means and scores. A set with a `name` is part of training, and a stop gives None."""
        run, sums, count = self._run, Sums(), 0
        found: Rows | None = [] if run.recipe.score else None
        size = _ROUND if run.world_size > 1 else 1

        def take(step: Step, result: Any, weight: float) -> Sums:
            return Sums() if result is None else interpret(result, run._warn_once, weight)[1]

        self._warn_of_uneven_sampler(getattr(data, "sampler", None))
        with rng.undisturbed(run.device, data if name else None):
            if name:
                set_epoch(data, run.epoch)
            with self.scored.applied(), self._evaluating(data, self._ranks.gather(length(data))):
                batches = one_pass(iter(data))
                for first in itertools.count(0, size):
                    for batch in itertools.islice(batches, size):
                        sums.include(self._step("eval", count, batch, run.recipe.step, take, found))
                        count += 1
                    states = self._ranks.gather((count == first + size, run._stopping))
                    if not any(more for more, _ in states):
                        break
                    if name and any(stop for _, stop in states):
                        return None
        means = self._means(sums, count, name)
        return means if found is None else means | self._scores(found, data, name, means)

    def _scores(self, found: Rows, data: Any, name: str | None, means: dict[str, float]) -> dict[str, float]:
        def keep(whole: Rows) -> None:
            if name:
                self._keep_rows(name, whole)

        with rng.undisturbed(self._run.device):
            scores = score(self._run, self._ranks, found, data, keep)
        for key in scores.keys() & means.keys():
            raise EngineError(f"score and step both give {key!r}; rename one of them")
        return scores

    def _warn_of_uneven_sampler(self, sampler: Any) -> None:
        if isinstance(sampler, DistributedSampler) and sampler not in self._seen:
            self._seen.add(sampler)
            if (size := length(sampler.dataset)) != sampler.total_size:
                log.warning(
                    "evaluation is not exact: its DistributedSampler gives %d items for %s; "
                    "use sampler=range(rank, len(dataset), world_size) or hookloop.data.Batches",
                    sampler.total_size,
                    size,
                )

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

    def forward(self, data: Iterable[Any], function: Callable[[Any, Any], Any]) -> Iterator[dict[str, Any]]:
        """One dict per sequence. The caller's code runs between batches, in its own modes and streams."""
        run, ready = self._run, Rows()
        take = _collector(ready)
        streams = rng.capture(run.device)
        lengths = [length(data)] * run.world_size  # ranks do not wait for each other here
        batches = enumerate(itertools.chain.from_iterable([data]))  # calls `iter` at the first `next`
        with self.scored.applied():
            while True:
                self.scored.enter()  # the caller may have trained in between
                with rng.undisturbed(run.device), self._evaluating(data, lengths):
                    rng.restore(streams, run.device)
                    if (numbered := next(batches, None)) is None:
                        self._ranks.wait()  # the others' batches need this rank's shards
                        return
                    self._step("forward", *numbered, function, take)
                    streams = rng.capture(run.device)
                try:
                    yield from ready
                except GeneratorExit:
                    self._ranks.wait()
                    raise
                ready.clear()

    @contextmanager
    def _evaluating(self, data: Any, lengths: list[int | None]) -> Iterator[None]:
        run = self._run
        before = run.data, run.data_lengths
        run.data, run.data_lengths = data, lengths
        try:
            # Tensors cached under inference_mode would break training.
            with restoring_modes(run.model), torch.no_grad():
                run.model.eval()
                yield
        finally:
            run.data, run.data_lengths = before

    def _step(
        self, mode: Mode, index: int, batch: Any, function: Any, take: Take, found: Rows | None = None
    ) -> Sums:
        """With `found`, the batch also goes through `forward`, so that a score reads the data only once."""
        run, plugins = self._run, self._plugins
        step = Step(mode, index, batch, notes := StepLog(self._gradients.norm))
        try:
            sums, pieces = Sums(), self._pieces(step)
            if found is not None:  # either function may pop from its batch
                twin = replace(step, mode="forward", batch=map_leaves(lambda leaf: leaf, step.batch))
                self._call_or_split(run.recipe.forward, twin, _collector(found), 1)
            for piece, weight in pieces:
                sums.include(self._call_or_split(function, piece, take, weight))
        except Exception as error:
            note_batch(error, run, step)
            raise
        if plugins.report:
            plugins.report(run=run, event=Event("step", mode, Metrics(sums, notes.values, mode)))
        return sums

    def _pieces(self, step: Step) -> Iterator[tuple[Step, float]]:
        """The batch after `pre_step`, or what a plugin cuts it into, each with its share of the sequences."""
        run, plugins = self._run, self._plugins
        if step.mode == "eval" and plugins.split_batch:
            from .._step.pieces import Cutter

            cutter = Cutter.after_pre_step(run, plugins, step)
            if plan := cutter.plan([]):
                return ((replace(step, batch=batch), weight) for batch, weight in map(cutter.cut, plan))
        else:
            step.batch = self._move(step.batch)
            if plugins.pre_step:
                plugins.pre_step(run=run, step=step)
        return iter([(step, 1)])

    def _call_or_split(self, function: Any, step: Step, take: Take, weight: float) -> Sums:
        run, plugins, sums = self._run, self._plugins, Sums()
        batch = map_leaves(lambda leaf: leaf, step.batch)  # the function may pop from its own
        try:
            if step.mode == "eval":
                for turn, result in StepCall(run, plugins, step).all_turns():
                    sums.include(take(step, result, weight).of_turn(turn))
                return sums
            return take(step, call_in_context(function, run, plugins, step), weight)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # which frees the memory of the attempt
            failure = error
        from .._step.pieces import Cutter

        halves, sums = Cutter(run, plugins, replace(step, batch=batch)).halves(failure), Sums()
        log.warning("out of memory in %s: splitting %s", place(run, step), describe(step.batch))
        for half, share in halves:
            sums.include(self._call_or_split(function, half, take, weight * share))
        return sums
