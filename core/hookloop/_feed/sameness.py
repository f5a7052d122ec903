"""Finding out whether all ranks have the same indexable data, without using any of it up."""

import copy
import itertools
import math
import zlib
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from .._base import rng
from .._base.loaders import is_indexed_loader, length, one_pass
from .._base.ranks import Ranks
from .digest import digest
from .stand_ins import WorkerInit, sampler_name

IN_MEMORY = (list, tuple, range, torch.Tensor, np.ndarray, TensorDataset)
_MOST_BATCHES, _ENDLESS_BATCHES = 100_000, 1000  # to draw from a sampler with a length, and without one
_ALL_KEYS = 100_000  # beyond so many of a sampler's keys, one of each batch is enough to choose from


def follows_its_sampler(data: Any) -> bool:
    """Whether the data is an indexed DataLoader, and not a subclass that iterates in a way of its own."""
    return is_indexed_loader(data) and type(data).__iter__.__module__.startswith(("torch.", "torchdata."))


def is_sequence(data: Any) -> bool:
    """Whether iterating the data gives `data[0]`, `data[1]` and so on."""
    return (type(data) in IN_MEMORY or not hasattr(data, "__iter__")) and length(data) is not None


def agree(ranks: Ranks, value: object) -> bool:
    """Whether all ranks have this value. They call this together."""
    return all(each == value for each in ranks.gather(value))


def differing(checksums: Sequence[Mapping[Any, int | None]]) -> set[Any]:
    """The names of the checksums that differ between the ranks. One that is None on any rank does not."""
    values = {key: {each.get(key, 0) for each in checksums} for own in checksums for key in own}
    return {key for key, found in values.items() if len(found) > 1 and None not in found}


def same_order(loader: DataLoader[Any], ranks: Ranks) -> bool | None:
    """Whether all ranks' samplers would give the same batches. None if a sampler cannot be tried out."""
    sampler, size = getattr(loader, sampler_name(loader)), length(loader.dataset)
    order = None if size is None else _draw(sampler, loader.dataset, torch_seed=0)
    if None in ranks.gather(order and order.checksum):
        return None
    assert order and size is not None
    # A sampler that draws a small random part of the dataset has divided it, by the ranks' own torch seeds.
    small = order.complete and order.count <= math.ceil(size / ranks.world_size)
    own = _draw(sampler, loader.dataset, torch_seed=1 + ranks.rank) if small else order
    return agree(ranks, (size, order.checksum, own and own.as_set))


def same_content(data: Any, ranks: Ranks) -> bool | None:
    """Whether items from all through a loader's dataset, or through a sequence, are equal on all ranks.

    None if they are not even equal from one reading to the next, so that it cannot be told.
    """
    if agree(ranks, sample := _sample(data)):
        return True
    return False if all(ranks.gather(sample == _sample(data))) else None


def trial_copy(sampler: Any, dataset: Any) -> Any:
    """A copy of a sampler that can be iterated without changing the original. It shares the dataset."""
    return copy.deepcopy(sampler, {id(dataset): dataset})


class _Order(NamedTuple):
    checksum: int
    as_set: int
    """A checksum of the indices that ignores their order."""
    count: int  # type: ignore[assignment]
    complete: bool


def _draw(sampler: Any, dataset: Any, torch_seed: int) -> _Order | None:
    try:
        sampler = trial_copy(sampler, dataset)
    except Exception:  # it holds a generator or a file, say
        return None
    checksum = as_set = count = batches = 0
    with rng.undisturbed(rng.CPU):
        rng.seed_host(0, torch_seed)
        for batch in itertools.islice(one_pass(iter(sampler)), _limit(sampler)):
            keys = batch.tolist() if isinstance(batch, torch.Tensor | np.ndarray) else batch
            keys = keys if isinstance(keys, list) else [keys]
            marks = [key if type(key) is int else digest(key) for key in keys]
            checksum = zlib.crc32(repr(marks).encode(), checksum)
            as_set += sum(hash((mark,)) for mark in marks)
            count, batches = count + len(marks), batches + 1
    return _Order(checksum, as_set, count, batches < _limit(sampler))


def _limit(sampler: Any) -> int:
    return _ENDLESS_BATCHES if length(sampler) is None else _MOST_BATCHES


def _sample(data: Any) -> list[int]:
    """Digests of some items, read with the same random numbers on every rank and at every call."""
    with rng.undisturbed(rng.CPU, data):
        rng.seed_host(0)
        if not isinstance(data, DataLoader):
            rng.seed_own(data, 0)
            return [digest(data[index]) for index in spread(len(data), isinstance(data, IN_MEMORY))]
        keys = _keys(data)
        rng.seed_own(data, 0)
        # In a worker if the loader has any, since a dataset's files may have to be opened there.
        workers = 0 if isinstance(data.dataset, IN_MEMORY) else min(data.num_workers, 1)
        probe = DataLoader(
            data.dataset,
            batch_size=None if data.batch_sampler is None else 1,
            sampler=keys,
            collate_fn=digest,
            num_workers=workers,
            worker_init_fn=WorkerInit(data.worker_init_fn, rank=None),
            multiprocessing_context=data.multiprocessing_context if workers else None,
            generator=torch.Generator(),
        )
        return list(probe)


def _keys(loader: DataLoader[Any]) -> Sequence[Any]:
    """Keys from all through those that the sampler gives. The dataset need not be readable at others."""
    sampler = trial_copy(getattr(loader, sampler_name(loader)), loader.dataset)
    keys: list[Any] = []
    for batch in itertools.islice(one_pass(iter(sampler)), _limit(sampler)):
        wanted = None if len(keys) < _ALL_KEYS else 1
        keys += [copy.copy(batch)] if loader.batch_sampler is None else itertools.islice(batch, wanted)
    if all(isinstance(key, Integral) for key in keys):
        keys = sorted(set(keys))
    return [keys[index] for index in spread(len(keys), isinstance(loader.dataset, IN_MEMORY))]


def spread(size: int, in_memory: bool) -> list[int]:
    """Evenly spaced indices from the first to the last: many of data in memory, and few of other data."""
    count = min(size, 256 if in_memory else min(max(8, size // 32), 32))
    return [number * (size - 1) // max(count - 1, 1) for number in range(count)]
