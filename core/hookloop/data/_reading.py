"""Reading the dataset, in this process or in workers, with the global generators seeded for each item."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from .._base.errors import EngineError
from .._base.loaders import length
from .._base.rng import derive_seed, host_kept, seed_apart
from ._accounts import Tally
from ._collation import Collator
from ._items import Batch, Item, Layout
from ._plan import Plan

T = TypeVar("T")


def is_indexable(dataset: Any) -> bool:
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise EngineError(f"the dataset must hold items, but is a mapping with the keys {list(dataset)[:5]}")
    if isinstance(dataset, str) or not (hasattr(dataset, "__getitem__") or isinstance(dataset, Iterable)):
        raise EngineError(f"the dataset must be indexable or iterable, not a {type(dataset).__name__}")
    indexing = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
    return indexing and length(dataset) is not None


class Reader:
    """Reads a dataset with one seed and epoch's random numbers. Call `read` and `stream` in `guard()`."""

    def __init__(self, dataset: Any, seed: int, epoch: int) -> None:
        self.dataset, self.seed, self.epoch = dataset, seed, epoch
        # Seeding costs more than the rest of a small item's way into a batch, and a list runs no code.
        self.plain = type(dataset) in (list, tuple) and all(type(item) is dict for item in dataset[:1])
        self.guard: Callable[[], Any] = nullcontext if self.plain else host_kept

    def _seeded(self, index: int, function: Callable[..., T], *args: object) -> T:
        seed_apart(derive_seed(self.seed, self.epoch, index))
        try:
            return function(*args)
        except Exception as error:
            if index >= 0:
                error.add_note(f"while reading item {index} of the dataset")
            raise

    def read(self, index: int) -> object:
        return self.dataset[index] if self.plain else self._seeded(index, self.dataset.__getitem__, index)

    def stream(self) -> Iterator[object]:
        items, end = self._seeded(-1, iter, self.dataset), object()
        for index in count():
            if (item := self._seeded(index, next, items, end)) is end:
                return
            yield item

    def collate(self, collator: Collator, items: list[Item], num_seqs: int, *number: int) -> Batch:
        """Make a batch. The random numbers that a user's `collate` draws depend on the batch's `number`."""
        if collator.function is None:
            return collator(items, num_seqs)
        with host_kept():
            seed_apart(derive_seed(self.seed, self.epoch, "collate", *number))
            return collator(items, num_seqs)


class Loaded(NamedTuple):
    """A planned batch as it was read: collated, or as `rows` if it has to be grouped anew."""

    batch: Batch | None
    rows: list[Item]
    tally: Tally


class BatchReader:
    """Reads and collates the batches of a plan. Workers get a copy of it."""

    def __init__(self, reader: Reader, layout: Layout, collator: Collator, plan: Plan) -> None:
        self.plan = plan
        self._reader, self._layout, self._collator = reader, layout, collator
        self._held: tuple[int, Item] | None = None

    def load(self, job: tuple[int, bool]) -> Loaded:
        """Read a batch by its number, and collate it if it fits the budget and rows are not asked for."""
        (number, as_rows), rules = job, self.plan.rules
        rows = self.rows(number)
        fits = 0 < len(rows) <= (rules.max_seqs or len(rows)) and all(
            len(rows) * max([len(row[key]) for row in rows]) <= budget
            for key, budget in rules.max_frames.items()
        )
        if fits and not as_rows:
            return self.collate(rows, number, 0)
        return Loaded(None, rows, self._tally(rows, number))

    def rows(self, number: int) -> list[Item]:
        rows: list[Item] = []
        rules = self.plan.rules
        with self._reader.guard():
            for seq_idx, index, first, stop in self.plan.rows(number):
                if self._held is None or self._held[0] != index:  # a long recording spans many batches
                    self._held = index, self._layout.check(self._reader.read(index), index)
                item = self._held[1]
                item["seq_idx"] = seq_idx
                rows += rules.cut(item, first, stop) if rules.chunk else (item,)
        return rows

    def collate(self, rows: list[Item], number: int, part: int) -> Loaded:
        tally = self._tally(rows, number)
        batch = self._reader.collate(self._collator, rows, len(self.plan.indices), number, part)
        return Loaded(batch, [], tally)

    def _tally(self, rows: list[Item], number: int) -> Tally:
        if (key := self._layout.length_key) is None:  # only supplied lengths can tell
            (count, longest), frames = self.plan.shapes[number], int(self.plan.frames[number])
            return Tally(batches=1, frames=frames, padded_frames=count * longest)
        tally = Tally()
        if rows:
            tally.add_batch([len(row[key]) for row in rows])
        if len(rows) == 1 and self.plan.rules.room_of(rows[0]) == 0:
            tally.oversize_sequences = {rows[0]["seq_idx"]}
        return tally


def pinned(batch: Batch) -> Batch:
    """The batch in page-locked memory, once CUDA is in use."""
    if not torch.cuda.is_initialized():
        return batch
    return {key: each.pin_memory() if isinstance(each, torch.Tensor) else each for key, each in batch.items()}


@dataclass
class _Jobs(Dataset[Any], Generic[T]):
    function: Callable[[Any], T]

    def __getitem__(self, job: Any) -> T | EngineError:
        try:
            return self.function(job)
        except EngineError as error:  # DataLoader would bury the message in the worker's traceback
            return error


def _unchanged(result: T) -> T:
    return result


def map_in_order(
    function: Callable[[Any], T], jobs: Iterable[Any], workers: int, pin: bool = False
) -> Generator[T, None, None]:
    """`map`, in so many worker processes. `jobs` is iterated in this process, a few jobs ahead."""
    if not (workers or pin):
        yield from map(function, jobs)
        return
    # With a generator of its own, DataLoader does not draw its base seed from the global one.
    for result in DataLoader(
        _Jobs(function),
        batch_size=None,
        sampler=jobs,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=pin,
        generator=torch.Generator(),
    ):
        if isinstance(result, EngineError):
            raise result
        yield result
