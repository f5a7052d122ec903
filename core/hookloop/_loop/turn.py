"""One turn of a window: the losses that make one optimizer step, weighed by their counts."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._api.metrics import Sums
from .._api.run import Run, Step
from .._api.step_log import Skip, StepLog
from .._base.errors import EngineError
from .._base.numbers import Number, read
from .._optim.gradients import Gradients
from .._step.call import StepCall
from .._step.results import Result, interpret
from .._step.turns import END, require_same_turn


class Tally(NamedTuple):
    """What a turn has taken in: on this rank as a strategy gets it, and on all ranks as it returns it."""

    name: str | None
    batches: int
    loss_count: Number | None
    """The sum of the losses' counts, or None before the first loss."""
    divided_for: float | None = None
    """The count from which all ranks have derived one divisor, if they have."""


class Reading(NamedTuple):
    """A turn's numbers on one rank, once they have been read from the device."""

    sums: dict[str, tuple[Number, Number]]
    norm: Any
    log: tuple[Any, ...]


class Turn:
    """The sums of one turn, and the arithmetic that makes its gradients those of the mean loss.

    The turn's count is not known until its last batch, so each loss is first divided by a guess. The guess
    is a power of two, which keeps float16 in range and can be corrected later without losing a bit.
    """

    def __init__(self, run: Run, gradients: Gradients, log: StepLog, size: int, reads_counts: bool) -> None:
        self._run, self._gradients, self._size, self._reads_counts = run, gradients, size, reads_counts
        self._divisor: Number | None = None
        self._is_exact = size == 1
        """Whether the divisor is the count itself, as it is for a single batch in one piece."""
        self._totals: list[tuple[Step, Number]] = []
        self._is_named = False
        self.name: str | None = END
        """The optimizer's name, None for a plain step function, or `END` if there was no such turn."""
        self.log = log
        self.sums = Sums()
        self.batches_on_all_ranks = 0
        self.has_gradients = False
        self.unread_counts: list[Tensor] = []
        self.stepped = False
        """Whether an optimizer may have changed the weights."""
        self.skip: Skip | None = None

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to learn from, as far as is known without reading the device."""
        count = self.sums["loss"][1] if "loss" in self.sums else 0
        return not isinstance(count, Tensor) and not count

    def tally(self) -> Tally:
        return Tally(self.name, self._size, self.sums["loss"][1] if "loss" in self.sums else None)

    def add(self, call: StepCall, name: str | None, returned: Any) -> Result | None:
        """Take in what a call has returned. Gives it back if it has a loss to backpropagate."""
        self._name(name)
        self._is_exact = self._is_exact and call.share == 1
        if returned is None:
            return None
        result = interpret(self._run, returned, call.examples)
        total, count = result.sums["loss"]
        self.sums.include(result.sums)
        self._totals.append((call.step, total))
        if isinstance(result.loss, Tensor) and result.loss.requires_grad:
            return None if self._adds_nothing(result.loss, count) else result
        if count:
            raise EngineError(
                "the step function's loss does not depend on a trainable parameter: look for item(), "
                "detach(), no_grad() or a frozen model, or return None to leave the batch out"
            )
        return None

    def _name(self, name: str | None) -> None:
        """Record which optimizer this turn updates. Every batch of the window must name the same one."""
        if self._is_named:
            require_same_turn(self.name, name)
        self.name, self._is_named = name, True
        if name is not None and name != END:
            self.log.name_turn(name)
            self._gradients.select(name)

    def _adds_nothing(self, loss: Tensor, count: Number) -> bool:
        """A loss over nothing may be NaN, and its gradients would spoil those of the other batches."""
        if not isinstance(count, Tensor):
            return not count
        if self._is_exact and self._run.world_size == 1:  # there are no other batches
            return False
        if count.is_cpu or self._reads_counts:
            return bool(np.asarray((count == 0).to("cpu"))) and not loss.isfinite()
        self.unread_counts.append(count)
        return False

    def divide_for(self, count: float) -> None:
        """Switch to the divisor that all ranks derive from `count`, so that their gradients can be summed."""
        common = _power_of_two(count)
        if self._divisor is not None:
            self._gradients.divide(common / self._divisor)
        self._divisor, self._is_exact = common, False

    def scaled(self, result: Result, share: float) -> Tensor:
        """The loss to backpropagate: the total of a call with `share` of its batch, over the divisor."""
        if self._divisor is None:
            count = _nonzero(self.sums["loss"][1])
            if not self._is_exact:  # the factor stays outside, so that equal batches are divided exactly
                count = result.factor * _power_of_two(count / result.factor * (self._size / share))
            self._divisor = count
        divisor = self._divisor if result.factor == 1 else self._divisor / result.factor
        loss: Tensor = result.loss  # type: ignore[assignment]
        return loss if not isinstance(divisor, Tensor) and divisor == 1 else loss / divisor

    def normalize(self, total: Tally) -> None:
        """Correct the gradients for the count on all ranks, now that it is known."""
        self._name(total.name)  # a rank without a batch learns it from the others
        self.batches_on_all_ranks, count = total.batches, total.loss_count
        self.has_gradients = isinstance(count, Tensor) or bool(count and count > 0)
        if total.divided_for:
            self._divisor, self._is_exact = _power_of_two(total.divided_for), False
        if count is not None and not self._is_exact and self._divisor is not None:
            self._gradients.divide(_nonzero(count) / self._divisor)

    def read_from_device(self, *, norm: bool) -> None:
        """Make the turn's one read from the device: sums, logged values, vetoes and the gradients' norm."""
        if norm:
            self.log.grad_norm()
        self.log.take(self.sums.fetch(self.log.numbers()))

    def reading(self) -> Reading:
        return Reading(dict(self.sums), self.log.norm, self.log.summary())

    def merge(self, readings: list[Reading]) -> None:
        """Take on the sums, the vetoes and the norm of all ranks."""
        sums, norms, logs = zip(*readings, strict=True)
        self.sums = Sums()
        for part in sums:
            self.sums.include(part)
        self.log.merge(list(logs))
        self.log.reset_norm(next((norm for norm in norms if norm and not math.isfinite(norm)), norms[0]))

    def set_stepped(self, stepped: bool) -> None:
        self.stepped = stepped

    def end(self, skip: Skip | None) -> None:
        self.skip = skip and skip._replace(turn=self.name)

    def nonfinite_steps(self) -> list[Step]:
        """The batches, or their pieces, whose loss was not finite on this rank."""
        totals = read([total for _, total in self._totals])
        return [each[0] for each, total in zip(self._totals, totals, strict=True) if not math.isfinite(total)]


def _nonzero(count: Number) -> Number:
    return count.masked_fill(count == 0, 1) if isinstance(count, Tensor) else count or 1


def _power_of_two(number: Number) -> Number:
    """The smallest power of two that is not less than `number`."""
    if isinstance(number, Tensor):
        return torch.exp2(number.float().log2().ceil())
    return math.ldexp(1.0, math.ceil(math.log2(number)))
