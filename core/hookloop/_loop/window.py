"""The batches of one update, and the arithmetic that weighs them by their counts."""

from __future__ import annotations

import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from .._api.metrics import Metrics, Number, Sums, interpret, scalar
from .._base.errors import EngineError
from .._optim.gradients import Gradients

_WHEN = itemgetter(1)


class Window:
    """What a window's steps have given so far. Outside training, each batch has its own."""

    __slots__ = ("_exact", "_gradients", "_size", "combiners", "divisor", "logs", "norm", "sums", "vetoes")

    def __init__(self, gradients: Gradients, size: int = 1) -> None:
        self._gradients = gradients
        self._size = size
        self._exact = size == 1
        self.sums = Sums()
        self.logs: dict[str, Number] = {}
        self.combiners: dict[str, Callable[[list[float]], float]] = {}
        self.vetoes: list[tuple[str, Any]] = []
        self.divisor: Number | None = None
        self.norm: Number | None = None

    def log(self, key: str, value: Number, combine: Callable[[list[float]], float] | None) -> None:
        if type(value) is not float:
            value = scalar(value, f"the logged {key!r}")
            if isinstance(value, Tensor):  # it is read later, and may be changed in place before then
                value = value.detach().clone()
        self.logs[key] = value
        if combine:
            self.combiners[key] = combine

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

    @property
    def count(self) -> Number:
        return self.sums["loss"][1] if "loss" in self.sums else 0

    @property
    def empty(self) -> bool:
        """Whether there is nothing to learn from, as far as is known without reading the device."""
        count = self.count
        return not isinstance(count, Tensor) and not count

    def share(self, total: Tensor) -> Tensor:
        """A batch's part of the window's mean, before the window's count is known.

        Dividing by a power of two near that count keeps float16 in range and loses no bit.
        """
        if self.divisor is None:
            count = _nonzero(self.count)
            self.divisor = count if self._exact else _power_of_two(count * self._size)
        return total if not isinstance(self.divisor, Tensor) and self.divisor == 1 else total / self.divisor

    def settle_divisor(self, count: float) -> None:
        """Switch to the divisor that every rank derives from their common count."""
        common = _power_of_two(count)
        if self.divisor is not None:
            self._gradients.divide(common / self.divisor)
        self.divisor, self._exact = common, False

    def correct(self, count: Number) -> None:
        """Turn the gradients into those of the mean over `count`."""
        if not self._exact and self.divisor is not None:
            self._gradients.divide(_nonzero(count) / self.divisor)

    def grad_norm(self) -> Number:
        if self.norm is None:
            self.norm = self._gradients.norm()
        return self.norm

    def fetch(self) -> None:
        """The update's one read from the device: sums, logs, vetoes and the norm."""
        logs, vetoes = self.logs, self.vetoes
        self.norm, *numbers = self.sums.fetch([self.norm, *logs.values(), *map(_WHEN, vetoes)])
        logs.update(zip(logs, numbers, strict=False))
        if vetoes:
            self.vetoes = [(v[0], when) for v, when in zip(vetoes, numbers[len(logs) :], strict=True)]

    @property
    def veto(self) -> str | None:
        if not self.vetoes:
            return None
        if any(isinstance(when, Tensor) for _, when in self.vetoes):
            self.fetch()
        return next((reason or "skipped" for reason, when in self.vetoes if when), None)

    def metrics(self) -> Metrics:
        return Metrics(self.sums, self.logs)


def _nonzero(count: Number) -> Number:
    return count.masked_fill(count == 0, 1) if isinstance(count, Tensor) else count or 1


def _power_of_two(number: Number) -> Number:
    """The smallest one that is not less than `number`."""
    if isinstance(number, Tensor):
        return torch.exp2(number.float().log2().ceil())
    return math.ldexp(1.0, math.ceil(math.log2(number)))
