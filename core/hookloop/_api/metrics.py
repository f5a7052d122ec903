"""Metrics as totals and counts, from which every reported mean is made."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from .._base.numbers import Number, add, read


class Sums(dict[str, tuple[Number, Number]]):
    """A total and a count for each metric."""

    def include(self, other: Mapping[str, tuple[Number, Number]]) -> None:
        for key, (total, count) in other.items():
            known = self.get(key)
            self[key] = (total, count) if known is None else (add(known[0], total), add(known[1], count))

    def plus(self, other: Sums) -> Sums:
        """The sum of the two, which changes neither. It may be `other` itself."""
        if not self:
            return other
        (both := Sums(self)).include(other)
        return both

    def of_turn(self, turn: str | None) -> Sums:
        """These sums under the names by which they are reported, such as `d/loss` for the turn `d`."""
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
        """The values of several events, in one read from the device."""
        numbers = iter(read([number for each in several for number in each.unread()]))
        return [each.take(numbers) for each in several]

    def unread(self) -> list[Number]:
        """The numbers that `take` needs, some of which may be on the device."""
        return [*chain(*self._sums.values()), *self._logs.values()] if self._values is None else []

    def take(self, numbers: Iterator[Any]) -> dict[str, float]:
        """The values, made from the next of `numbers` if that has not been done."""
        if self._values is None:
            means = zip(self._sums, numbers, numbers, strict=False)
            self._values = {key: total / count for key, total, count in means if count}
            self._values.update(zip(self._logs, map(float, numbers), strict=False))
        return self._values

    def loss_count(self) -> Number:
        """The count of the loss, or with turns of the first turn's."""
        for key, (_, count) in self._sums.items():
            if key == "loss" or key.endswith("/loss"):
                return count
        return 0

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
    """Whether a metric is the loss of a plain step function, or of a turn."""
    return name.rpartition("/")[2] == "loss"
