"""Reading the dataset, here or in workers, with random streams of each item's own."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from .._base.errors import EngineError
from .._base.rng import derive_seed
from ._items import Batch, Item, Layout
from ._plan import Plan
from ._rules import Rules, fill

T = TypeVar("T")


@contextmanager
def _generators_kept() -> Iterator[None]:
    python, numpy, cpu = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)


class Reader:
    """The dataset as it is in one epoch. `read` and `stream` belong inside `guard()`."""

    def __init__(self, dataset: Any, seed: int, epoch: int) -> None:
        self.dataset, self.seed, self.epoch = dataset, seed, epoch
        # Seeding costs more than the rest of a small item's way into a batch, and a list runs no code.
        self.plain = type(dataset) in (list, tuple) and all(type(item) is dict for item in dataset[:1])
        self.guard: Callable[[], Any] = nullcontext if self.plain else _generators_kept
        self._held: tuple[int, Item] | None = None

    def _seeded(self, index: int, function: Callable[..., T], *args: object) -> T:
        seed = derive_seed(self.seed, self.epoch, index)
        random.seed(seed)
        # The two share an algorithm and would draw the same bits from the same seed.
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed >> 24)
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

    def load(self, layout: Layout, rules: Rules, plan: Plan, number: int) -> list[Batch]:
        """A planned batch: one batch, unless its items' lengths are not those that the plan went by."""
        pieces: list[Item] = []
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
        groups = [pieces] if fits else fill((rules.room_of(piece), piece) for piece in pieces)
        return [layout.collate(group, len(plan.indices)) for group in groups]


@dataclass
class _Jobs(Dataset[Any], Generic[T]):
    function: Callable[[int], T]

    def __getitem__(self, index: int) -> T | EngineError:
        try:
            return self.function(index)
        except EngineError as error:  # DataLoader would bury the message in the worker's traceback
            return error


def _unchanged(result: T) -> T:
    return result


def map_in_order(
    function: Callable[[int], T], numbers: range, workers: int, pin: bool = False
) -> Iterator[T]:
    if not (workers or pin) or not numbers:
        yield from map(function, numbers)
        return
    # With a generator of its own, DataLoader does not draw its base seed from the global one.
    for result in DataLoader(
        _Jobs(function),
        batch_size=None,
        sampler=numbers,
        num_workers=min(workers, len(numbers)),
        collate_fn=_unchanged,
        pin_memory=pin,
        generator=torch.Generator(),
    ):
        if isinstance(result, EngineError):
            raise result
        yield result
