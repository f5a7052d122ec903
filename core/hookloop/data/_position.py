"""The position in an epoch, which is the state that `Batches` saves."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace

from torch import distributed

from .._base.errors import EngineError

log = logging.getLogger("hookloop.data")


@dataclass(eq=False)
class Position:
    epoch: int
    batches: int = 0
    """Done by all ranks together, which go in step; so another number of ranks can go on from it."""
    parts: int = 0
    """Done of this rank's next batch, if that had to be split."""
    ranks: int = 1
    mark: int = 0
    """Of a plan, the sequences done. Of a stream, the batches that `checksum` covers."""
    checksum: int = 0

    @staticmethod
    def read(state: Mapping[str, int]) -> "Position":
        if state.keys() != {field.name for field in fields(Position)}:
            raise EngineError(f"the saved position is not one of Batches: it has the keys {list(state)}")
        return Position(**state)


def rank_and_count() -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def next_batch(start: int, rank: int, ranks: int) -> int:
    """Batch i belongs to rank i mod N."""
    return start + (rank - start) % ranks


def merge(positions: Sequence[Position]) -> tuple[Position, int]:
    """The first batch that no rank has finished, and how many from there on were trained on all the same.

    There are such batches only when splits have put the ranks out of step.
    """
    ranks = len(positions)
    nexts = [next_batch(each.batches, rank, ranks) for rank, each in enumerate(positions)]
    first = min(nexts)
    ahead = sum((number - first) // ranks for number in nexts) + sum(each.parts > 0 for each in positions)
    return replace(positions[nexts.index(first)], batches=first, parts=0), ahead


def warn_changed(where: str) -> None:
    log.warning(
        "the data or its batching has changed since the position was saved, so this resume is not exact: "
        "the epoch goes on %s, and may repeat or leave out sequences",
        where,
    )
