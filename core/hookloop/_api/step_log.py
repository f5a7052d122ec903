"""What plugins say through a `Step`: logged values, and vetoes of the update."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .._base.numbers import Number, read, scalar

Combine = Callable[[list[float]], float]


class Skip(NamedTuple):
    """Why an update was not applied."""

    reason: str
    nonfinite: bool = False
    """Whether the check for non-finite values has decided it, rather than a plugin's veto."""
    turn: str | None = None

    def __str__(self) -> str:
        return self.reason if self.turn is None else f"{self.reason} in turn {self.turn!r}"


class StepLog:
    """The logged values and the vetoes of one window. Outside training, each batch has its own."""

    __slots__ = ("_combiners", "_measure_norm", "_standing", "_vetoes", "norm", "turn", "values")

    def __init__(self, measure_norm: Callable[[], Number] = float) -> None:
        self._measure_norm = measure_norm
        self._combiners: dict[str, Combine] = {}
        self._vetoes: list[tuple[str, Any]] = []
        self._standing: list[tuple[str, Any]] = []
        """The vetoes that were given outside any turn, and so hold for all turns."""
        self.turn: str | None = None
        self.values: dict[str, Number] = {}
        self.norm: Number | None = None
        """The gradients' norm, from when it is measured until they change."""

    def log(self, key: str, value: Number, combine: Combine | None = None) -> None:
        if self.turn is not None:
            key = f"{self.turn}/{key}"
        if type(value) is not float:
            value = scalar(value, f"the logged {key!r}")
            if isinstance(value, Tensor):  # it is read later, and may be changed in place before then
                value = value.detach().clone()
        self.values[key] = value
        if combine:
            self._combiners[key] = combine

    def veto(self, reason: str, when: bool | Tensor) -> None:
        self._vetoes.append((reason or "skipped", when))
        if self.turn is None:
            self._standing.append(self._vetoes[-1])

    def begin_turn(self) -> None:
        """Forget the norm and the vetoes of the turn before."""
        self._vetoes, self.norm, self.turn = self._standing.copy(), None, None

    def name_turn(self, name: str | None) -> None:
        """Attribute what is logged and vetoed from now on to this turn."""
        self.turn = name

    def reset_norm(self, norm: Number | None) -> None:
        """Replace the norm after the gradients have changed. With None it is measured when it is needed."""
        self.norm = norm

    def first_veto(self) -> str | None:
        if not self._vetoes:
            return None
        if any(isinstance(when, Tensor) for _, when in self._vetoes):
            self.take(read(self.numbers()))
        return next((reason for reason, when in self._vetoes if when), None)

    def grad_norm(self) -> Number:
        if self.norm is None:
            self.norm = self._measure_norm()
        return self.norm

    def numbers(self) -> list[Any]:
        """All numbers that may be on the device, so that they can be read together with others."""
        return [self.norm, *self.values.values(), *[when for _, when in self._vetoes]]

    def take(self, numbers: list[Any]) -> None:
        """Replace what `numbers()` gave by the values that were read."""
        self.norm, *rest = numbers
        self.values.update(zip(self.values, rest, strict=False))
        if self._vetoes:
            whens = rest[len(self.values) :]
            self._vetoes = [(reason, when) for (reason, _), when in zip(self._vetoes, whens, strict=True)]

    def summary(self) -> tuple[Any, ...]:
        """What the other ranks' `merge` needs of this log."""
        return self.values, self._combiners, self.first_veto()

    def merge(self, summaries: list[tuple[Any, ...]]) -> None:
        """Take on every rank's vetoes, and the values that this rank lacks or that are to be combined."""
        values, combiners, vetoes = zip(*summaries, strict=True)
        self.values = {key: value for part in [*reversed(values), self.values] for key, value in part.items()}
        for key, combine in {key: each for part in combiners for key, each in part.items()}.items():
            self.values[key] = combine([part[key] for part in values if key in part])
        self._vetoes = [(reason, True) for reason in vetoes if reason]
