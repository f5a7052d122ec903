"""Batches from a dataset that can only be iterated."""

import zlib
from collections.abc import Iterator
from itertools import chain, tee

from .._base.rng import derive_seed
from ._accounts import Accounts
from ._collation import Collation, Collator
from ._items import Batch, Item, Layout
from ._reading import Reader
from ._rules import Rules, fill


class Stream:
    """One reading of the dataset, grouped into the batches of all ranks."""

    def __init__(
        self,
        reader: Reader,
        items: Iterator[object],
        rules: Rules,
        length_key: str | None,
        collation: Collation,
    ) -> None:
        self.accounts = Accounts()
        self.dataset_indices: list[int] | None = None
        """By `seq_idx`, the index in the dataset. It is kept only if it is set to a list before reading."""
        self.checksum = derive_seed(reader.seed) % 2**32
        self._reader, self._collation = reader, collation
        self._groups = self._group(items, rules, length_key)

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> list[Item]:
        with self._reader.guard():
            return next(self._groups)

    def collate(self, latest: list[Item], num_seqs: int) -> Batch:
        return self._reader.collate(self._collator, latest, num_seqs, self.accounts.batches - 1, 0)

    def _group(self, items: Iterator[object], rules: Rules, length_key: str | None) -> Iterator[list[Item]]:
        try:
            items, ahead = tee(chain([next(items)], items))
        except StopIteration:
            return
        self.layout = Layout(ahead, length_key, raw=self._collation.function is not None)
        self._collator = Collator(self._collation, self.layout)
        del ahead  # or tee would keep every item for it
        key = self.layout.length_key
        for group in fill(self._rows(items, rules.for_layout(self.layout))):
            lengths = [1 if key is None else len(row[key]) for row in group]
            self.accounts.add_batch(lengths)
            self.checksum = zlib.crc32(repr(lengths).encode(), self.checksum)
            yield group

    def _rows(self, items: Iterator[object], rules: Rules) -> Iterator[tuple[int, Item]]:
        for index, raw in enumerate(items):
            item = self.layout.check(raw, index)
            if not rules.admits({key: len(item[key]) for key in self.layout.sequences}):
                self.accounts.filtered += 1
                continue
            item["seq_idx"] = self.accounts.sequences
            if self.dataset_indices is not None:
                self.dataset_indices.append(index)
            rows = [(rules.room_of(row), row) for row in rules.cut(item)]
            self.accounts.sequences += 1
            self.accounts.oversize += any(room == 0 for room, _ in rows)
            yield from rows
