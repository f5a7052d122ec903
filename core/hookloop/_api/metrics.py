"""Totals over counts, and what a step function's result means."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.containers import describe
from .._base.errors import EngineError
from .._base.numbers import Number, add, detached, read, scalar
from .recipe import Mean


class Sums(dict[str, tuple[Number, Number]]):
    """A total and a count for each metric."""

    def include(self, other: Mapping[str, tuple[Number, Number]]) -> None:
        for key, (total, count) in other.items():
            known = self.get(key)
            self[key] = (total, count) if known is None else (add(known[0], total), add(known[1], count))

    def plus(self, other: Sums) -> Sums:
        """Changes neither, and may be `other` itself."""
        if not self:
            return other
        (both := Sums(self)).include(other)
        return both

    def of_turn(self, turn: str | None) -> Sums:
        """Under the names by which they are reported."""
        return self if turn is None else Sums({f"{turn}/{key}": pair for key, pair in self.items()})

    def fetch(self, extra: list[Any]) -> list[Any]:
        """Bring these sums to the host, and `extra` with them in the same read."""
        numbers = iter(read([*chain(*self.values()), *extra]))
        for key in self:
            self[key] = (next(numbers), next(numbers))
        return list(numbers)

    def plain(self) -> dict[str, tuple[Any, Any]]:
        self.fetch([])
        return dict(self)

    def means(self, prefix: str = "") -> dict[str, float]:
        return {prefix + key: total / count for key, (total, count) in self.plain().items() if count}


class Metrics(Mapping[str, float]):
    """An event's numbers, which are read on first use."""

    __slots__ = ("_logs", "_sums", "_values")

    def __init__(self, sums: Sums, logs: dict[str, Number], mode: str = "train") -> None:
        if not logs.keys().isdisjoint(sums):  # `lr`, say: the step function's goes by its name in the history
            sums = Sums({f"{mode}/{k}" if k in logs and not is_loss(k) else k: v for k, v in sums.items()})
        self._sums, self._logs = sums, logs
        self._values: dict[str, float] | None = None

    @staticmethod
    def fetch(several: list[Metrics]) -> list[dict[str, float]]:
        """Their values, in one read for all of them."""
        unread = [each for each in several if each._values is None]
        pairs = [number for each in unread for pair in each._sums.values() for number in pair]
        numbers = read(pairs + [number for each in unread for number in each._logs.values()])
        sums, logs = iter(numbers), map(float, numbers[len(pairs) :])
        for each in unread:
            means = zip(each._sums, sums, sums, strict=False)
            each._values = {key: total / count for key, total, count in means if count}
            each._values.update(zip(each._logs, logs, strict=False))
        return [each._values or {} for each in several]

    def as_dict(self) -> dict[str, float]:
        return self._values or self.fetch([self])[0]

    def __getitem__(self, key: str) -> float:
        logged = self._logs.get(key)
        return logged if type(logged) is float else self.as_dict()[key]

    def __contains__(self, key: object) -> bool:
        return key in self._logs or (key in self._sums and key in self.as_dict())

    def __iter__(self) -> Iterator[str]:
        return iter(self.as_dict())

    def __len__(self) -> int:
        return len(self.as_dict())

    def __repr__(self) -> str:
        return repr(self.as_dict())


def is_loss(name: str) -> bool:
    """A plain step's, or a turn's."""
    return name.rpartition("/")[2] == "loss"


def interpret(result: Any, warn: Callable[[str], None], weight: float = 1) -> tuple[Number, Sums]:
    """The loss's total, still in the graph, and each metric's total and count.

    A bare scalar counts as `weight` batches.
    """
    if isinstance(result, tuple | list):
        raise EngineError(
            f"the step function's loss must be a scalar, not {describe(result)}; return Mean(total, count) "
            'for a sum and its count, or {"loss": ..., "other": ...} for several values'
        )
    if isinstance(result, Tensor | Mean) or not isinstance(result, Mapping):
        result = {"loss": result}
    elif "loss" not in result:
        raise EngineError(f"the step function's result has no 'loss'; its keys are {list(result)}")
    sums = Sums()
    loss: Number = 0.0
    for key, value in result.items():
        if isinstance(value, Mean):
            total = scalar(value.total, f"the total of the step function's {key}")
            count = detached(scalar(value.count, f"the count of the step function's {key}"))
            if not isinstance(count, Tensor) and not count >= 0:
                raise EngineError(f"the count of the step function's {key} must be 0 or more, not {count}")
        elif key == "loss" or is_metric(key, value):
            total, count = scalar(value, f"the step function's {key}"), weight
            total = total if weight == 1 else total * weight
        else:
            if callable(getattr(value, "compute", None)):
                warn(
                    f"the step function's {key!r} is a metric object, which is not reported; return a Mean, "
                    "or compute what is no mean in the recipe's `score`"
                )
            continue  # logits and the like
        if key == "loss":
            loss = total
        sums[str(key)] = (_counted(detached(total), count), count)
    return loss, sums


def is_metric(key: Any, value: Any) -> bool:
    """Whether a value in a step's result is a bare scalar."""
    if isinstance(value, Tensor):
        return value.numel() == 1 and key != "logits"  # those of a batch of one
    return isinstance(value, Real) or (
        isinstance(value, np.ndarray | np.generic) and value.size == 1 and value.dtype.kind in "biuf"
    )


def _counted(total: Number, count: Number) -> Number:
    """A total over nothing is 0, even when it was made as an empty mean (NaN) times its count."""
    if isinstance(count, Tensor):
        return torch.where(count != 0, total, 0)
    return total if count else 0.0
