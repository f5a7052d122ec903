"""The figures of a pass: how many sequences and batches, how much padding, and what the log says of them."""

import logging
from dataclasses import dataclass, field, replace

from ._cursor import rank_and_count

log = logging.getLogger("hookloop.data")

_NOTABLE_PADDING = 0.1


@dataclass
class Accounts:
    """Counts for one epoch on all ranks. `padded_frames` includes the padding, and `frames` does not."""

    sequences: int = 0
    filtered: int = 0
    oversize: int = 0
    batches: int = 0
    frames: int = 0
    padded_frames: int = 0

    @property
    def padding(self) -> float:
        return 1 - self.frames / self.padded_frames if self.padded_frames else 0.0

    def add_batch(self, lengths: list[int]) -> None:
        self.batches += 1
        self.frames += sum(lengths)
        self.padded_frames += len(lengths) * max(lengths)


@dataclass
class Tally(Accounts):
    """Counts of the batches that were really made, whose items may have other lengths than planned."""

    oversize_sequences: set[int] = field(default_factory=set)

    def include(self, other: "Tally") -> None:
        self.batches += other.batches
        self.frames += other.frames
        self.padded_frames += other.padded_frames
        self.oversize_sequences |= other.oversize_sequences

    def correct(self, planned: Accounts) -> Accounts:
        counted = {name: getattr(self, name) for name in ("batches", "frames", "padded_frames")}
        return replace(planned, oversize=len(self.oversize_sequences), **counted)


class Reporter:
    """Logs the accounts of each pass. The lines name no epoch, since the pass may be an evaluation."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def _is_first(self, topic: str) -> bool:
        first = topic not in self._warned
        self._warned.add(topic)
        return first

    def report(self, accounts: Accounts, known: bool = True) -> None:
        """Log the line for a pass. The padding is not `known` when items have other lengths than planned."""
        warn = bool(accounts.filtered or accounts.oversize) and self._is_first("limits")
        if rank_and_count()[0] == 0:
            log.log(
                logging.WARNING if warn else logging.INFO,
                "a pass over %d sequences: %d used, %d filtered, %d oversize; %d batches%s",
                accounts.sequences + accounts.filtered,
                *(accounts.sequences, accounts.filtered, accounts.oversize, accounts.batches),
                f", {accounts.padding:.1%} padding" if known else " are planned",
            )

    def correct(self, planned: Accounts, tally: Tally) -> None:
        """Log the real padding, at the end of a pass whose items had other lengths than planned."""
        warn = tally.padding > planned.padding + _NOTABLE_PADDING and self._is_first("padding")
        advice = "; a dataset that resamples in set_epoch defeats ordering by length, unlike partition or Mix"
        if rank_and_count()[0] == 0:
            log.log(
                logging.WARNING if warn else logging.INFO,
                "items had other lengths than planned: the %d batches read here had %.1f%% padding%s",
                *(tally.batches, 100 * tally.padding, advice * warn),
            )
