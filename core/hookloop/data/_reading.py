"""Reading the dataset, here or in workers, with random streams of each item's own."""

import random
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from .._base.errors import EngineError
from .._base.rng import derive_seed
from ._accounts import Tally
from ._collation import Collator
from ._items import Batch, Item, Layout
from ._plan import Plan
from ._rules import fill

T = TypeVar("T")


def size_of(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except Exception:
        return None


def is_indexable(dataset: Any) -> bool:
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise EngineError(f"the dataset must hold items, but is a mapping with the keys {list(dataset)[:5]}")
    if isinstance(dataset, str) or not (hasattr(dataset, "__getitem__") or isinstance(dataset, Iterable)):
        raise EngineError(f"the dataset must be indexable or iterable, not a {type(dataset).__name__}")
    indexing = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
    return indexing and size_of(dataset) is not None


def _seed(*parts: object) -> None:
    seed = derive_seed(*parts)
    random.seed(seed)
    # The two share an algorithm and would draw the same bits from the same seed.
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed >> 24)


@contextmanager
def _generators_kept() -> Iterator[None]:
    python, numpy, cpu = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)


class Loaded(NamedTuple):
    parts: list[Batch]
    tally: Tally


class Reader:
    """The dataset as it is in one epoch. `read` and `stream` belong inside `guard()`."""

    def __init__(self, dataset: Any, seed: int, epoch: int) -> None:
        self.dataset, self.seed, self.epoch = dataset, seed, epoch
        # Seeding costs more than the rest of a small item's way into a batch, and a list runs no code.
        self.plain = type(dataset) in (list, tuple) and all(type(item) is dict for item in dataset[:1])
        self.guard: Callable[[], Any] = nullcontext if self.plain else _generators_kept
        self._held: tuple[int, Item] | None = None

    def _seeded(self, index: int, function: Callable[..., T], *args: object) -> T:
        _seed(self.seed, self.epoch, index)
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
        """The user's function may draw random numbers, as for masking. They go by the batch's `number`."""
        if collator.function is None:
            return collator(items, num_seqs)
        with _generators_kept():
            _seed(self.seed, self.epoch, "collate", *number)
            return collator(items, num_seqs)

    def load(self, layout: Layout, collator: Collator, plan: Plan, number: int) -> Loaded:
        """A planned batch: one batch, unless its items' lengths are not those that the plan went by."""
        pieces: list[Item] = []
        rules, tally = plan.rules, Tally()
        with self.guard():
            for seq_idx, index, first, stop in plan.pieces(number):
                if self._held is None or self._held[0] != index:  # a long recording spans many batches
                    self._held = index, layout.check(self.read(index), index)
                item = self._held[1]
                item["seq_idx"] = seq_idx
                pieces += rules.cut(item, first, stop) if rules.chunk else (item,)
        fits = 0 < len(pieces) <= (rules.max_seqs or len(pieces)) and all(
            len(pieces) * max([len(piece[key]) for piece in pieces]) <= budget
            for key, budget in rules.max_frames.items()
        )
        groups = [pieces]
        if not fits:
            rooms = [(rules.room_of(piece), piece) for piece in pieces]
            groups = list(fill(rooms))
            tally.oversize_sequences = {piece["seq_idx"] for room, piece in rooms if room == 0}
        if (key := layout.length_key) is None:  # only supplied lengths can tell
            (count, longest), frames = plan.shapes[number], int(plan.frames[number])
            tally = Tally(batches=1, frames=frames, padded_frames=count * longest)
        else:
            for group in groups:
                tally.add_batch([len(piece[key]) for piece in group])
        size = len(plan.indices)
        return Loaded([self.collate(collator, each, size, number, n) for n, each in enumerate(groups)], tally)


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
    if not (workers or pin) or not jobs:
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
