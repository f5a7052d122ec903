"""How much of a pass over the data is done."""

from collections.abc import Callable, Mapping
from typing import Any


class Completion:
    """The share of a pass that is done: by `seq_idx` and `num_seqs`, or else by the number of batches."""

    def __init__(self, lengths: list[int], complete: float, warn: Callable[[str], None]) -> None:
        self.complete = complete or None
        self.num_seqs: int | None = None
        self.seqs_done = 0
        self.batches = max(lengths, default=0) or None  # ranks move in lockstep, so the longest sets the pace
        self._lengths, self._total = lengths, sum(lengths)
        self._warn = warn

    def advance(self, done: int, batch: Any) -> float | None:
        """The share that is complete after `batch`, which brings this rank to `done` batches."""
        share = None
        # Asking `Mapping` is slow, and most batches that are none have no `keys`.
        if hasattr(batch, "keys") and isinstance(batch, Mapping) and "num_seqs" in batch:
            share = self._by_sequences(batch)
        if self.batches is not None and done > self.batches:
            if share is None:
                self._warn(f"the data has more batches than its length of {self.batches}")
            self.batches = None
        if share is None and self.batches is not None:
            alone = self.batches == self._total
            share = (done if alone else sum([min(done, each) for each in self._lengths])) / self._total
        if share is not None and (self.complete is None or share > self.complete):
            self.complete = share if share < 1 else 1.0
        return self.complete

    def check_end(self) -> None:
        if self.num_seqs is not None and self.seqs_done < self.num_seqs:
            self._warn(f"the data ended at seq_idx {self.seqs_done - 1}, but num_seqs is {self.num_seqs}")

    def _by_sequences(self, batch: Mapping[str, Any]) -> float | None:
        try:
            total = _highest(batch["num_seqs"])
            if total is None or total == -1 or (index := _highest(batch.get("seq_idx"))) is None:
                return None
        except (TypeError, ValueError, OverflowError):
            self._warn("seq_idx and num_seqs must hold whole numbers")
            return None
        if not 0 <= index < total:
            self._warn(f"seq_idx {index} does not fit a num_seqs of {total}")
            if total <= 0:
                return None
        elif self.num_seqs not in (None, total):
            self._warn(f"num_seqs changed from {self.num_seqs} to {total}")
        elif index + 1 < self.seqs_done:
            self._warn(
                f"seq_idx fell from {self.seqs_done - 1} to {index}: it must count up through the epoch"
            )
        self.num_seqs, self.seqs_done = total, max(self.seqs_done, index + 1)
        return self.seqs_done / total


def _highest(numbers: Any) -> int | None:
    """The highest value in a number, or in the list, array or tensor that collating has made of it."""
    if type(numbers) is int:
        return numbers
    if hasattr(numbers, "tolist"):  # several times quicker than a tensor's own max()
        numbers = numbers.tolist()
    if isinstance(numbers, list | tuple):
        if numbers and type(numbers[0]) is not int:
            numbers = [number for each in numbers if (number := _highest(each)) is not None]
        numbers = max(numbers, default=None)
    return None if numbers is None else int(numbers)
