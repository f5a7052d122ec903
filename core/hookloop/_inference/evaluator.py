"""Evaluation and forward passes, which leave training as they found it."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data import DistributedSampler

from .._api.metrics import Metrics, Sums, interpret
from .._api.run import Event, Mode, Run, Step
from .._api.step_log import StepLog
from .._base import rng
from .._base.containers import describe, mover
from .._base.errors import EngineError
from .._base.loaders import length, one_pass, set_epoch
from .._base.ranks import Ranks
from .._optim.gradients import Gradients
from .._plugins.manager import Plugins
from .._plugins.step_function import call_in_context, is_out_of_memory, note_batch, place
from .rows import halves, rows

log = logging.getLogger("hookloop")

Take = Callable[[Step, Any, float], Sums]

_ROUND = 16  # batches between two agreements of the ranks on whether to go on


class Evaluator:
    def __init__(self, run: Run, plugins: Plugins, ranks: Ranks, gradients: Gradients) -> None:
        self._run, self._plugins, self._ranks, self._gradients = run, plugins, ranks, gradients
        self._move = mover(run.device)
        self._seen: WeakSet[Any] = WeakSet()

    def evaluate(self, data: Iterable[Any], name: str | None = None) -> dict[str, float] | None:
        """The means over all ranks. A set with a `name` is part of training, and a stop gives None."""
        run, sums, count = self._run, Sums(), 0
        size = _ROUND if run.world_size > 1 else 1

        def take(step: Step, result: Any, weight: float) -> Sums:
            return Sums() if result is None else interpret(result, run._warn_once, weight)[1]

        self._warn_of_uneven_sampler(getattr(data, "sampler", None))
        with rng.undisturbed(run.device, data if name else None):
            if name:
                set_epoch(data, run.epoch)
            with self._evaluating(data, self._ranks.gather(length(data))):
                batches = one_pass(iter(data))
                for first in itertools.count(0, size):
                    for batch in itertools.islice(batches, size):
                        sums.include(self._step("eval", count, batch, run.recipe.step, take))
                        count += 1
                    states = self._ranks.gather((count == first + size, run._stopping))
                    if not any(more for more, _ in states):
                        break
                    if name and any(stop for _, stop in states):
                        return None
        return self._means(sums, count, name)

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
        if not math.isfinite(means.get("loss", math.nan)):
            log.warning("%s has no finite loss: it is %s", label, means.get("loss", "a mean over nothing"))
        return means

    def forward(self, data: Iterable[Any], function: Callable[[Any, Any], Any]) -> Iterator[dict[str, Any]]:
        """One dict per sequence. The caller's code runs between batches, and sees nothing changed."""
        run, ready = self._run, list[dict[str, Any]]()

        def take(step: Step, result: Any, weight: float) -> Sums:
            if result is not None:
                ready.extend(rows(result, step.batch))
            return Sums()

        streams = rng.capture(run.device)
        lengths = [length(data)] * run.world_size  # ranks do not wait for each other here
        batches = enumerate(itertools.chain.from_iterable([data]))  # calls `iter` at the first `next`
        while True:
            with rng.undisturbed(run.device), self._evaluating(data, lengths):
                rng.restore(streams, run.device)
                if (numbered := next(batches, None)) is None:
                    return
                self._step("forward", *numbered, function, take)
                streams = rng.capture(run.device)
            yield from ready
            ready.clear()

    @contextmanager
    def _evaluating(self, data: Any, lengths: list[int | None]) -> Iterator[None]:
        run = self._run
        flags = [(module, module.training) for module in run.model.modules()]
        before = run.data, run.data_lengths
        run.data, run.data_lengths = data, lengths
        run.model.eval()
        try:
            with torch.no_grad():  # tensors cached under inference_mode would break training
                yield
        finally:
            run.data, run.data_lengths = before
            run.model.train(flags[0][1])  # a module may do more in `train` than set its flag
            for module, training in flags:
                module.training = training

    def _step(self, mode: Mode, index: int, batch: Any, function: Any, take: Take) -> Sums:
        run, plugins = self._run, self._plugins
        step = Step(mode, index, batch, notes := StepLog(self._gradients.norm))
        try:
            step.batch = self._move(batch)
            if plugins.pre_step:
                plugins.pre_step(run=run, step=step)
            sums = self._call_or_split(function, step, take, 1)
        except Exception as error:
            note_batch(error, run, step)
            raise
        if plugins.report:
            plugins.report(run=run, event=Event("step", mode, Metrics(sums, notes.values, mode)))
        return sums

    def _call_or_split(self, function: Any, step: Step, take: Take, weight: float) -> Sums:
        try:
            result = call_in_context(function, self._run, self._plugins, step)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if not (parts := halves(step.batch)):
                error.add_note(
                    "Out of memory, and the batch is one sequence or its tensors are not batch-first."
                )
                raise
        else:
            return take(step, result, weight)
        # Only now, with the exception gone, is the memory of the failed attempt free.
        log.warning("out of memory in %s: splitting %s", place(self._run, step), describe(step.batch))
        sums = Sums()
        for part, share in parts:
            sums.include(self._call_or_split(function, replace(step, batch=part), take, weight * share))
        return sums
