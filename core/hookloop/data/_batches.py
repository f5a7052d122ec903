"""`Batches`: its options, its passes over the data, and its position."""

import logging
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import islice, tee
from pathlib import Path
from typing import Any

import torch

from .._api.engine_aware import DataContext
from .._base.errors import EngineError, require_int, suggest
from .._base.loaders import length
from .._base.rng import derive_seed
from . import _content
from ._accounts import Accounts, Reporter, Tally
from ._collation import Collate, Collation, Collator
from ._cursor import Cursor, merge, next_batch, rank_and_count, warn_changed
from ._epochs import DatasetEpoch
from ._items import Batch
from ._lengths_file import LengthsFile
from ._mix import Mix
from ._overflow import PlannedPass
from ._plan import ORDERS, Plan
from ._reading import BatchReader, Loaded, Reader, is_indexable, pinned
from ._rules import Chunk, PerKey, Rules, chunk_per_key, per_key
from ._stream import Stream
from ._survey import Counts, Survey, check_lengths

log = logging.getLogger("hookloop.data")


class Batches:
    """Padded batches from an indexable or iterable dataset of mappings.

    A batch has each array key padded, `<key>_len`, `seq_idx` (the place in this epoch's order)
    and `num_seqs`. Numbers are stacked, and other values, such as `seq_tag`, come as lists.
    A limit is an int for every sequence key, or a dict by key. Ranks that have the same dataset
    divide the batches among them.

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
            By default it is the run's seed, or 0 outside an engine.
        pad: By key, the value to pad with instead of 0, or of -100 for an integer key `labels`.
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
        seed: int | None = None,
        pad: Mapping[str, float] | None = None,
        collate: Collate | None = None,
    ) -> None:
        require_int("max_seqs", max_seqs, 1, optional=True)
        require_int("partition", partition, 1)
        require_int("workers", workers, 0)
        require_int("seed", seed, 0, bounded=False, optional=True)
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
        self._workers, self._own_seed = int(workers), None if seed is None else int(seed)
        self._collation = Collation({} if pad is None else pad, collate)
        self._given = check_lengths(lengths, self._items)
        self._dataset_epoch = DatasetEpoch(dataset)
        self._survey: Survey | None = None
        self._planned: tuple[tuple[int, DataContext], Plan] | None = None
        self._stream: Stream | None = None
        self._checksums: dict[str, int | None] | None = None
        self._opened: tuple[int, Iterator[object]] | None = None
        """An epoch, and the reading of a stream that has begun for it in order to compare the ranks."""
        self._reporter, self._context = Reporter(), DataContext()
        self._cursor = Cursor(epoch=1)
        self._loaded = False
        """Whether the next pass goes on from `_cursor`, which `load_state_dict` has set."""
        self._training: Cursor | None = None
        """The cursor of the engine's training pass, which other passes in the meantime do not affect."""
        self._training_is_next = False
        self._dataset_indices: list[int] = []

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, from 1, of the passes that follow. The dataset is told too."""
        require_int("epoch", epoch, 1 if self._partition > 1 else 0)
        if epoch != self._cursor.epoch or not self._loaded:
            self._cursor, self._loaded = Cursor(int(epoch)), False
        self._tell_dataset(self._cursor.epoch)

    def __len__(self) -> int:
        """The number of this rank's planned batches in this epoch."""
        if not self._indexable:
            raise TypeError("a stream's number of batches is not known")
        return len(self._share(self._plan()))

    def shapes(self) -> list[tuple[int, int]] | None:
        """The count and padded length of each of this rank's batches in this epoch; None for a stream."""
        rank, ranks = self._division
        return self._plan().shapes[rank::ranks] if self._indexable else None

    def accounts(self) -> dict[str, float]:
        """This epoch's figures over all ranks. For a stream, those of its latest pass so far."""
        stream = self._stream.accounts if self._stream else Accounts()
        accounts = self._count() if self._indexable else stream
        return {
            key: getattr(accounts, key) for key in ("sequences", "filtered", "oversize", "batches", "padding")
        }

    def batch(self, number: int) -> Batch:
        """Read the batch that `shapes()[number]` describes, without moving the position."""
        if not self._indexable:
            stream = self._new_stream()
            return stream.collate(next(islice(stream, number, None)), self._stream_size())
        planned = self._share(self._plan())[number]
        return next(self._planned_pass(Cursor(self._cursor.epoch)).batches(range(planned, planned + 1)))

    def state_dict(self) -> dict[str, int]:
        """The position of the engine's training pass, or else of the latest pass."""
        return asdict(self._training or self._cursor)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass go on from a saved position, unless another epoch is set first."""
        self._cursor, self._loaded, self._training = Cursor.read(state), True, None

    # The protocol `EngineAware`, which describes these four methods.

    def set_data_context(self, context: DataContext) -> None:
        self._context, self._training_is_next = context, not context.evaluation

    def prepare_epoch(
        self, epoch: int | None, path: Path | None, fresh: bool = False
    ) -> Generator[None, None, dict[str, int | None]]:
        if epoch is not None:
            self.set_epoch(epoch)
        rank, ranks = rank_and_count()
        if fresh:
            self._survey = None
        if self._indexable:
            yield from self._surveying(LengthsFile(path, rank == 0) if path else None, fresh)
        if self._checksums is None and ranks > 1 and not self._context.legacy:
            self._checksums = self._read_checksums()
        return {"plan": self._plan().checksum if self._indexable else None, **(self._checksums or {})}

    def _read_checksums(self) -> dict[str, int | None]:
        if self._indexable:
            return _content.of_indexable(self._items, len(self._items))
        kept, trial = tee((reader := self._reader()).stream())
        if not self._context.evaluation or isinstance(self.dataset, Iterator):
            self._opened = self._cursor.epoch, kept  # the stream may not give these items a second time
        with reader.guard():
            return _content.by_key(islice(trial, _content.STREAM_ITEMS))

    def regroup_states(self, states: Sequence[Mapping[str, int]]) -> tuple[dict[str, int], int] | None:
        if any(each.keys() != asdict(self._cursor).keys() for each in states):
            return None  # they are states of other data, or of a subclass that saves more
        if any(each["ranks"] != len(states) for each in states):
            return None  # each rank had data of its own
        (cursor, ahead), (rank, ranks) = merge([Cursor.read(each) for each in states]), rank_and_count()
        if ahead:
            log.warning("overflowing batches had put the ranks out of step, so %d batches come again", ahead)
        return asdict(replace(cursor, ranks=ranks)), len(range(rank, cursor.batches, ranks))

    def dataset_indices(self) -> Sequence[int]:
        return self._dataset_indices

    def __iter__(self) -> Iterator[Batch]:
        start = self._cursor if self._loaded else Cursor(self._cursor.epoch)
        ranks = self._division[1]
        cursor = replace(start, ranks=ranks, parts=start.parts if start.ranks == ranks else 0)
        self._cursor, self._loaded = cursor, False
        if self._training_is_next:
            self._training, self._training_is_next = cursor, False
        return self._pass(cursor, self._context)

    def _pass(self, cursor: Cursor, context: DataContext) -> Iterator[Batch]:
        batches = self._follow_plan(cursor) if self._indexable else self._follow_stream(cursor)
        try:
            self._cursor, self._context = cursor, context
            self._tell_dataset(cursor.epoch)
            for batch in batches:
                yield batch
                # Another pass over this object, or over its dataset, may have run in the meantime.
                self._cursor, self._context, self._training_is_next = cursor, context, False
                self._dataset_epoch.restore(cursor.epoch, context.legacy)
        finally:
            batches.close()
            if self._training is cursor:
                self._training = None
            self._context = self._context._replace(evaluation=False)

    def _follow_plan(self, cursor: Cursor) -> Generator[Batch, None, None]:
        plan = self._plan()
        if (cursor.batches or cursor.parts) and cursor.checksum != plan.checksum:
            cursor.batches, cursor.parts = plan.batch_of(cursor.mark), 0
            warn_changed(f"after {cursor.mark} sequences")
        cursor.checksum = plan.checksum
        if self._context.evaluation:
            self._dataset_indices = plan.dataset_indices.tolist()
        numbers, as_planned = self._share(plan, cursor.batches), True
        whole = len(numbers) == len(plan.shapes) and not cursor.parts

        def compare_with_plan(number: int, loaded: Loaded) -> None:
            nonlocal as_planned
            if as_planned and loaded.tally.frames != plan.frames[number]:
                as_planned = False
                self._recheck([index for _, index, _, _ in plan.rows(number)])
            if number == numbers[0]:
                self._reporter.report(plan.accounts, known=as_planned)

        if not numbers:
            self._reporter.report(plan.accounts)
            return
        planned_pass = self._planned_pass(cursor)
        yield from planned_pass.batches(
            numbers, self._workers, torch.cuda.is_initialized(), compare_with_plan
        )
        if whole:
            plan.counted = planned_pass.tally.correct(plan.accounts)
        if not as_planned:
            self._reporter.correct(plan.accounts, planned_pass.tally)

    def _follow_stream(self, cursor: Cursor) -> Generator[Batch, None, None]:
        # An iterator cannot start again, so what was read ahead from it must not be thrown away.
        if self._stream is None or not isinstance(self.dataset, Iterator):
            self._stream = self._new_stream()
            if self._context.evaluation:
                self._dataset_indices = self._stream.dataset_indices = []
        stream, rank = self._stream, self._division[0]
        skip = cursor.batches = max(cursor.batches, stream.accounts.batches)
        for group in stream:
            read = stream.accounts.batches
            if read == cursor.mark and stream.checksum != cursor.checksum:
                warn_changed(f"after {skip} batches")
            if read > skip and (read - 1) % cursor.ranks == rank:
                cursor.batches += cursor.ranks
                cursor.mark, cursor.checksum = read, stream.checksum
                yield pinned(stream.collate(group, self._stream_size()))
        if stream.accounts.batches < cursor.mark:
            warn_changed("at its end")
        self._reporter.report(stream.accounts)

    def _stream_size(self) -> int:
        # How many sequences a filter will leave is not known until the end.
        size = None if self._rules.min_len or self._rules.max_len else length(self.dataset)
        return -1 if size is None else size

    def _share(self, plan: Plan, start: int = 0) -> range:
        """The numbers of this rank's planned batches, from `start` on."""
        rank, ranks = self._division
        return range(next_batch(start, rank, ranks), len(plan.shapes), ranks)

    @property
    def _division(self) -> tuple[int, int]:
        """This rank, and the number of ranks among which the batches are divided."""
        return rank_and_count() if self._context.divide else (0, 1)

    @property
    def _items(self) -> Any:
        """What is measured and read: the dataset, or all the corpora of a `Mix`."""
        return self.dataset.corpora if isinstance(self.dataset, Mix) else self.dataset

    @property
    def _seed(self) -> int:
        return self._context.seed if self._own_seed is None else self._own_seed

    @property
    def _random_epoch(self) -> int:
        """The epoch that seeds random numbers. Every evaluation draws those of the first."""
        return 1 if self._context.evaluation and not self._context.legacy else self._cursor.epoch

    def _reader(self) -> Reader:
        own = self._indexable and not self._context.divide  # then the ranks read other items at one index
        seed = derive_seed(self._seed, rank_and_count()[0]) if own else self._seed
        return Reader(self._items, seed, self._random_epoch)

    def _run_collation(self) -> Collation:
        return replace(self._collation, ignore_labels=not self._context.legacy)

    def _new_stream(self) -> Stream:
        rules = replace(self._rules, max_frames=self._budget())
        reader, opened, self._opened = self._reader(), self._opened, None
        goes_on = opened and (opened[0] == self._cursor.epoch or isinstance(self.dataset, Iterator))
        items = opened[1] if opened and goes_on else reader.stream()
        return Stream(reader, items, rules, self._length_key, self._run_collation())

    def _planned_pass(self, cursor: Cursor) -> PlannedPass:
        layout = self._surveyed().layout
        reader = BatchReader(self._reader(), layout, Collator(self._run_collation(), layout), self._plan())
        return PlannedPass(reader, cursor, self._context.legacy, Tally())

    def _budget(self) -> dict[str, int]:
        if self._budget_of is None:
            return self._rules.max_frames
        epoch = self._cursor.epoch
        budget = per_key(f"max_frames({epoch})", self._budget_of(epoch), 1)
        if budget.keys() != self._rules.max_frames.keys():
            raise EngineError(f"max_frames({epoch}) must limit the same keys as max_frames(1) does")
        return budget

    def _plan(self) -> Plan:
        survey, key = self._surveyed(), (self._cursor.epoch, self._context)
        if self._planned is None or self._planned[0] != key:
            cycle = (self._random_epoch - 1) // self._partition
            plan = Plan(
                survey.lengths,
                survey.key,
                survey.rules.with_budget(self._budget()),
                order=self._order,
                partition=self._partition,
                seed=self._seed,
                cycle=cycle,
                part=(self._cursor.epoch - 1) % self._partition,
                selection=self._items.select(cycle + 1, self._seed)
                if isinstance(self.dataset, Mix)
                else None,
                legacy=self._context.legacy,
            )
            self._planned = key, plan
        return self._planned[1]

    def _surveyed(self) -> Survey:
        for _ in self._surveying(None, fresh=False):
            pass
        assert self._survey
        return self._survey

    def _surveying(self, file: LengthsFile | None, fresh: bool) -> Iterator[None]:
        """Measure the dataset unless that has been done, yielding often."""
        epoch, survey, items = self._cursor.epoch, self._survey, self._items
        if survey and survey.epoch in (1, epoch) and survey.size == len(items):
            return
        # It is measured as in the first epoch, or a resumed run would plan by other lengths than a whole one.
        # But a dataset that has another size there has other items, and is measured in each epoch.
        with self._dataset_as_in(1):
            first_size = len(items)
        like = 1 if len(items) == first_size else epoch
        with self._dataset_as_in(like):
            # Not the run's seed, so that lengths which `len()` measured before there was a run stay valid.
            reader, given = Reader(items, self._own_seed or 0, like), check_lengths(self._given, items)
            survey = Survey(reader, self._rules, self._order, self._length_key, given, self._collation)
            yield from survey.measure(self._workers, file, fresh)
        self._survey, self._planned = survey, None

    def _recheck(self, indices: list[int]) -> None:
        if (survey := self._surveyed()).from_file:
            with self._dataset_as_in(survey.epoch):
                survey.recheck(indices)

    def _count(self) -> Accounts:
        """The plan's accounts, unless a pass has counted others or the dataset has resampled its items."""
        survey, plan, epoch = self._surveyed(), self._plan(), self._cursor.epoch
        if plan.counted is None and hasattr(self.dataset, "set_epoch") and epoch != survey.epoch:
            self._tell_dataset(epoch)
            if survey.differs(self._reader()):
                counting = self._planned_pass(Cursor(epoch))
                for _ in counting.batches(range(len(plan.shapes)), self._workers):
                    pass
                plan.counted = counting.tally.correct(plan.accounts)
        plan.counted = plan.counted or plan.accounts
        return plan.counted

    @contextmanager
    def _dataset_as_in(self, epoch: int) -> Iterator[None]:
        self._tell_dataset(epoch)
        try:
            yield
        finally:
            self._tell_dataset(self._cursor.epoch)

    def _tell_dataset(self, epoch: int) -> None:
        self._dataset_epoch.set(epoch, self._context.legacy)
