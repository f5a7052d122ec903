"""One pass over some data: where it stands, and where its time went."""

from dataclasses import dataclass
from typing import Any

from ._cost import Cost
from ._position import Position


@dataclass(eq=False, slots=True)
class Pass:
    title: str
    position: Position
    cost: Cost
    done: int
    """This rank's batches, those before a resume included."""
    steps_before: int
    """The count of steps when this process took the pass up."""
    limit: int | None = None
    """The value of `done` at which `max_updates` ends training."""
    steps: int = 0
    computing: float = 0.0
    waiting: float = 0.0
    window: tuple[int, float, float] | None = None
    """Of the one under way: `done` before it, when its batches arrived, and the wait for them."""
    batch: Any = None
    """The latest one, until its window is reported."""
    _first: tuple[int, int, float] | None = None
    _first_steps: int = 0
    _start_up: float = 0.0

    @property
    def seconds(self) -> float:
        return self.computing + self.waiting

    @property
    def end(self) -> float | None:
        """The value of `done` when the data runs out, if that can be told."""
        position = self.position
        return position.batches or (self.done / position.complete if position.complete else None)

    def close_window(self, now: float, steps: int) -> None:
        assert self.window is not None
        start, arrived, waited = self.window
        self.window = None
        self.waiting += waited
        self.computing += now - arrived
        self.steps = steps - self.steps_before
        if self._first:
            self.cost.observe(start, self.done, waited + now - arrived)
        else:  # it pays for start-up: workers, allocation, compiling
            self._first = (start, self.done, now - arrived)
            self._start_up, self._first_steps = self.seconds, self.steps

    def finish(self, *, warm: bool) -> None:
        if warm and self._first and self.steps == self._first_steps:  # no other window to learn from
            self.cost.observe(*self._first)

    def pace(self) -> float:
        """Seconds per step, without the first window once there are others."""
        if self.steps > self._first_steps:
            return (self.seconds - self._start_up) / (self.steps - self._first_steps)
        return self.seconds / max(self.steps, 1)

    def remaining(self) -> float | None:
        if (end := self.position.batches or self.end) is None:
            return None
        if self.limit is not None and self.limit < end:
            end = self.limit
        return 0.0 if end <= self.done else self.cost.between(self.done, end)
