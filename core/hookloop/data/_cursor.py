"""How far a pass over an epoch has got, which is the state that `Batches` saves."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace

from torch import distributed

from .._base.errors import EngineError

log = logging.getLogger("hookloop.data")


@dataclass(eq=False)
class Cursor:
    """One rank's place in an epoch. The field names are keys of the checkpoint."""

    epoch: int
    batches: int = 0
    """Planned batches that all ranks have finished together, so that other ranks can go on from there."""
    parts: int = 0
    """Rows already given out of this rank's next planned batch. In a legacy run, parts of that batch."""
    ranks: int = 1
    mark: int = 0
    """For a plan, the sequences that are done. For a stream, the batches that `checksum` covers."""
    checksum: int = 0

    @staticmethod
    def read(state: Mapping[str, int]) -> "Cursor":
        if state.keys() != {field.name for field in fields(Cursor)}:
            raise EngineError(f"the saved position is not one of Batches: it has the keys {list(state)}")
        return Cursor(**state)


def rank_and_count() -> tuple[int, int]:
    """This process's rank and the number of ranks, also under torchrun before the process group exists."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    if "RANK" in os.environ and (count := int(os.environ.get("WORLD_SIZE", "1"))) > 1:
        return int(os.environ["RANK"]), count
    return 0, 1


def next_batch(start: int, rank: int, ranks: int) -> int:
    """The number of the rank's first batch from `start` on. Batch i belongs to rank i mod N."""
    return start + (rank - start) % ranks


def merge(cursors: Sequence[Cursor]) -> tuple[Cursor, int]:
    """A cursor at the first unfinished batch of any rank, and how many batches from there on were trained on.

    That number is 0 unless overflowing batches have put the ranks out of step.
    """
    ranks = len(cursors)
    nexts = [next_batch(each.batches, rank, ranks) for rank, each in enumerate(cursors)]
    first = min(nexts)
    ahead = sum((number - first) // ranks for number in nexts) + sum(each.parts > 0 for each in cursors)
    return replace(cursors[nexts.index(first)], batches=first, parts=0), ahead


def warn_changed(where: str) -> None:
    log.warning(
        "the data or its batching has changed since the position was saved, so this resume is not exact: "
        "the epoch goes on %s, and may repeat or leave out sequences",
        where,
    )
