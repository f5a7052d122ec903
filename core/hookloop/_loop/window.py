"""The batches of one update, and the arithmetic that weighs them by their counts."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._api.metrics import Metrics, Sums, interpret
from .._api.run import Run, Step
from .._api.step_log import Skip, StepLog
from .._base.errors import EngineError
from .._base.numbers import Number
from .._optim.gradients import Gradients
from .._step.step_function import END, StepCall


class Window:
    """`Update` makes one for each update. In each turn it calls these methods, in this order."""

    def __init__(
        self, run: Run, gradients: Gradients, batches: list[Any], index: int, reads_counts: bool
    ) -> None:
        self._run, self._gradients, self._reads_counts = run, gradients, reads_counts
        self.log = log = StepLog(gradients.norm)
        self.steps = [Step("train", number, batch, log) for number, batch in enumerate(batches, index)]
        # A rank that has run out of data still takes part in the update.
        self.last_step = self.steps[-1] if batches else Step("train", index, None, log)
        self.size = self.size_on_all_ranks = len(batches)
        self.first_step = run.global_train_step
        self.calls: dict[Step, list[StepCall]] = {}
        """For each batch that has begun: one call, or one for each of its pieces."""
        self.running: StepCall | None = None
        self.unread_counts: list[Tensor] = []
        self.reported = self.learnt = Sums()
        """Of the turns that have ended, and of those among them that were applied."""
        self.skips: list[Skip] = []
        self.stepped = False
        """Whether an optimizer may have changed the weights in this turn."""

    def begin_turn(self) -> None:
        self.turn: str | None = END
        self.sums = Sums()
        self.is_full = self.has_gradients = self._named = False
        self._divisor: Number | None = None
        self._exact = self.size == 1  # whether the divisor is the count itself
        self.log.next_turn()

    def name_turn(self, turn: str | None) -> None:
        """By a batch of this rank, or of another."""
        if self._named and turn != self.turn:
            raise EngineError(
                f"one batch of a window yields {self.turn!r} where another yields {turn!r}; all of them, on "
                "all ranks, must yield the same names in the same order. A loss of None sits a turn out"
            )
        self.turn, self._named = turn, True
        if turn is not None and turn != END:
            self.log.turn = turn
            self._gradients.select(self._run._optimizer_names.index(turn))

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        run = self._run
        return (
            run.optimizers if self.turn is None else [run.optimizers[run._optimizer_names.index(self.turn)]]
        )

    @property
    def count(self) -> Number:
        return self.sums["loss"][1] if "loss" in self.sums else 0

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to learn from, as far as is known without reading the device."""
        count = self.count
        return not isinstance(count, Tensor) and not count

    def add(self, result: Any, weight: float, last: bool) -> Tensor | None:
        """Take in the result of a batch or a piece. Returns the total to backpropagate, if there is one."""
        self.is_full, self._exact = last, self._exact and weight == 1
        if result is None:
            return None
        if type(result) is Tensor and not result.ndim and result.requires_grad and weight == 1:
            self.sums.include({"loss": (result.detach(), 1)})  # the commonest, in short
            return result
        total, sums = interpret(result, self._run._warn_once, weight)
        count = sums["loss"][1]
        self.sums.include(sums)
        if isinstance(total, Tensor) and total.requires_grad:
            return None if self._adds_nothing(total, count) else total
        if count:
            raise EngineError(
                "the step function's loss does not depend on a trainable parameter: look for item(), "
                "detach(), no_grad() or a frozen model, or return None to leave the batch out"
            )
        return None

    def _adds_nothing(self, total: Tensor, count: Number) -> bool:
        """A total over nothing may be NaN, and its gradients would spoil those of the other batches."""
        if not isinstance(count, Tensor):
            return not count
        if self._exact and self._run.world_size == 1:  # there are no others
            return False
        if count.is_cpu or self._reads_counts:
            return bool(np.asarray((count == 0).to("cpu"))) and not total.isfinite()
        self.unread_counts.append(count)
        return False

    def use_common_divisor(self, count: float) -> None:
        """Switch to the divisor that every rank derives from their common count."""
        common = _power_of_two(count)
        if self._divisor is not None:
            self._gradients.divide(common / self._divisor)
        self._divisor, self._exact = common, False

    def share(self, total: Tensor, weight: float) -> Tensor:
        """A batch's part of the window's mean, before the window's count is known.

        Dividing by a power of two near that count keeps float16 in range and loses no bit.
        """
        if (divisor := self._divisor) is None:
            count = _nonzero(self.count)
            divisor = self._divisor = count if self._exact else _power_of_two(count * (self.size / weight))
        return total if not isinstance(divisor, Tensor) and divisor == 1 else total / divisor

    def normalize(self, count: Number) -> None:
        """Turn the gradients into those of the mean over `count`."""
        self.has_gradients = isinstance(count, Tensor) or count > 0
        if not self._exact and self._divisor is not None:
            self._gradients.divide(_nonzero(count) / self._divisor)

    def read(self) -> None:
        """The turn's one read from the device: sums, logs, vetoes and the norm."""
        self.log.take(self.sums.fetch(self.log.numbers()))

    def summary(self) -> tuple[Any, ...]:
        """For the other ranks' `merge`."""
        self.read()
        return dict(self.sums), self.log.norm, self.log.summary()

    def merge(self, summaries: list[tuple[Any, ...]]) -> None:
        """Become the window of all ranks."""
        sums, norms, logs = zip(*summaries, strict=True)
        self.sums = Sums()
        for part in sums:
            self.sums.include(part)
        self.log.merge(list(logs))
        self.log.norm = next((norm for norm in norms if norm and not math.isfinite(norm)), norms[0])

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Around an optimizer's step. An interrupt may come at any point in it, and an error comes first."""
        before, self.stepped = self.stepped, True
        try:
            yield
        except Exception:
            self.stepped = before
            raise

    def copy(self) -> Window:
        """To run the same batches again, and leave this one's numbers as they are."""
        twin = copy.copy(self)
        twin.log, twin._reads_counts = StepLog(self._gradients.norm), True
        return twin

    def end_turn(self, skip: Skip | None) -> Skip | None:
        """Returns the skip, with the turn's name in it."""
        sums, self.stepped = self.sums.of_turn(self.turn), False
        self.reported = self.reported.plus(sums)
        if skip:
            self.skips.append(skip := skip._replace(turn=self.turn))
        elif not self.is_empty:
            self.learnt = self.learnt.plus(sums)
        return skip

    def event(self) -> tuple[Metrics, str | None]:
        """The metrics of all turns, and why any were skipped."""
        return Metrics(self.reported, self.log.values), "; ".join(map(str, self.skips)) or None


def _nonzero(count: Number) -> Number:
    return count.masked_fill(count == 0, 1) if isinstance(count, Tensor) else count or 1


def _power_of_two(number: Number) -> Number:
    """The smallest one that is not less than `number`."""
    if isinstance(number, Tensor):
        return torch.exp2(number.float().log2().ceil())
    return math.ldexp(1.0, math.ceil(math.log2(number)))
