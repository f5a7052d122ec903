"""Checksums of a dataset's items, by which the engine tells whether each rank has data of its own."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from .._base import rng
from .._feed.digest import digest
from .._feed.sameness import spread
from ._reading import Reader

STREAM_ITEMS = 8
"""How many of a stream's first items are compared."""


def by_key(items: Iterable[object]) -> dict[str, int | None]:
    """One checksum for each of the items' keys."""
    marks: dict[str, list[int]] = {}
    for item in items:
        for key, value in item.items() if isinstance(item, Mapping) else ():
            marks.setdefault(f"key {key}", []).append(digest(value))
    return {name: digest(each) for name, each in marks.items()}


def of_indexable(dataset: object, size: int) -> dict[str, int | None]:
    """The checksums of items from all through a dataset. A key that changes between readings gets None."""
    reader = Reader(dataset, seed=0, epoch=1)
    with rng.undisturbed(rng.CPU, reader):
        first, second = (by_key(_readable(reader, spread(size, reader.plain))) for _ in range(2))
    return {"size": size} | {name: mark if mark == second.get(name) else None for name, mark in first.items()}


def _readable(reader: Reader, indices: list[int]) -> Iterator[object]:
    for index in indices:
        with suppress(Exception):  # a filter may leave a broken item out; if not, the pass reports it
            yield reader.read(index)
