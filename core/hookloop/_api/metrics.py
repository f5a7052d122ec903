"""Totals over counts, which is what every reported number is."""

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
