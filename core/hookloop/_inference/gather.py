"""Bringing every rank's rows to the first, each sequence once."""

from __future__ import annotations

import hashlib
import itertools
import logging
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DistributedSampler

from .._base.ranks import Ranks
from .._base.spool import Spool

log = logging.getLogger("hookloop")

Result = dict[str, Any]
_PARCEL_BYTES = 2**22


def on_first_rank(results: Iterable[Result], data: Any, ranks: Ranks) -> Iterator[Result]:
    """Every rank's results on rank 0, and none elsewhere. The ranks need no disk in common."""
    with tempfile.TemporaryFile() as file:
        spool, fingerprint = Spool(file), hashlib.blake2b()
        for result in results:
            fingerprint.update(pickle.dumps(result))  # all of it, since tags may repeat
            if ranks.rank == 0:
                yield result
            else:
                spool.append(result)
        waiting = itertools.islice(spool, _without_repeats(len(spool), data))
        if len(set(ranks.gather(fingerprint.digest()))) == 1:
            waiting = itertools.islice(spool, 0)
            if ranks.rank == 0:
                log.warning("all ranks gave the same results, which count once; shard the data")
        while any(parcels := ranks.gather(_parcel(waiting))):
            if ranks.rank == 0:
                yield from (result for parcel in parcels for result in parcel)


def _without_repeats(count: int, data: Any) -> int:
    """A DistributedSampler evens out the ranks by ending some with a sequence that another one has had."""
    samplers = getattr(data, "sampler", None), getattr(getattr(data, "batch_sampler", None), "sampler", None)
    for sampler in samplers:
        if type(sampler) is DistributedSampler and count == len(sampler):
            return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    return count


def _parcel(results: Iterator[Result]) -> list[Result]:
    parcel, size = [], 0
    for result in results:
        parcel.append(result)
        size += sum(getattr(value, "nbytes", 0) + 200 for value in result.values())
        if size > _PARCEL_BYTES:
            break
    return parcel
