"""An epoch's batches, worked out from lengths alone."""

import zlib
from collections.abc import Iterator
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from .._base.errors import EngineError
from .._base.rng import derive_seed
from ._accounts import Accounts
from ._rules import Lengths, Rules, fill

Ints = NDArray[np.int64]
ORDERS = ("default", "random", "sorted", "sorted_reverse", "laplace")
_LAPLACE_BIN = 1000


def arrange(order: str, lengths: Ints, seed: int) -> Ints:
    """The indices of the sequences in one of `ORDERS`."""
    if order == "default":
        return np.arange(len(lengths))
    if order in ("sorted", "sorted_reverse"):
        return _argsort(lengths, reverse=order == "sorted_reverse")
    indices = np.random.default_rng(seed).permutation(len(lengths))
    if order == "laplace":
        for number, part in enumerate(np.array_split(indices, max(2, round(len(lengths) / _LAPLACE_BIN)))):
            part[:] = part[_argsort(lengths[part], reverse=number % 2 == 1)]
    return indices


def _argsort(lengths: Ints, reverse: bool) -> Ints:
    longest = lengths.max(initial=0)
    # numpy sorts types of up to 16 bits by radix, in linear time.
    keys = (longest - lengths if reverse else lengths).astype(np.min_scalar_type(longest))
    return np.argsort(keys, kind="stable")


class Plan:
    """The batches of all ranks in one epoch. Each row of a batch is a sequence, or a chunk of one.

    An epoch is the `part`-th of `partition` parts of the `cycle`-th pass over the data. A `selection` holds
    the indices to plan with, instead of each item once; indices beyond the dataset's end wrap around.
    """

    def __init__(
        self,
        lengths: Lengths,
        key: str,
        rules: Rules,
        *,
        order: str,
        partition: int,
        seed: int,
        cycle: int,
        part: int,
        selection: Ints | None,
        legacy: bool,
    ) -> None:
        self.rules = rules
        if selection is not None:
            lengths = {each: values[selection % max(len(values), 1)] for each, values in lengths.items()}
        # A slice of a laplace order would hold only short or only long sequences, so each part is ordered.
        by_part = order == "laplace" and partition > 1 and not legacy
        ordered = arrange("random" if by_part else order, lengths[key], derive_seed(seed, "order", cycle))
        # Filtering comes first, so that sub-epochs are even and the last seq_idx is num_seqs - 1.
        admitted = np.flatnonzero(np.broadcast_to(rules.admits(lengths), len(ordered))[ordered])
        if 0 < len(admitted) < partition:
            raise EngineError(
                f"partition={partition} leaves epochs empty: there are {len(admitted)} sequences"
            )
        size, extra = divmod(len(admitted), partition)
        first, stop = (each * size + min(each, extra) for each in (part, part + 1))
        self.indices = ordered[admitted[first:stop]]
        if by_part:
            within = arrange(order, lengths[key][self.indices], derive_seed(seed, "order", cycle, part))
            self.indices = self.indices[within]
        self.dataset_indices = self.indices
        """By `seq_idx`, the index in the dataset. For a `Mix`, `indices` counts in the corpora instead."""
        # A filtered sequence is counted in the sub-epoch whose stretch of the order it lies in.
        edges = np.append(admitted, len(ordered))
        stretch = (len(ordered) if part == partition - 1 else edges[stop]) - (edges[first] if part else 0)

        rows = {each: lengths[each].take(self.indices) for each in lengths}
        if selection is not None:
            self.indices = selection[self.indices]
        self.seq_idx = np.arange(len(self.indices))
        self.chunk_numbers: Ints | None = None
        if rules.chunk:
            counts = rules.count_chunks(rows)
            self.seq_idx = np.repeat(self.seq_idx, counts)
            self.chunk_numbers = np.arange(len(self.seq_idx)) - (np.cumsum(counts) - counts)[self.seq_idx]
            rows = {each: rows[each][self.seq_idx] for each in rows}
            for each, (size, step) in rules.chunk.items():
                rows[each] = np.clip(rows[each] - self.chunk_numbers * step, 0, size)

        rooms = np.broadcast_to(rules.room(rows), len(self.seq_idx))
        counts = np.fromiter(map(len, fill(zip(rooms.tolist(), repeat(None)))), np.int64)
        self.starts = np.concatenate([[0], np.cumsum(counts)])
        longest = np.maximum.reduceat(rows[key], self.starts[:-1])
        self.shapes: list[tuple[int, int]] = list(zip(counts.tolist(), longest.tolist(), strict=True))
        self.frames = np.add.reduceat(rows[key], self.starts[:-1])
        self.checksum = zlib.crc32(self.starts.data, zlib.crc32(self.indices.data, derive_seed(seed)))
        self.accounts = Accounts(
            sequences=len(self.indices),
            filtered=int(stretch) - len(self.indices),
            oversize=len(np.unique(self.seq_idx[rooms == 0])),
            batches=len(counts),
            frames=int(rows[key].sum()),
            padded_frames=int(counts @ longest),
        )
        self.counted: Accounts | None = None
        """The accounts of the batches as they really are, once those are known."""

    def rows(self, number: int) -> Iterator[tuple[int, int, int, int | None]]:
        """For each row of a batch: its `seq_idx`, its item's index, and the start and stop of its chunks."""
        start, stop = self.starts[number : number + 2]
        seq_idx = self.seq_idx[start:stop]
        sequences = seq_idx.tolist(), self.indices[seq_idx].tolist()
        if self.chunk_numbers is None:
            return zip(*sequences, repeat(0), repeat(None))
        # A sequence's last chunk is open-ended, in case the item proves longer than planned.
        chunks = [*self.chunk_numbers[start : stop + 1].tolist(), 0]
        return zip(*sequences, chunks, [following or None for following in chunks[1:]], strict=False)

    def sequences_before(self, number: int) -> int:
        return int(self.seq_idx[self.starts[number]]) if number < len(self.shapes) else len(self.indices)

    def batch_of(self, seq_idx: int) -> int:
        return int(np.searchsorted(self.starts, np.searchsorted(self.seq_idx, seq_idx), "right")) - 1
