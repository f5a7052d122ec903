"""The keys and lengths of an indexable dataset: supplied, kept from an earlier start, or read once."""

import logging
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._base.errors import EngineError
from ._collation import Collation, Collator
from ._items import Layout
from ._lengths_file import LengthsFile
from ._plan import Ints
from ._reading import Reader, map_in_order
from ._rules import EVERY, Rules

log = logging.getLogger("hookloop.data")
Counts = Sequence[int] | NDArray[Any] | torch.Tensor
_LARGEST_BLOCK, _BLOCK_SECONDS = 256, 0.05
_SAVE_SECONDS = 60
_MOST_PROBED = 64


def check_lengths(lengths: Counts | Mapping[str, Counts] | None, dataset: Any) -> dict[str, Ints]:
    given = {} if lengths is None else lengths if isinstance(lengths, Mapping) else {EVERY: lengths}
    checked = {}
    for key, values in given.items():
        array, name = np.asarray(values), "lengths" if key is EVERY else f"lengths[{key!r}]"
        if array.shape != (len(dataset),):
            raise EngineError(f"{name} has the shape {array.shape}, but the dataset has {len(dataset)} items")
        if (
            array.dtype.kind not in "iuf"
            or not np.all(np.isfinite(array) & (array >= 0))
            or np.any(array % 1)
        ):
            raise EngineError(f"{name} must count frames: whole numbers of at least 0")
        checked[key] = array.astype(np.int64, copy=False)
    return checked


class Survey:
    """What a plan needs of a dataset: its keys, the rules for them, and after `measure` the lengths."""

    def __init__(
        self,
        reader: Reader,
        rules: Rules,
        order: str,
        length_key: str | None,
        given: dict[str, Ints],
        collation: Collation,
    ) -> None:
        self.size, self.epoch, self._reader = len(reader.dataset), reader.epoch, reader
        self._incomplete = False
        self._measured: dict[str, Ints] = {}
        self._source: LengthsFile | None = None
        if not self.size:
            rules, length_key, given = Rules(None, {}, {}, {}, {}), None, {}
        with reader.guard():
            items = map(reader.read, range(self.size))
            self.layout = layout = Layout(items, length_key, raw=collation.function is not None)
        Collator(collation, layout)  # refuses a wrong `pad` before any training
        self.rules = rules.for_layout(layout)
        for key in given.keys() - {EVERY}:
            layout.require("lengths", key)
        self.key = "" if layout.length_key is None else layout.length_key
        self.lengths = {self.key if key is EVERY else key: each for key, each in given.items()}
        if layout.length_key is None:  # items of numbers and strings alone
            if self.size and not given and order not in ("default", "random"):
                raise EngineError(
                    f"order {order!r} goes by length, but no key of item 0 holds an array of numbers; "
                    "supply `lengths`"
                )
            self.lengths.setdefault("", np.ones(self.size, np.int64))
            return
        needed = {self.key, *self.rules.min_len, *self.rules.max_len, *self.rules.chunk}
        # Under one budget for all keys, a transcript beside audio never decides a batch's size, so it
        # need not be read. Should an item prove otherwise, its batch is split when it is loaded.
        first = layout.first_lengths
        needed |= {
            key for key in self.rules.max_frames if key in rules.max_frames or first[key] > first[self.key]
        }
        if missing := sorted(needed - self.lengths.keys()):
            self._incomplete = True
            if given:
                log.warning(
                    "reading every item for the lengths of %s; `lengths` can be a dict by key", missing
                )

    def measure(self, workers: int, file: LengthsFile | None, fresh: bool) -> Iterator[None]:
        """Read the missing lengths, yielding often. They go into `file`, and come from it unless `fresh`."""
        if not self._incomplete:
            return
        layout, epoch = self.layout, self._reader.epoch
        file = None if self._reader.plain else file  # a list is in memory, where nothing is gained
        subject = f"{self.size} items with {layout.sequences}, seed {self._reader.seed}"
        rows = np.zeros((self.size, len(layout.sequences)), np.int64)
        done = saved = 0
        if file and not fresh and (found := file.load(epoch)):
            if found[0] == subject and (yield from self._probe(found[1], workers)):
                done = saved = len(found[1])
                rows[:done], self._source = found[1], file
            elif file.writes:
                log.warning("the data has changed since %s was written; measuring it again", file.path)
        blocks, due = _Blocks(done, self.size), time.monotonic() + _SAVE_SECONDS
        job = partial(_measure, self._reader, layout)
        try:
            with closing(map_in_order(job, blocks, min(workers, self.size - done))) as results:
                for block, seconds in results:
                    blocks.adapt(len(block), seconds)
                    rows[done : done + len(block)], done = block, done + len(block)
                    if file and time.monotonic() > due:  # a job may be killed without warning
                        file.save(epoch, subject, rows[:done])
                        saved, due = done, time.monotonic() + _SAVE_SECONDS
                    if done < self.size:
                        yield
        finally:
            if file and done > saved:
                file.save(epoch, subject, rows[:done])
        self._measured = dict(zip(layout.sequences, np.ascontiguousarray(rows.T), strict=True))
        self.lengths = self._measured | self.lengths

    def _probe(self, rows: Ints, workers: int) -> Generator[None, None, bool]:
        """Whether a sample of the items still has the cached lengths, and so does each one that is filtered.

        Training never reads a filtered item, so only this can notice that one has been repaired.
        """
        admitted = self.rules.admits(dict(zip(self.layout.sequences, rows.T, strict=True)))
        filtered = np.flatnonzero(~np.broadcast_to(admitted, len(rows))).tolist()
        indices = list(dict.fromkeys(_spread(len(rows)) + filtered))
        job, jobs = partial(_measure, self._reader, self.layout), ([index] for index in indices)
        with closing(map_in_order(job, jobs, workers if len(filtered) > _MOST_PROBED else 0)) as results:
            for index, (found, _) in zip(indices, results, strict=True):
                if not np.array_equal(found[0], rows[index]):
                    return False
                yield
        return True

    def differs(self, reader: Reader, indices: Sequence[int] | None = None) -> bool:
        """Whether these items, or else a few from all over, have other lengths than were measured."""
        indices = _spread(self.size) if indices is None else [index % self.size for index in indices]
        if not self._measured:
            return False
        expected = np.transpose([each[indices] for each in self._measured.values()])
        return not np.array_equal(_measure(reader, self.layout, indices)[0], expected)

    @property
    def from_file(self) -> bool:
        return self._source is not None

    def recheck(self, indices: Sequence[int]) -> None:
        """Measure again some items that were not as planned, and discard the file if it is out of date."""
        if self._source and self.differs(self._reader, indices):
            log.warning(
                "the data has changed since %s was written. The budget still holds, but ordering and filters "
                "go by the old lengths until the next start, which measures them again",
                self._source.path,
            )
            self._source.discard()
            self._source = None


def _spread(size: int) -> list[int]:
    """A few indices from the first to the last."""
    count = min(2 + size // 16, _MOST_PROBED, size)
    return [number * (size - 1) // max(count - 1, 1) for number in range(count)]


class _Blocks:
    """Ranges of item indices, sized so that each is read in about 50 ms and a stop is heard soon."""

    def __init__(self, start: int, stop: int) -> None:
        self._start, self._stop, self._size = start, stop, 1

    def __iter__(self) -> Iterator[range]:
        start = self._start
        while start < self._stop:
            block = range(start, min(start + self._size, self._stop))
            start = block.stop
            yield block

    def adapt(self, size: int, seconds: float) -> None:
        fitting = int(size * _BLOCK_SECONDS / max(seconds, 1e-9))
        self._size = max(min(fitting, 2 * self._size, _LARGEST_BLOCK), 1)


def _measure(reader: Reader, layout: Layout, indices: Sequence[int]) -> tuple[Ints, float]:
    """A row of lengths for each item, a column for each sequence key; and the seconds that it took."""
    began = time.monotonic()
    with reader.guard():
        items = (layout.check(reader.read(index), index) for index in indices)
        rows = np.array([[len(item[key]) for key in layout.sequences] for item in items], np.int64)
    return rows, time.monotonic() - began
