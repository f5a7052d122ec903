"""One pass over some data: where it stands, and where its time went."""

from dataclasses import dataclass
from typing import Any

from ._completion import Completion
from ._cost import Cost


@dataclass(eq=False, slots=True)
class Pass:
    """The counts and the timings of one pass over a data set."""

    title: str
    completion: Completion
    cost: Cost
    done: int
    """This rank's batches, those before a resume included."""
    steps_before: int
    """The count of steps when this process took the pass up."""
    limit: int | None = None
    """The value of `done` at which `max_updates` ends training."""
    expected: float | None = None
    """The batches of the epoch before, which stand in for the length of data that has none."""
    steps: int = 0
    count: Any = 0
    """The tokens, frames or examples that the loss has counted since the first window. May be a tensor."""
    computing: float = 0.0
    waiting: float = 0.0
    window: tuple[int, float, float] | None = None
    """For the window under way: `done` before it, when its batches arrived, and the wait for them."""
    batch: Any = None
    """The latest batch, until its window is reported."""
    _first: tuple[int, int, float] | None = None
    _first_steps: int = 0
    _start_up: float = 0.0

    @property
    def seconds(self) -> float:
        return self.computing + self.waiting

    @property
    def end(self) -> float | None:
        """The value of `done` when the data runs out, if that can be told."""
        completion = self.completion
        if completion.batches or completion.complete:
            return completion.batches or self.done / (completion.complete or 1)
        return self.expected and max(self.expected, self.done)

    def close_window(self, now: float, steps: int, count: Any) -> None:
        assert self.window is not None
        start, arrived, waited = self.window
        self.window = None
        self.waiting += waited
        self.computing += now - arrived
        self.steps = steps - self.steps_before
        if self._first:
            self.count = self.count + count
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

    def count_per_second(self) -> float | None:
        """The throughput without the first window, or None if there is nothing to tell it from."""
        seconds = self.seconds - self._start_up
        return float(self.count) / seconds or None if seconds > 0 else None

    def remaining(self) -> float | None:
        """The seconds until the pass ends, or None if that cannot be told."""
        if (end := self.completion.batches or self.end) is None:
            return None
        if self.limit is not None and self.limit < end:
            end = self.limit
        return 0.0 if end <= self.done else self.cost.between(self.done, end)
