"""Parts that stand in for a DataLoader's own while the engine iterates it on one of several ranks."""

import copy
import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from .._base import rng
from .._base.loaders import one_pass
from .._base.ranks import Ranks
from .digest import digest


class SharedStreams:
    """A state of the global generators that all ranks have alike, whatever their steps have drawn."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        self.state = state

    @contextmanager
    def in_use(self) -> Iterator[None]:
        assert self.state is not None
        with rng.undisturbed(rng.CPU):
            rng.restore(self.state, rng.CPU)
            yield
            self.state = rng.capture(rng.CPU)


def sampler_name(loader: DataLoader[Any]) -> str:
    """The attribute that holds the sampler which gives one element for each batch."""
    return "sampler" if loader.batch_sampler is None else "batch_sampler"


@dataclass(eq=False)
class DividedSampler:
    """Draws the whole order with the shared random numbers, and gives batch i to rank i mod N."""

    sampler: Any
    ranks: Ranks
    streams: SharedStreams
    draws_base_seed: bool
    """A DataLoader draws a number before its sampler does. Drawing it too gives one process's order."""

    def __len__(self) -> int:
        return len(range(self.ranks.rank, len(self.sampler), self.ranks.world_size))

    def __iter__(self) -> Iterator[Any]:
        with self.streams.in_use():
            if self.draws_base_seed:
                torch.empty((), dtype=torch.int64).random_()
            batches = map(copy.copy, one_pass(iter(self.sampler)))  # a sampler may refill one list
        while True:
            with self.streams.in_use():
                group = list(itertools.islice(batches, self.ranks.world_size))
            yield from group[self.ranks.rank : self.ranks.rank + 1]
            if len(group) < self.ranks.world_size:
                return


@dataclass(eq=False)
class WorkerInit:
    """Calls the user's `worker_init_fn`, and then makes the worker's generators differ by rank."""

    function: Callable[[int], None] | None
    rank: int | None
    """None makes them the same on all ranks instead."""

    def __call__(self, worker: int) -> None:
        if self.function:
            self.function(worker)
        drawn = random.random(), np.random.rand(), torch.rand(()).item()
        seed = 0 if self.rank is None else rng.derive_seed(drawn, self.rank)
        rng.seed_apart(seed)


@dataclass(eq=False)
class StreamWorkerInit:
    """Gives a stream's worker the same Python and numpy numbers on all ranks, so that it shuffles alike."""

    function: Callable[[int], None] | None
    seed: int

    def __call__(self, worker: int) -> None:
        rng.seed_host(rng.derive_seed(self.seed, worker), torch_seed=torch.initial_seed())
        if self.function:
            self.function(worker)


@dataclass(eq=False)
class StreamCollate:
    """Seeds a stream's collation by its items: alike if the ranks repeat the stream, and else differently."""

    function: Callable[[Any], Any]
    seed: int
    calls: int = 0

    def __call__(self, items: Any) -> Any:
        self.calls += 1
        with rng.host_kept():
            rng.seed_apart(rng.derive_seed(self.seed, self.calls, digest(items)))
            return self.function(items)


class SeededDataset:
    """Reads a dataset in this process, inside a context that gives it random numbers of its own."""

    def __init__(self, dataset: Any, seeded: Callable[[], AbstractContextManager[None]]) -> None:
        self._dataset, self._seeded = dataset, seeded

    def __getitem__(self, index: Any) -> Any:
        with self._seeded():
            return self._dataset[index]

    def __getitems__(self, indices: list[Any]) -> Any:
        with self._seeded():
            if read_all := getattr(self._dataset, "__getitems__", None):
                return read_all(indices)
            return [self._dataset[index] for index in indices]

    def __len__(self) -> int:
        return len(self._dataset)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)
