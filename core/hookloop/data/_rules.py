"""Filters, chunks and the budget. The arithmetic serves one item's lengths or a whole epoch's."""

import logging
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from .._base.errors import EngineError, require_int
from ._items import Item, Layout

log = logging.getLogger("hookloop.data")
T = TypeVar("T")
PerKey = int | Mapping[str, int]
Chunk = tuple[PerKey, PerKey] | Mapping[str, tuple[int, int]]
Lengths = Mapping[str, Any]
"""For each key an int, or an array with one entry per sequence."""

EVERY: Any = None
"""The key of a limit that holds for every sequence key."""


def per_key(name: str, option: PerKey | None, least: int) -> dict[str, int]:
    limits = {} if option is None else option if isinstance(option, Mapping) else {EVERY: option}
    for key, limit in limits.items():
        require_int(name if key is EVERY else f"{name}[{key!r}]", limit, least)
    return {key: int(limit) for key, limit in limits.items()}


def chunk_per_key(chunk: Chunk | None) -> dict[str, tuple[int, int]]:
    given: Mapping[str, Any] = (
        {} if chunk is None else chunk if isinstance(chunk, Mapping) else {EVERY: chunk}
    )
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in given.values()):
        raise EngineError(f"chunk must be (size, step), or a dict of such pairs by key, not {chunk!r}")
    pairs: dict[str, tuple[int, int]] = {}
    for key, (size, step) in given.items():
        sizes, steps = per_key("chunk size", size, 1), per_key("chunk step", step, 1)
        if not sizes or sizes.keys() != steps.keys():
            raise EngineError(f"chunk needs a size and a step for the same keys, not {chunk!r}")
        if any(steps[each] > sizes[each] for each in sizes):
            raise EngineError(f"chunk {chunk!r} has a step above its size, which would drop frames")
        pairs |= {key if each is EVERY else each: (sizes[each], steps[each]) for each in sizes}
    return pairs


@dataclass(frozen=True)
class Rules:
    """The options of `Batches` that filter, cut and group sequences, each as a limit by key."""

    max_seqs: int | None
    max_frames: dict[str, int]
    min_len: dict[str, int]
    max_len: dict[str, int]
    chunk: dict[str, tuple[int, int]]

    def for_layout(self, layout: Layout) -> "Rules":
        """The same rules, with each limit for `EVERY` key replaced by one for each of the dataset's."""

        def spell(option: str, limits: dict[str, T]) -> dict[str, T]:
            if EVERY not in limits:
                for key in limits:
                    layout.require(option, key)
                return limits
            if not layout.sequences:
                raise EngineError(f"{option} counts frames, but no key of item 0 holds an array of numbers")
            return dict.fromkeys(layout.sequences, limits[EVERY])

        options = ("max_frames", "min_len", "max_len", "chunk")
        rules = Rules(self.max_seqs, *(spell(option, getattr(self, option)) for option in options))
        for key, least in rules.min_len.items():
            if least > rules.max_len.get(key, least):
                raise EngineError(
                    f"min_len is above max_len for {key!r}, so every sequence would be filtered"
                )
        chunks = {key: -(-layout.first_lengths[key] // step) for key, (_, step) in rules.chunk.items()}
        if chunks and max(chunks.values()) - min(chunks.values()) > 1:
            log.warning("item 0's keys give these numbers of chunks, so they will not line up: %s", chunks)
        return rules

    def with_budget(self, max_frames: dict[str, int]) -> "Rules":
        """Rules from `for_layout`, with another `max_frames` for the same keys."""
        spelt = {key: max_frames.get(key) or max_frames[EVERY] for key in self.max_frames}
        return replace(self, max_frames=spelt)

    def admits(self, lengths: Lengths) -> Any:
        admitted = True
        for key, least in self.min_len.items():
            admitted = admitted & (lengths[key] >= least)
        for key, most in self.max_len.items():
            admitted = admitted & (lengths[key] <= most)
        return admitted

    def count_chunks(self, lengths: Lengths) -> Any:
        count = 1
        for key, (_, step) in self.chunk.items():
            count = np.maximum(count, -(-lengths[key] // step))
        return count

    def cut(self, item: Item, first: int = 0, stop: int | None = None) -> Iterator[Item]:
        for number in range(self.count_chunks({key: len(item[key]) for key in self.chunk}))[first:stop]:
            yield item | {key: item[key][number * step :][:size] for key, (size, step) in self.chunk.items()}

    def room(self, lengths: Lengths) -> Any:
        """The size of the largest batch that a sequence may be in; 0 if it is oversize.

        Count times longest length is within the budget exactly when the count is within every member's room.
        """
        room: Any = self.max_seqs or sys.maxsize
        for key in self.max_frames.keys() & lengths.keys():
            fitting = self.max_frames[key] // np.maximum(lengths[key], 1)
            room = np.where(lengths[key] > 0, np.minimum(room, fitting), room)
        return room

    def room_of(self, item: Item) -> int:
        return int(self.room({key: len(item[key]) for key in self.max_frames}))


def fill(members: Iterable[tuple[int, T]]) -> Iterator[list[T]]:
    """Group members into batches, greedily and in order. Each comes with its `Rules.room`."""
    batch: list[T] = []
    limit = sys.maxsize
    for room, member in members:
        if room < limit:
            if batch and room <= len(batch):
                yield batch
                batch = []
            limit = room
        batch.append(member)
        if len(batch) >= limit:
            yield batch
            batch, limit = [], sys.maxsize
    if batch:
        yield batch
