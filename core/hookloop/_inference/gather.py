"""Bringing every rank's rows to rank 0, in the order of the dataset."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any

from .._base.loaders import outermost
from .._base.ranks import Ranks
from .._feed.share import Share

Row = dict[str, Any]
Numbered = tuple[int, Row]
"""A row, after the number of its batch in this rank's pass."""
_Keyed = tuple[tuple[int, ...], Row]

_PARCEL_BYTES = 2**22


def gather_in_memory(rows: Iterable[Numbered], share: Share, ranks: Ranks) -> list[Row]:
    """All ranks' rows on rank 0, and none on the others. All ranks call this together."""
    return [row for _, row in sorted(_on_first_rank(_keyed(rows, share, ranks), ranks), key=itemgetter(0))]


def gather_on_disk(rows: Iterable[Numbered], share: Share, ranks: Ranks) -> Iterator[Row]:
    """Like `gather_in_memory`, for more rows than memory holds. They wait in a temporary file."""
    with tempfile.TemporaryFile() as file:
        offsets = []
        for key, row in _on_first_rank(_keyed(rows, share, ranks), ranks):
            offsets.append((key, file.tell()))
            pickle.dump(row, file)
        for _, offset in sorted(offsets):
            file.seek(offset)
            yield pickle.load(file)


def _keyed(rows: Iterable[Numbered], share: Share, ranks: Ranks) -> Iterator[_Keyed]:
    """Each row with a key to sort by. Data that reorders its dataset has `seq_idx` turned into its index."""
    reordering = outermost(share.data, "dataset_indices")
    by_batch = share.division.by or outermost(share.data, "set_data_context")
    by_item = outermost(share.data, "num_replicas")  # as a DistributedSampler divides
    for count, (batch, row) in enumerate(rows):
        seq_idx = row["seq_idx"] if isinstance(row.get("seq_idx"), int) else -1
        if len(reordering) == 1 and 0 <= seq_idx < len(indices := reordering[0].dataset_indices()):
            seq_idx = row["seq_idx"] = indices[seq_idx]
        yield (seq_idx, batch if by_batch else count if by_item else 0, ranks.rank), row


def _on_first_rank(rows: Iterator[_Keyed], ranks: Ranks) -> Iterator[_Keyed]:
    """The other ranks spool their rows, and then send them in parcels. They need no disk in common."""
    if ranks.rank == 0:
        yield from rows
        while any(parcels := ranks.gather(list[_Keyed]())):
            yield from (row for parcel in parcels for row in parcel)
        return
    with tempfile.TemporaryFile() as file:
        for row in rows:
            pickle.dump(row, file)
        end = file.tell()
        file.seek(0)
        while True:
            parcel, full = [], min(file.tell() + _PARCEL_BYTES, end)
            while file.tell() < full:
                parcel.append(pickle.load(file))
            if not any(ranks.gather(parcel)):
                return
