"""Following a plan when items prove longer than planned, as they do under speed perturbation."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

from ._accounts import Tally
from ._cursor import Cursor
from ._items import Batch, Item
from ._reading import BatchReader, Loaded, map_in_order, pinned
from ._rules import fill


@dataclass
class PlannedPass:
    """One rank's pass over its planned batches. Rows that do not fit a batch are carried into the next.

    Workers collate until the first overflow. From then on they hand over rows, and this process collates.
    The batches depend only on the row at which they start, so `cursor` is enough for an exact resume.
    """

    reader: BatchReader
    cursor: Cursor
    legacy: bool
    """Split an overflowing batch and carry nothing, as the releases before checkpoint format 3 did."""
    tally: Tally
    carrying: bool = False

    def batches(
        self,
        numbers: range,
        workers: int = 0,
        pin: bool = False,
        on_load: Callable[[int, Loaded], None] = lambda number, loaded: None,
    ) -> Iterator[Batch]:
        """The batches for the planned `numbers`. The cursor has moved past each one when it is yielded."""
        self.carrying = self.cursor.parts > 0 and not self.legacy
        jobs = ((number, self.carrying) for number in numbers)
        carried: list[Item] = []
        start = self.cursor.batches
        with closing(map_in_order(self.reader.load, jobs, min(workers, len(numbers)), pin)) as results:
            for done, (number, loaded) in enumerate(zip(numbers, results, strict=True)):
                before = start + done * self.cursor.ranks
                on_load(number, loaded)
                if loaded.batch is not None and not carried:
                    self.tally.include(loaded.tally)
                    self._move(before + self.cursor.ranks, 0)
                    yield loaded.batch
                    continue
                # A worker that had read ahead has collated the rows that are now needed one by one.
                rows = loaded.rows if loaded.batch is None else self.reader.rows(number)
                if self.legacy:
                    yield from self._split(number, rows, before)
                else:
                    carried = yield from self._carry(number, carried, rows, before, number == numbers[-1])

    def _carry(
        self, number: int, carried: list[Item], rows: list[Item], before: int, last: bool
    ) -> Generator[Batch, None, list[Item]]:
        """Yield the full batches of `carried` and `rows`, and return the rows that begin the next batch."""
        waiting = carried + (rows if carried else rows[self.cursor.parts :])
        left = len(waiting)
        for group in self._fill(waiting):
            if len(group) == left < len(rows) and not last:
                self.carrying = True
                return group
            left -= len(group)
            self._move(*((before, len(rows) - left) if left else (before + self.cursor.ranks, 0)))
            yield self._collate(group, number, left)
        return []

    def _split(self, number: int, rows: list[Item], before: int) -> Iterator[Batch]:
        groups = self._fill(rows)
        for part in range(self.cursor.parts, len(groups)):
            self._move(*((before, part + 1) if part + 1 < len(groups) else (before + self.cursor.ranks, 0)))
            yield self._collate(groups[part], number, part)

    def _fill(self, rows: list[Item]) -> list[list[Item]]:
        return list(fill((self.reader.plan.rules.room_of(row), row) for row in rows))

    def _collate(self, rows: list[Item], number: int, part: int) -> Batch:
        loaded = self.reader.collate(rows, number, part)
        self.tally.include(loaded.tally)
        assert loaded.batch is not None
        return pinned(loaded.batch)

    def _move(self, batches: int, parts: int) -> None:
        self.cursor.batches, self.cursor.parts = batches, parts
        self.cursor.mark = self.reader.plan.sequences_before(batches)
