"""The time that batches take, learnt from those that have run."""

from itertools import pairwise
from typing import Any

import numpy as np

from ._fit import Array, fit_prices, fit_rate, priced

_MOST_MARKS = 64
_LEAST_SECONDS_BETWEEN_FITS = 0.1


def work_before(data: Any, batches: int | None = None) -> Array | None:
    """A table from `data.shapes()`. Row i has the batches, frames and frames x length before batch i.

    A rank that has fewer than `batches` waits for the others, whose batches count as average ones.
    """
    shapes = data.shapes() if callable(getattr(data, "shapes", None)) else None
    if shapes is None:
        return None
    table = np.asarray(shapes if hasattr(shapes, "__len__") else list(shapes), dtype=np.float64)
    if not table.size:
        return None
    if table.ndim != 2 or table.shape[1] != 2 or not np.isfinite(table).all():
        raise ValueError("expected a (count, padded length) pair for each batch")
    count, length = np.maximum(table, 1).T
    each = np.column_stack([np.ones_like(count), count * length, count * length**2])
    others = np.tile(each.mean(axis=0), (max((batches or 0) - len(each), 0), 1))
    return np.vstack([np.zeros(3), each, others]).cumsum(axis=0)


class Cost:
    """Predicts the time of a data set's batches. What one pass has taught is the next one's first guess."""

    def __init__(self) -> None:
        self.per_batch: float | None = None
        self._prices: Array | None = None
        self._seen = self._fit_at_seen = 0
        self._since_fit = 0.0
        self.begin(None)

    def begin(self, work: Array | None) -> None:
        self._work = work
        self._learnt = self._prices
        self._marks: list[tuple[int, float]] = []  # batches done, and the seconds until then
        self._seconds = 0.0
        self._stride = self._mark_at = self._fit_at = 0
        self._forecast()

    def observe(self, start: int, end: int, seconds: float) -> None:
        """Record that the batches from `start` to `end` took so many seconds."""
        if seconds <= 0:  # a coarse clock may not have ticked
            return
        self._seconds += seconds
        self._since_fit += seconds
        self._seen += 1
        if end < self._mark_at:
            return
        if not self._marks:
            self._marks.append((start, 0.0))
        self._marks.append((end, self._seconds))
        first = self._marks[0][0]
        if len(self._marks) > _MOST_MARKS:
            del self._marks[1::2]
            self._stride = (end - first) // (len(self._marks) - 1)
        self._mark_at = end + self._stride
        # A fit costs more than a tiny step, so it waits until there is something new to learn.
        if self._seen >= self._fit_at_seen or (
            end >= self._fit_at and self._since_fit >= _LEAST_SECONDS_BETWEEN_FITS
        ):
            self._fit()
            self._fit_at, self._fit_at_seen = end + (end - first) // 20, 2 * self._seen
            self._since_fit = 0.0

    def between(self, start: int, end: float) -> float | None:
        """The seconds that the batches from `start` up to `end` will take."""
        if (until := self._until) is not None and end < len(until):
            return until.item(int(end)) - until.item(start)
        return None if self.per_batch is None else self.per_batch * (end - start)

    def of(self, work: Array | None, batches: int | None) -> float | None:
        """The seconds that other data would take at these prices."""
        if work is not None and self._prices is not None:
            return priced(work[-1:], self._prices).item()
        return None if batches is None or self.per_batch is None else batches * self.per_batch

    def _fit(self) -> None:
        ends, times = zip(*self._marks, strict=True)
        seconds = [after - before for before, after in pairwise(times)]
        if self._work is not None and ends[-1] < len(self._work):
            work = np.diff(self._work[list(ends)], axis=0)
            self._prices = fit_prices(work, np.array(seconds), self._work[-1], self._learnt)
        else:
            self._prices = None
            self.per_batch = fit_rate([after - before for before, after in pairwise(ends)], seconds)
        self._forecast()

    def _forecast(self) -> None:
        self._until: Array | None = None
        if self._work is not None and self._prices is not None:
            self._until = priced(self._work, self._prices)
            self.per_batch = self._until.item(-1) / (len(self._until) - 1)
