"""One rank's share of one pass over the data."""

import itertools
import random
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, default_collate, default_convert

from .._base import rng
from .._base.errors import EngineError
from .._base.loaders import is_indexed_loader, knows_its_position, length, one_pass, outermost
from .._base.ranks import Ranks
from .._base.torch_private import update_index_sampler
from .digest import digest
from .sameness import IN_MEMORY, agree, trial_copy
from .stand_ins import (
    DividedSampler,
    SeededDataset,
    SharedStreams,
    StreamCollate,
    StreamWorkerInit,
    WorkerInit,
    sampler_name,
)

_COMPARED_BATCHES = 8  # of a stream, before it is taken to be the same on all ranks
_COMPARED_ROUNDS = 3  # of one batch from each worker, before the workers are taken to repeat a stream


class Division(NamedTuple):
    """How a pass is divided. A checkpoint holds it, so that a resume reads the data in the same way."""

    by: Literal["sampler", "index", "stride"] | None = None
    """The ranks divide a loader's sampler or a sequence's indices, or each reads all and keeps its part."""
    shared: bool = False
    """Whether a stream is read with the ranks' shared random numbers from its very start."""
    copies: int = 1
    """How many of a loader's workers each give the whole stream."""
    peeked: int = 0
    """The batches that were read at the start, in order to compare them."""


class Share:
    """An iterator of this rank's batches. `start` it, and then for a stream `compare` its first batches."""

    def __init__(
        self,
        data: Any,
        ranks: Ranks,
        streams: SharedStreams,
        division: Division,
        epoch: int | None,
        seed: int,
    ) -> None:
        """`epoch` is None for evaluation. `seed` is the same on all ranks."""
        self.data, self.division = data, division
        self._ranks, self._streams = ranks, streams
        self._seed = rng.derive_seed(torch.initial_seed(), ranks.rank, epoch)
        self._replacements = _without_padding(data) if epoch is None else []
        # `Batches` needs a loader inside it to give the same items on all ranks.
        seeds = ranks.world_size > 1 and not outermost(data, "set_data_context")
        self._seeded_parts = self._seeding() if seeds else []
        self._replacements += _stream_seeding(data, rng.derive_seed(seed, epoch)) if seeds else []
        with rng.undisturbed(rng.CPU), self._replaced():
            self._whole_length = length(data)
        if division.by == "sampler":
            name, draws = sampler_name(data), data.generator is None
            draws &= not data.persistent_workers or epoch == 1
            self._replacements.append(
                (data, name, DividedSampler(getattr(data, name), ranks, streams, draws))
            )
        self.is_one_shot = False
        """Whether the data is an iterator, which cannot be started again."""
        self._source: Iterator[Any] = iter(())
        self._ahead: deque[Any] = deque()
        self._ended_ahead = False
        """Whether reading ahead has reached the data's end, which this iterator has not reached yet."""
        self._number = self._readings = self._checksum = 0

    def _seeding(self) -> list[tuple[Any, str, Any]]:
        """The replacements that give this rank's augmentation random numbers of its own."""
        parts: list[tuple[Any, str, Any]] = []
        for loader in filter(is_indexed_loader, outermost(self.data, DataLoader)):
            if loader.num_workers:
                parts.append((loader, "worker_init_fn", WorkerInit(loader.worker_init_fn, self._ranks.rank)))
            else:
                parts.append((loader, "dataset", SeededDataset(loader.dataset, self._own_numbers)))
                parts.append((loader, "collate_fn", self._own_numbers()(loader.collate_fn)))
        return parts

    @contextmanager
    def _own_numbers(self) -> Iterator[None]:
        """Seed Python and numpy by rank and batch. Torch's generator differs between ranks anyway."""
        python, numpy = random.getstate(), np.random.get_state(legacy=False)
        self._readings += 1
        random.seed(seed := rng.derive_seed(self._seed, self._number, self._readings))
        np.random.seed(rng.derive_seed(seed) % 2**32)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)

    @contextmanager
    def _replaced(self) -> Iterator[None]:
        """Put the stand-ins into the user's objects for the block. DataLoader forbids plain assignment."""
        seeds = not self.division.shared and self.division.by != "stride"
        parts = self._replacements + self._seeded_parts * seeds
        before = [(holder, name, vars(holder)[name]) for holder, name, _ in parts]
        try:
            self._assign(parts)
            yield
        finally:
            self._assign(before)

    def _assign(self, parts: list[tuple[Any, str, Any]]) -> None:
        for holder, name, value in parts:
            vars(holder)[name] = value
        if self.division.by == "sampler":
            update_index_sampler(self.data)

    def _reading(self, shared: bool) -> AbstractContextManager[None]:
        return self._streams.in_use() if shared else nullcontext()

    def start(self, first: int = 0) -> None:
        """Begin the pass. `first` numbers its first batch, for data that has gone to a saved position."""
        self._number = first
        with self._replaced(), self._reading(self.division.shared):
            iterator = self._by_index() if self.division.by == "index" else iter(self.data)
        self.is_one_shot = iterator is self.data
        self._source = itertools.chain(one_pass(iterator))  # stays exhausted, though a loader may rewind
        self._peek(0 if first else self.division.peeked)

    def _by_index(self) -> Iterator[Any]:
        for index in itertools.count(self._ranks.rank, self._ranks.world_size):
            if index >= len(self.data):
                return
            with nullcontext() if isinstance(self.data, IN_MEMORY) else self._own_numbers():
                batch = self.data[index]
            yield batch

    def _peek(self, count: int) -> list[Any]:
        """The first batches, which stay in the queue."""
        if (missing := count - len(self._ahead)) > 0:
            with self._replaced(), self._reading(self.division.shared):
                self._ahead.extend(itertools.islice(self._source, missing))
            self._ended_ahead = len(self._ahead) < count
            self.division = self.division._replace(peeked=max(count, self.division.peeked))
        return list(self._ahead)[:count]

    def compare_workers(self) -> None:
        """Notice a loader whose workers each give the whole of an IterableDataset."""
        workers = self.data.num_workers if isinstance(self.data, DataLoader) else 0
        if workers < 2 or is_indexed_loader(self.data) or len(set(map(digest, self._peek(2)))) != 1:
            return
        marks = list(map(digest, self._peek(_COMPARED_ROUNDS * workers)))
        firsts = marks[::workers]
        is_constant = len(firsts) > 1 and len(set(firsts)) == 1  # which the workers may well have divided
        if marks == [mark for mark in firsts for _ in range(workers)] and not is_constant:
            self.division = self.division._replace(copies=workers)

    def compare_ranks(self) -> None:
        """Divide a stream if it begins with the same batches on all ranks. They call this together."""
        for count in range(_COMPARED_BATCHES):
            place = count * self.division.copies
            batches = self._peek(place + 1)[place:]
            if not agree(self._ranks, digest(batches)):
                return
            if not batches:
                break
        self.division = self.division._replace(by="stride")

    def __iter__(self) -> "Share":
        return self

    def __next__(self) -> Any:
        self._number, self._readings = self._number + 1, 0
        if self.division.by == "stride" or self.division.copies > 1:
            return self._next_of_group()
        if self._ahead:
            return self._ahead.popleft()
        if not (self._replacements or self._seeded_parts):
            return next(self._source)
        with self._replaced(), self._reading(self.division.shared):
            return next(self._source)

    def _next_of_group(self) -> Any:
        """Read one batch for each rank, so that the stream is at the same place on all of them."""
        copies, strided = self.division.copies, self.division.by == "stride"
        rank, size = (self._ranks.rank, self._ranks.world_size * copies) if strided else (0, copies)
        group = [self._ahead.popleft() for _ in range(min(size, len(self._ahead)))]
        with self._replaced(), self._reading(strided or self.division.shared):
            group += itertools.islice(self._source, size - len(group))
        marks = list(map(digest, group))
        self._checksum += sum(marks)
        if marks != [mark for mark in marks[::copies] for _ in range(copies)]:
            raise EngineError(
                "the DataLoader's workers began with the same batches, but now give different ones; divide "
                "the dataset among them with torch.utils.data.get_worker_info(), or use num_workers=1"
            )
        self._ended_ahead = rank * copies < len(group) < size or (self._ended_ahead and len(group) == size)
        if len(group) <= rank * copies:
            raise StopIteration
        return group[rank * copies]

    def take_checksum(self) -> int:
        """A checksum of all that a divided stream has given since the last call."""
        checksum, self._checksum = self._checksum, 0
        return checksum

    @property
    def length(self) -> int | None:
        """The number of this rank's batches, if the data has a length."""
        if self._whole_length is None or not self.division.by:
            return self._whole_length
        return len(range(self._ranks.rank, self._whole_length, self._ranks.world_size))

    @property
    def is_where_the_data_is(self) -> bool:
        """Whether the data's own `state_dict` describes this pass."""
        return not (self._ahead or self._ended_ahead) and self.division.by in (None, "stride")


def require_same_stream(share: Share | None, ranks: Ranks) -> None:
    """Refuse a divided stream if the ranks have read different batches since the last call."""
    if len(set(ranks.gather(share and share.take_checksum())) - {None}) > 1:
        raise EngineError(
            "the data began with the same batches on all ranks and was divided among them, but now it "
            "differs between ranks; give each rank only its own part from the start, as with "
            "itertools.islice(stream, rank, None, world_size)"
        )


def _stream_seeding(data: Any, seed: int) -> list[tuple[Any, str, Any]]:
    """The replacements with which loaders over an IterableDataset give the same batches if it is the same."""
    parts: list[tuple[Any, str, Any]] = []
    for loader in itertools.filterfalse(is_indexed_loader, outermost(data, DataLoader)):
        if loader.num_workers and loader.generator is None:
            parts.append((loader, "worker_init_fn", StreamWorkerInit(loader.worker_init_fn, seed)))
        # Data that resumes by its own state would lose the count of calls.
        if loader.collate_fn not in (default_collate, default_convert) and not knows_its_position(data):
            parts.append((loader, "collate_fn", StreamCollate(loader.collate_fn, seed)))
    return parts


def _without_padding(data: Any) -> list[tuple[Any, str, Any]]:
    """The replacements that keep a DistributedSampler from evening out the ranks with repeated items."""
    parts: list[tuple[Any, str, Any]] = []
    for sampler in outermost(data, DistributedSampler):
        size = length(getattr(sampler, "dataset", None))
        if size is None or size >= getattr(sampler, "total_size", 0):
            continue
        exact = {"total_size": size, "num_samples": len(range(sampler.rank, size, sampler.num_replicas))}
        # A subclass may divide in another way. Then these numbers would do more than drop the padding.
        with suppress(Exception), rng.undisturbed(rng.CPU):
            padded, trial = trial_copy(sampler, sampler.dataset), trial_copy(sampler, sampler.dataset)
            vars(trial).update(exact)
            if list(trial) == list(padded)[: exact["num_samples"]]:
                parts += [(sampler, name, value) for name, value in exact.items()]
    return parts
