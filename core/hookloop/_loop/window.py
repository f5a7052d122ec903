"""The batches of one update, and the arithmetic that weighs them by their counts."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._api.metrics import Metrics, Sums, interpret
from .._api.run import Step
from .._api.step_log import StepLog
from .._base.errors import EngineError
from .._base.numbers import Number
from .._optim.gradients import Gradients


class Window:
    """`Update` makes one for each update, and calls its methods in the order in which they stand here."""

    __slots__ = ("_divisor", "_exact", "_gradients", "has_gradients", "log", "size", "steps", "sums")

    def __init__(self, gradients: Gradients, size: int) -> None:
        self._gradients = gradients
        self._divisor: Number | None = None
        self._exact = size == 1  # whether the divisor is the count itself
        self.size = size
        """This rank's number of batches."""
        self.steps: list[Step] = []
        self.sums = Sums()
        self.log = StepLog(gradients.norm)
        self.has_gradients = False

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
        total, sums = interpret(result)
        count = sums["loss"][1]
        self.sums.include(sums)
        if isinstance(total, Tensor) and total.requires_grad:
            return total if isinstance(count, Tensor) or count else None
        if count:
            raise EngineError(
                "the step function's loss does not depend on a trainable parameter: look for item(), "
                "detach(), no_grad() or a frozen model, or return None to leave the batch out"
            )
        return None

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

    def metrics(self) -> Metrics:
        return Metrics(self.sums, self.log.values)


def _nonzero(count: Number) -> Number:
    return count.masked_fill(count == 0, 1) if isinstance(count, Tensor) else count or 1


def _power_of_two(number: Number) -> Number:
    """The smallest one that is not less than `number`."""
    if isinstance(number, Tensor):
        return torch.exp2(number.float().log2().ceil())
    return math.ldexp(1.0, math.ceil(math.log2(number)))
