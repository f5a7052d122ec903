"""`Batches`: its options, its passes over the data, and its position."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from .._base.errors import EngineError, require_int, suggest
from ._accounts import Accounts, Reporter, Tally
from ._collation import Collate, Collation
from ._items import Batch
from ._lengths_file import LengthsFile
from ._mix import Mix
from ._plan import ORDERS, Plan
from ._position import Position, merge, next_batch, rank_and_count, warn_changed
from ._reading import Loaded, Reader, is_indexable, map_in_order, size_of
from ._rules import Chunk, PerKey, Rules, chunk_per_key, per_key
from ._stream import Stream
from ._survey import Counts, Survey, check_lengths

log = logging.getLogger("hookloop.data")

_TOLD: dict[int, int] = {}
"""By `id`, the epoch that a dataset was last told. Several `Batches` may share one."""


class Batches:
    """Padded batches from an indexable or iterable dataset of mappings.

    A batch has each array key padded, `<key>_len`, `seq_idx` (the place in this epoch's order)
    and `num_seqs`. Numbers are stacked, and other values, such as `seq_tag`, come as lists.
    A limit is an int for every sequence key, or a dict by key. Under ranks each gets its share.

    Args:
        max_frames: The limit on a batch's count times its longest length, or a function of the epoch.
        max_seqs: The limit on its count.
        order: `default`, `random`, `sorted`, `sorted_reverse` or `laplace`.
        length_key: The key that ordering goes by; by default the first that holds an array.
        lengths: That key's length in each item, or a dict of them by key. Otherwise they are read once.
        partition: Spread one pass over the data across so many epochs.
        chunk: Cut sequences by `(size, step)`, or by a dict of such pairs.
        min_len: Leave out shorter sequences.
        max_len: Leave out longer sequences.
        workers: Processes that read an indexable dataset. They change neither order nor content.
        seed: With the epoch, it decides the order and the random numbers that the dataset draws.
        pad: By key, the value to pad with instead of 0.
        collate: Makes a batch, a mapping, from a list of items, instead of the padding.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        max_frames: PerKey | Callable[[int], PerKey] | None = None,
        max_seqs: int | None = None,
        order: str = "default",
        length_key: str | None = None,
        lengths: Counts | Mapping[str, Counts] | None = None,
        partition: int = 1,
        chunk: Chunk | None = None,
        min_len: PerKey | None = None,
        max_len: PerKey | None = None,
        workers: int = 0,
        seed: int = 0,
        pad: Mapping[str, float] | None = None,
        collate: Collate | None = None,
    ) -> None:
        require_int("max_seqs", max_seqs, 1, optional=True)
        require_int("partition", partition, 1)
        require_int("workers", workers, 0)
        require_int("seed", seed, 0, bounded=False)
        if order not in ORDERS:
            raise EngineError(f"unknown order {order!r}{suggest(str(order), ORDERS)}")
        self.dataset = dataset
        self._indexable = is_indexable(dataset)
        if not self._indexable:
            for option, given in {
                f"order {order!r}": order != "default",
                "partition": partition > 1,
                "lengths": lengths is not None,
            }.items():
                if given:
                    raise EngineError(
                        f"{option} needs the whole set, but the dataset is a stream; "
                        "give one with a length and indexing, such as a list"
                    )
            if workers:
                log.warning("a stream is read in the main process, so workers=%d has no effect", workers)
        self._budget_of = max_frames if callable(max_frames) else None
        self._rules = Rules(
            max_seqs,
            per_key("max_frames(1)", max_frames(1), 1)
            if callable(max_frames)
            else per_key("max_frames", max_frames, 1),
            per_key("min_len", min_len, 0),
            per_key("max_len", max_len, 0),
            chunk_per_key(chunk),
        )
        self._order, self._length_key, self._partition = order, length_key, int(partition)
        self._workers, self._seed = int(workers), int(seed)
        self._collation = Collation({} if pad is None else pad, collate)
        self._given = check_lengths(lengths, self._items)
        self._survey: Survey | None = None
        self._planned: tuple[int, Plan] | None = None
        self._stream: Stream | None = None
        self._position = Position(epoch=1)
        self._loaded, self._reporter = False, Reporter()
        self._unfinished: list[Position] = []

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, from 1, of the passes that follow. The dataset is told too."""
        require_int("epoch", epoch, 1 if self._partition > 1 else 0)
        if epoch != self._position.epoch:
            self._loaded, self._unfinished = False, []
        if not self._loaded:
            self._position = Position(int(epoch))
        self._tell_dataset(self._position.epoch)

    def __len__(self) -> int:
        """This rank's batches in this epoch."""
        if not self._indexable:
            raise TypeError("a stream's number of batches is not known")
        return len(self._share(self._plan()))

    def shapes(self) -> list[tuple[int, int]] | None:
        """The count and padded length of each of this rank's batches in this epoch; None for a stream."""
        rank, ranks = rank_and_count()
        return self._plan().shapes[rank::ranks] if self._indexable else None

    def accounts(self) -> dict[str, float]:
        """This epoch's figures over all ranks. For a stream, those of its latest pass so far."""
        stream = self._stream.accounts if self._stream else Accounts()
        accounts = self._count() if self._indexable else stream
        return {
            key: getattr(accounts, key) for key in ("sequences", "filtered", "oversize", "batches", "padding")
        }

    def state_dict(self) -> dict[str, int]:
        return asdict(self._position)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass go on from a saved position, unless another epoch is set first."""
        self._position, self._loaded, self._unfinished = Position.read(state), True, []

    def _hookloop_prepare(self, epoch: int, path: Path | None) -> Iterator[None]:
        """For the engine: measure the dataset, a little at a time, and keep the lengths at `path`."""
        if self._indexable:
            self.set_epoch(epoch)
            yield from self._surveying(LengthsFile(path, writes=rank_and_count()[0] == 0) if path else None)

    def _hookloop_regroup(self, states: Sequence[Mapping[str, int]]) -> tuple[dict[str, int], int] | None:
        """For the engine: from the states of another number of ranks, this one's, and its batches done."""
        if any(each.keys() != asdict(self._position).keys() for each in states):
            return None  # of other data, or of a subclass that saves more
        (position, ahead), (rank, ranks) = merge([Position.read(each) for each in states]), rank_and_count()
        if ahead:
            log.warning("split batches had put the ranks out of step, so %d batches come again", ahead)
        return asdict(replace(position, ranks=ranks)), len(range(rank, position.batches, ranks))

    def __iter__(self) -> Iterator[Batch]:
        start = self._position if self._loaded else Position(self._position.epoch)
        ranks = rank_and_count()[1]
        self._position = replace(start, ranks=ranks, parts=start.parts if start.ranks == ranks else 0)
        self._loaded = False
        return self._pass(self._position)

    def _pass(self, position: Position) -> Iterator[Batch]:
        self._tell_dataset(position.epoch)
        self._unfinished.append(position)
        try:
            for batch in self._follow_plan(position) if self._indexable else self._follow_stream(position):
                yield batch
                if any(_TOLD[id(each)] != position.epoch for each in self._told):
                    self._tell_dataset(position.epoch)
        finally:
            if position in self._unfinished:
                self._unfinished.remove(position)
            # The same object may be evaluated on in the middle of a training pass, which then goes on.
            if self._unfinished and self._position is position:
                self._position = self._unfinished[-1]

    def _follow_plan(self, position: Position) -> Iterator[Batch]:
        plan = self._plan()
        if (position.batches or position.parts) and position.checksum != plan.checksum:
            position.batches, position.parts = plan.batch_of(position.mark), 0
            warn_changed(f"after {position.mark} sequences")
        position.checksum = plan.checksum
        numbers, tally, as_planned = self._share(plan, position.batches), Tally(), True
        if not numbers:
            self._reporter.report(plan.accounts)
        for number, (parts, found) in zip(numbers, self._load(numbers, pin=True), strict=True):
            tally.include(found)
            if as_planned and found.frames != plan.frames[number]:
                as_planned = False
                self._recheck([index for _, index, _, _ in plan.pieces(number)])
            if number == numbers[0]:
                self._reporter.report(plan.accounts, known=as_planned)
            if number == numbers[-1] and len(numbers) == len(plan.shapes):
                plan.counted = tally.correct(plan.accounts)
            if len(parts) > 1:
                self._reporter.split()
            for batch in parts[position.parts : -1]:
                position.parts += 1
                yield batch
            position.batches, position.parts = position.batches + position.ranks, 0
            position.mark = plan.sequences_before(position.batches)
            yield from parts[-1:]
        if not as_planned:
            self._reporter.correct(plan.accounts, tally)

    def _follow_stream(self, position: Position) -> Iterator[Batch]:
        # An iterator cannot start again, so what was read ahead from it must not be thrown away.
        if self._stream is None or not isinstance(self.dataset, Iterator):
            self._stream = self._new_stream()
        stream, rank = self._stream, rank_and_count()[0]
        skip = position.batches = max(position.batches, stream.accounts.batches)
        for group in stream:
            read = stream.accounts.batches
            if read == position.mark and stream.checksum != position.checksum:
                warn_changed(f"after {skip} batches")
            if read > skip and (read - 1) % position.ranks == rank:
                position.batches += position.ranks
                position.mark, position.checksum = read, stream.checksum
                yield _pinned(stream.collate(group, self._stream_size()))
        if stream.accounts.batches < position.mark:
            warn_changed("at its end")
        self._reporter.report(stream.accounts)

    def _stream_size(self) -> int:
        # How many sequences a filter will leave is not known until the end.
        size = None if self._rules.min_len or self._rules.max_len else size_of(self.dataset)
        return -1 if size is None else size

    def _batch(self, number: int) -> Batch:
        """One of this rank's batches, for a trial. It does not move the position."""
        if not self._indexable:
            stream = self._new_stream()
            return stream.collate(next(islice(stream, number, None)), self._stream_size())
        return self._loader()(self._share(self._plan())[number]).parts[0]

    def _share(self, plan: Plan, start: int = 0) -> range:
        rank, ranks = rank_and_count()
        return range(next_batch(start, rank, ranks), len(plan.shapes), ranks)

    @property
    def _items(self) -> Any:
        """What is measured and read. Of a `Mix`, the plan selects each epoch's share."""
        return self.dataset._corpora if isinstance(self.dataset, Mix) else self.dataset

    def _reader(self) -> Reader:
        return Reader(self._items, self._seed, self._position.epoch)

    def _new_stream(self) -> Stream:
        rules = replace(self._rules, max_frames=self._budget())
        return Stream(self._reader(), rules, self._length_key, self._collation)

    def _loader(self) -> Callable[[int], Loaded]:
        survey = self._surveyed()
        return partial(self._reader().load, survey.layout, survey.collator, self._plan())

    def _load(self, numbers: range, pin: bool = False) -> Iterator[Loaded]:
        workers = min(self._workers, len(numbers))
        return map_in_order(self._loader(), numbers, workers, pin and torch.cuda.is_initialized())

    def _budget(self) -> dict[str, int]:
        if self._budget_of is None:
            return self._rules.max_frames
        epoch = self._position.epoch
        budget = per_key(f"max_frames({epoch})", self._budget_of(epoch), 1)
        if budget.keys() != self._rules.max_frames.keys():
            raise EngineError(f"max_frames({epoch}) must limit the same keys as max_frames(1) does")
        return budget

    def _plan(self) -> Plan:
        survey, epoch = self._surveyed(), self._position.epoch
        if self._planned is None or self._planned[0] != epoch:
            selection = None
            if isinstance(self.dataset, Mix):  # anew for each pass over the data, like the order
                selection = self._items.select((epoch - 1) // self._partition + 1, self._seed)
            rules = survey.rules.with_budget(self._budget())
            options = self._order, self._partition, self._seed, epoch, selection
            self._planned = epoch, Plan(survey.lengths, survey.key, rules, *options)
        return self._planned[1]

    def _surveyed(self) -> Survey:
        for _ in self._surveying(None):
            pass
        assert self._survey
        return self._survey

    def _surveying(self, file: LengthsFile | None) -> Iterator[None]:
        epoch, survey, items = self._position.epoch, self._survey, self._items
        if survey and survey.epoch in (1, epoch) and survey.size == len(items):
            return
        # As in the first epoch, or a resumed run would plan by other lengths than a whole one;
        # but a dataset that has another size there has other items, and is measured in each epoch.
        self._tell_dataset(1)
        first_size = len(items)
        self._tell_dataset(epoch)
        like = 1 if len(items) == first_size else epoch
        with self._dataset_as_in(like):
            reader, given = Reader(items, self._seed, like), check_lengths(self._given, items)
            survey = Survey(reader, self._rules, self._order, self._length_key, given, self._collation)
            yield from survey.measure(self._workers, file)
        self._survey, self._planned = survey, None

    def _recheck(self, indices: list[int]) -> None:
        if (survey := self._surveyed()).from_file:
            with self._dataset_as_in(survey.epoch):
                survey.recheck(indices)

    def _count(self) -> Accounts:
        """The plan's accounts, unless a pass has shown others, or the dataset has resampled."""
        survey, plan, epoch = self._surveyed(), self._plan(), self._position.epoch
        if plan.counted is None and hasattr(self.dataset, "set_epoch") and epoch != survey.epoch:
            self._tell_dataset(epoch)
            if survey.differs(self._reader()):
                tally = Tally()
                for loaded in self._load(range(len(plan.shapes))):
                    tally.include(loaded.tally)
                plan.counted = tally.correct(plan.accounts)
        plan.counted = plan.counted or plan.accounts
        return plan.counted

    @contextmanager
    def _dataset_as_in(self, epoch: int) -> Iterator[None]:
        self._tell_dataset(epoch)
        try:
            yield
        finally:
            self._tell_dataset(self._position.epoch)

    def _tell_dataset(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
            _TOLD.update(dict.fromkeys(map(id, self._told), epoch))

    @property
    def _told(self) -> list[Any]:
        datasets = self._items.datasets if isinstance(self.dataset, Mix) else [self.dataset]
        return [each for each in datasets if hasattr(each, "set_epoch")]


def _pinned(batch: Batch) -> Batch:
    if not torch.cuda.is_initialized():
        return batch
    return {key: each.pin_memory() if isinstance(each, torch.Tensor) else each for key, each in batch.items()}
