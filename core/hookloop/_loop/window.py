"""The batches of one update, and the arithmetic that weighs them by their counts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._api.metrics import Metrics, Sums, interpret
from .._api.run import Run, Step
from .._api.step_log import StepLog
from .._base.errors import EngineError
from .._base.numbers import Number
from .._optim.gradients import Gradients


class Window:
    """`Update` makes one for each update, and calls its methods in the order in which they stand here."""

    def __init__(self, run: Run, gradients: Gradients, size: int, reads_counts: bool) -> None:
        self._run, self._gradients, self._reads_counts = run, gradients, reads_counts
        self._divisor: Number | None = None
        self._exact = size == 1  # whether the divisor is the count itself
        self.size = size
        """This rank's number of batches."""
        self.steps: list[Step] = []
        self.sums = Sums()
        self.log = StepLog(gradients.norm)
        self.unread_counts: list[Tensor] = []
        self.has_gradients = False
        self.stepped = False
        """Whether an optimizer may have changed the weights, so that the window must not be run again."""

    @property
    def count(self) -> Number:
        return self.sums["loss"][1] if "loss" in self.sums else 0

    @property
    def is_full(self) -> bool:
        return len(self.steps) == self.size

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to learn from, as far as is known without reading the device."""
        count = self.count
        return not isinstance(count, Tensor) and not count

    def new_step(self, index: int, batch: Any) -> Step:
        self.steps.append(step := Step("train", index, batch, self.log))
        return step

    def add(self, result: Any) -> Tensor | None:
        """Take in a step function's result. Returns the total to backpropagate, if there is one."""
        if result is None:
            return None
        if type(result) is Tensor and not result.ndim and result.requires_grad:  # the commonest, in short
            self.sums.include({"loss": (result.detach(), 1)})
            return result
        total, sums = interpret(result, self._run._warn_once)
        count = sums["loss"][1]
        self.sums.include(sums)
        if isinstance(total, Tensor) and total.requires_grad:
            return None if self._is_zero(count) else total
        if count:
            raise EngineError(
                "the step function's loss does not depend on a trainable parameter: look for item(), "
                "detach(), no_grad() or a frozen model, or return None to leave the batch out"
            )
        return None

    def _is_zero(self, count: Number) -> bool:
        """A total over nothing may be NaN, and its gradients would spoil those of the other batches."""
        if not isinstance(count, Tensor):
            return not count
        if self.size == 1 and self._run.world_size == 1:  # there are no others
            return False
        if count.is_cpu:
            return bool(np.asarray(count == 0))
        if self._reads_counts:
            return not count.item()
        self.unread_counts.append(count)
        return False

    def use_common_divisor(self, count: float) -> None:
        """Switch to the divisor that every rank derives from their common count."""
        common = _power_of_two(count)
        if self._divisor is not None:
            self._gradients.divide(common / self._divisor)
        self._divisor, self._exact = common, False

    def share(self, total: Tensor) -> Tensor:
        """A batch's part of the window's mean, before the window's count is known.

        Dividing by a power of two near that count keeps float16 in range and loses no bit.
        """
        if (divisor := self._divisor) is None:
            count = _nonzero(self.count)
            divisor = self._divisor = count if self._exact else _power_of_two(count * self.size)
        return total if not isinstance(divisor, Tensor) and divisor == 1 else total / divisor

    def normalize(self, count: Number) -> None:
        """Turn the gradients into those of the mean over `count`."""
        self.has_gradients = isinstance(count, Tensor) or count > 0
        if not self._exact and self._divisor is not None:
            self._gradients.divide(_nonzero(count) / self._divisor)

    def read(self) -> None:
        """The update's one read from the device: sums, logs, vetoes and the norm."""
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

    def metrics(self) -> Metrics:
        return Metrics(self.sums, self.log.values)


def _nonzero(count: Number) -> Number:
    return count.masked_fill(count == 0, 1) if isinstance(count, Tensor) else count or 1


def _power_of_two(number: Number) -> Number:
    """The smallest one that is not less than `number`."""
    if isinstance(number, Tensor):
        return torch.exp2(number.float().log2().ceil())
    return math.ldexp(1.0, math.ceil(math.log2(number)))
