"""The keys and lengths of an indexable dataset: supplied, or else read once."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._base.errors import EngineError
from ._items import Layout
from ._plan import Ints
from ._reading import Reader, map_in_order
from ._rules import EVERY, Rules

log = logging.getLogger("hookloop.data")
Counts = Sequence[int] | NDArray[Any] | torch.Tensor
_BLOCK = 256


def check_lengths(lengths: Counts | Mapping[str, Counts] | None, dataset: Any) -> dict[str, Ints]:
    given = {} if lengths is None else lengths if isinstance(lengths, Mapping) else {EVERY: lengths}
    checked = {}
    for key, values in given.items():
        array, name = np.asarray(values), "lengths" if key is EVERY else f"lengths[{key!r}]"
        if array.shape != (len(dataset),):
            raise EngineError(f"{name} has the shape {array.shape}, but the dataset has {len(dataset)} items")
        if (
            array.dtype.kind not in "iuf"
            or not np.all(np.isfinite(array) & (array >= 0))
            or np.any(array % 1)
        ):
            raise EngineError(f"{name} must count frames: whole numbers of at least 0")
        checked[key] = array.astype(np.int64, copy=False)
    return checked


class Survey:
    """What planning needs to know: the layout, the rules for its keys, and their lengths."""

    def __init__(
        self,
        reader: Reader,
        rules: Rules,
        order: str,
        length_key: str | None,
        given: dict[str, Ints],
        workers: int,
    ) -> None:
        self.size = len(reader.dataset)
        if not self.size:
            rules, length_key, given = Rules(None, {}, {}, {}, {}), None, {}
        with reader.guard():
            self.layout = layout = Layout(map(reader.read, range(self.size)), length_key)
        self.rules = rules.for_layout(layout)
        for key in given.keys() - {EVERY}:
            layout.require("lengths", key)
        self.key = "" if layout.length_key is None else layout.length_key
        self.lengths = {self.key if key is EVERY else key: each for key, each in given.items()}
        if layout.length_key is None:  # items of numbers and strings alone
            if self.size and not given and order not in ("default", "random"):
                raise EngineError(
                    f"order {order!r} goes by length, but no key of item 0 holds an array of numbers; "
                    "supply `lengths`"
                )
            self.lengths.setdefault("", np.ones(self.size, np.int64))
            return
        needed = {self.key, *self.rules.min_len, *self.rules.max_len, *self.rules.chunk}
        # Under one budget for all keys, a transcript beside audio never decides a batch's size, so it
        # need not be read. Should an item prove otherwise, its batch is split when it is loaded.
        first = layout.first_lengths
        needed |= {
            key for key in self.rules.max_frames if key in rules.max_frames or first[key] > first[self.key]
        }
        if missing := sorted(needed - self.lengths.keys()):
            if given:
                log.warning(
                    "reading every item for the lengths of %s; `lengths` can be a dict by key", missing
                )
            blocks = map_in_order(partial(_measure, reader, layout), range(0, self.size, _BLOCK), workers)
            measured = np.ascontiguousarray(np.concatenate(list(blocks)).T)
            self.lengths = dict(zip(layout.sequences, measured, strict=True)) | self.lengths


def _measure(reader: Reader, layout: Layout, start: int) -> Ints:
    """The lengths of a block of items: a row for each, a column for each sequence key."""
    with reader.guard():
        indices = range(start, min(start + _BLOCK, len(reader.dataset)))
        items = (layout.check(reader.read(index), index) for index in indices)
        return np.array([[len(item[key]) for key in layout.sequences] for item in items], np.int64)
