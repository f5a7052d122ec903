"""Predicting which of FSDP's collectives a forward or backward pass will make."""

from collections import deque
from collections.abc import Hashable
from typing import NamedTuple


class Request(NamedTuple):
    """One of FSDP's collectives."""

    unit: int
    gradients: int = 0
    """A bit for each of the unit's parameters whose gradient is reduced, or 0 to gather the parameters."""


class Forecast:
    """Expects a pass to begin as this rank's last two passes of the same kind both began.

    A pass is a list of requests, with None wherever the ranks have waited for each other in another way, as
    in a collective of the step function's own.
    """

    def __init__(self) -> None:
        self._past: dict[Hashable, deque[list[Request | None]]] = {}
        self._expected: list[Request | None] = []
        self._seen: list[Request | None] = []

    def begin(self, kind: Hashable) -> None:
        past = self._past.setdefault(kind, deque(maxlen=2))
        self._expected, self._seen = _common_start(past[0], past[-1]) if past else [], []
        past.append(self._seen)

    def note(self, request: Request | None) -> None:
        position = len(self._seen)
        if self._expected[position : position + 1] != [request]:
            self._expected = []
        self._seen.append(request)

    def end(self) -> None:
        self._expected, self._seen = [], []

    def ahead(self) -> list[Request]:
        """The requests that are expected next, as far as they can be made without an announcement.

        The last one before a None is always announced. A rank that has taken another path is then found
        before the others wait for it in a place where shard cannot reach them.
        """
        rest = self._expected[len(self._seen) :]
        end = max(0, rest.index(None) - 1) if None in rest else len(rest)
        return [request for request in rest[:end] if request]


def _common_start(first: list[Request | None], second: list[Request | None]) -> list[Request | None]:
    pairs = enumerate(zip(first, second, strict=False))
    return first[: next((n for n, (one, other) in pairs if one != other), len(second))]
