"""`Batches`: its options, its passes over the data, and its position."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import distributed
from torch.utils.data import IterableDataset

from .._base.errors import EngineError, require_int, suggest
from ._items import Batch
from ._plan import ORDERS, Accounts, Plan
from ._reading import Reader, map_in_order
from ._rules import Chunk, PerKey, Rules, chunk_per_key, per_key
from ._stream import Stream
from ._survey import Counts, Survey, check_lengths

log = logging.getLogger("hookloop.data")

_TOLD: dict[int, int] = {}
"""By `id`, the epoch that a dataset was last told. Several `Batches` may share one."""


@dataclass(eq=False)
class _Position:
    epoch: int
    batches: int = 0
    """Done by all ranks together, which go in step; so another number of ranks can go on from it."""
    parts: int = 0
    """Done of this rank's next batch, if that had to be split."""
    ranks: int = 1
    mark: int = 0
    """Of a plan, the sequences done. Of a stream, the batches that `checksum` covers."""
    checksum: int = 0


class Batches:
    """Padded batches from an indexable or iterable dataset of mappings.

    A batch has each array key padded with zeros, `<key>_len`, `seq_idx` (the place in this epoch's order)
    and `num_seqs`. Numbers are stacked, and other values, such as `seq_tag`, come as lists.
    A limit is an int for every sequence key, or a dict by key. Under ranks each gets its share.

    Args:
        max_frames: The limit on a batch's count times its longest length.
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
    """

    def __init__(
        self,
        dataset: Any,
        *,
        max_frames: PerKey | None = None,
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
    ) -> None:
        require_int("max_seqs", max_seqs, 1, optional=True)
        require_int("partition", partition, 1)
        require_int("workers", workers, 0)
        require_int("seed", seed, 0)
        if order not in ORDERS:
            raise EngineError(f"unknown order {order!r}{suggest(str(order), ORDERS)}")
        self.dataset = dataset
        self._indexable = _is_indexable(dataset)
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
        self._rules = Rules(
            max_seqs,
            per_key("max_frames", max_frames, 1),
            per_key("min_len", min_len, 0),
            per_key("max_len", max_len, 0),
            chunk_per_key(chunk),
        )
        self._order, self._length_key, self._partition = order, length_key, int(partition)
        self._workers, self._seed = int(workers), int(seed)
        self._given = check_lengths(lengths, dataset)
        self._survey: Survey | None = None
        self._surveyed_in = 1
        self._planned: tuple[int, Plan] | None = None
        self._stream: Stream | None = None
        self._position = _Position(epoch=1)
        self._loaded = self._warned_of_splits = self._warned_of_limits = False
        self._unfinished: list[_Position] = []

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, from 1, of the passes that follow. The dataset is told too."""
        require_int("epoch", epoch, 1 if self._partition > 1 else 0)
        if epoch != self._position.epoch:
            self._loaded, self._unfinished = False, []
        if not self._loaded:
            self._position = _Position(int(epoch))
        self._tell_dataset(self._position.epoch)

    def __len__(self) -> int:
        """This rank's batches in this epoch."""
        if not self._indexable:
            raise TypeError("a stream's number of batches is not known")
        return len(self._share(self._plan()))

    def shapes(self) -> list[tuple[int, int]] | None:
        """The count and padded length of each of this rank's batches in this epoch; None for a stream."""
        rank, ranks = _ranks()
        return self._plan().shapes[rank::ranks] if self._indexable else None

    def accounts(self) -> dict[str, float]:
        """This epoch's figures over all ranks. For a stream, those of its latest pass so far."""
        stream = self._stream.accounts if self._stream else Accounts()
        accounts = self._plan().accounts if self._indexable else stream
        return {
            key: getattr(accounts, key) for key in ("sequences", "filtered", "oversize", "batches", "padding")
        }

    def state_dict(self) -> dict[str, int]:
        return asdict(self._position)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass go on from a saved position, unless another epoch is set first."""
        if state.keys() != asdict(self._position).keys():
            raise EngineError(f"the saved position is not one of Batches: it has the keys {list(state)}")
        self._position, self._loaded, self._unfinished = _Position(**state), True, []

    def __iter__(self) -> Iterator[Batch]:
        start = self._position if self._loaded else _Position(self._position.epoch)
        ranks = _ranks()[1]
        self._position = replace(start, ranks=ranks, parts=start.parts if start.ranks == ranks else 0)
        self._loaded = False
        return self._pass(self._position)

    def _pass(self, position: _Position) -> Iterator[Batch]:
        self._tell_dataset(position.epoch)
        self._unfinished.append(position)
        try:
            for batch in self._follow_plan(position) if self._indexable else self._follow_stream(position):
                yield batch
                if hasattr(self.dataset, "set_epoch") and _TOLD[id(self.dataset)] != position.epoch:
                    self._tell_dataset(position.epoch)
        finally:
            if position in self._unfinished:
                self._unfinished.remove(position)
            # The same object may be evaluated on in the middle of a training pass, which then goes on.
            if self._unfinished and self._position is position:
                self._position = self._unfinished[-1]

    def _follow_plan(self, position: _Position) -> Iterator[Batch]:
        plan = self._plan()
        if (position.batches or position.parts) and position.checksum != plan.checksum:
            position.batches, position.parts = plan.batch_of(position.mark), 0
            _warn_changed(f"after {position.mark} sequences")
        position.checksum = plan.checksum
        self._report()
        numbers = self._share(plan, position.batches)
        for parts in map_in_order(self._loader(), numbers, self._workers, torch.cuda.is_initialized()):
            if len(parts) > 1 and not self._warned_of_splits:
                self._warned_of_splits = True
                log.warning(
                    "items are longer than planned, so batches are split to stay within the budget and "
                    "there are more than len() says; supply lengths that no item exceeds, for every key"
                )
            for batch in parts[position.parts : -1]:
                position.parts += 1
                yield batch
            position.batches, position.parts = position.batches + position.ranks, 0
            position.mark = plan.sequences_before(position.batches)
            yield from parts[-1:]

    def _follow_stream(self, position: _Position) -> Iterator[Batch]:
        # An iterator cannot start again, so what was read ahead from it must not be thrown away.
        if self._stream is None or not isinstance(self.dataset, Iterator):
            self._stream = Stream(self._reader(), self._rules, self._length_key)
        stream, rank = self._stream, _ranks()[0]
        skip = position.batches = max(position.batches, stream.accounts.batches)
        for group in stream:
            read = stream.accounts.batches
            if read == position.mark and stream.checksum != position.checksum:
                _warn_changed(f"after {skip} batches")
            if read > skip and (read - 1) % position.ranks == rank:
                position.batches += position.ranks
                position.mark, position.checksum = read, stream.checksum
                yield _pinned(stream.layout.collate(group, self._stream_size()))
        if stream.accounts.batches < position.mark:
            _warn_changed("at its end")
        self._report()

    def _stream_size(self) -> int:
        # How many sequences a filter will leave is not known until the end.
        size = None if self._rules.min_len or self._rules.max_len else _size(self.dataset)
        return -1 if size is None else size

    def _batch(self, number: int) -> Batch:
        """One of this rank's batches, for a trial. It does not move the position."""
        if not self._indexable:
            stream = Stream(self._reader(), self._rules, self._length_key)
            group = next(islice(stream, number, None))
            return stream.layout.collate(group, self._stream_size())
        return self._loader()(self._share(self._plan())[number])[0]

    def _share(self, plan: Plan, start: int = 0) -> range:
        rank, ranks = _ranks()
        return range(start + (rank - start) % ranks, len(plan.shapes), ranks)

    def _reader(self) -> Reader:
        return Reader(self.dataset, self._seed, self._position.epoch)

    def _loader(self) -> Callable[[int], list[Batch]]:
        survey = self._surveyed()
        return partial(self._reader().load, survey.layout, survey.rules, self._plan())

    def _plan(self) -> Plan:
        survey, epoch = self._surveyed(), self._position.epoch
        if self._planned is None or self._planned[0] != epoch:
            options = self._order, self._partition, self._seed, epoch
            self._planned = epoch, Plan(survey.lengths, survey.key, survey.rules, *options)
        return self._planned[1]

    def _surveyed(self) -> Survey:
        epoch, survey = self._position.epoch, self._survey
        if survey is None or self._surveyed_in not in (1, epoch) or survey.size != len(self.dataset):
            # As in the first epoch, or a resumed run would plan by other lengths than a whole one;
            # but a dataset that has another size there has other items, and is measured in each epoch.
            self._tell_dataset(1)
            first_size = len(self.dataset)
            self._tell_dataset(epoch)
            like = 1 if len(self.dataset) == first_size else epoch
            self._tell_dataset(like)
            reader, given = Reader(self.dataset, self._seed, like), check_lengths(self._given, self.dataset)
            survey = Survey(reader, self._rules, self._order, self._length_key, given, self._workers)
            self._survey, self._surveyed_in, self._planned = survey, like, None
            self._tell_dataset(epoch)
        return survey

    def _tell_dataset(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
            _TOLD[id(self.dataset)] = epoch

    def _report(self) -> None:
        """It names no epoch, which would make a pass over evaluation data read as training."""
        accounts = self.accounts()
        warn = not self._warned_of_limits and bool(accounts["filtered"] or accounts["oversize"])
        self._warned_of_limits |= warn
        if _ranks()[0] == 0:
            log.log(
                logging.WARNING if warn else logging.INFO,
                "a pass over %d sequences: %d used, %d filtered, %d oversize; %d batches, %.1f%% padding",
                accounts["sequences"] + accounts["filtered"],
                *(accounts["sequences"], accounts["filtered"], accounts["oversize"]),
                *(accounts["batches"], 100 * accounts["padding"]),
            )


def _ranks() -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def _size(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except Exception:
        return None


def _is_indexable(dataset: Any) -> bool:
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise EngineError(f"the dataset must hold items, but is a mapping with the keys {list(dataset)[:5]}")
    if isinstance(dataset, str) or not (hasattr(dataset, "__getitem__") or isinstance(dataset, Iterable)):
        raise EngineError(f"the dataset must be indexable or iterable, not a {type(dataset).__name__}")
    indexing = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
    return indexing and _size(dataset) is not None


def _pinned(batch: Batch) -> Batch:
    if not torch.cuda.is_initialized():
        return batch
    return {key: each.pin_memory() if isinstance(each, torch.Tensor) else each for key, each in batch.items()}


def _warn_changed(where: str) -> None:
    log.warning(
        "the data or its batching has changed since the position was saved, so this resume is not exact: "
        "the epoch goes on %s, and may repeat or leave out sequences",
        where,
    )
