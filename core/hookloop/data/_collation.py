"""Making a batch of items: by padding, or by the user's function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._base.errors import EngineError
from ._items import BFLOAT16, Batch, Item, Layout

Collate = Callable[[list[Any]], Mapping[str, Any]]


@dataclass(frozen=True)
class Collation:
    """The options `pad` and `collate`."""

    pad: Mapping[str, Any]
    function: Collate | None
    ignore_labels: bool = True
    """Pad a signed integer key named `labels` with -100, which torch's losses ignore."""

    def __post_init__(self) -> None:
        if not isinstance(self.pad, Mapping):
            raise EngineError(f"pad must give a value by key, as in {{'tokens': 1}}, not {self.pad!r}")
        for key, value in self.pad.items():
            if not isinstance(value, Number | np.bool_):
                raise EngineError(f"pad[{key!r}] must be a number, not {value!r}")
        if self.function is not None and not callable(self.function):
            raise EngineError(f"collate must be a function, not {type(self.function).__name__}")
        if self.function is not None and self.pad:
            raise EngineError("collate does its own padding, so pad would have no effect; give one of them")


class Collator:
    """Makes batches from the items of one dataset, whose keys `layout` describes."""

    def __init__(self, options: Collation, layout: Layout) -> None:
        self.function, self._forms = options.function, layout.forms
        self._padding = {}
        if options.ignore_labels and (labels := layout.forms.get("labels")) and labels.dtype.kind == "i":
            self._padding["labels"] = np.array(-100, labels.dtype)
        for key, value in options.pad.items() if layout.keys else ():
            layout.require("pad", key)
            form = layout.forms[key]
            assert form
            self._padding[key] = _as_dtype(key, value, form.dtype)

    def __call__(self, items: list[Item], num_seqs: int) -> Batch:
        batch, places = self._padded(items) if self.function is None else _custom(self.function, items)
        batch["seq_idx"] = _as_tensor(np.array(places, np.int64))
        batch["num_seqs"] = num_seqs
        return batch

    def _padded(self, items: list[Item]) -> tuple[Batch, list[int]]:
        batch: Batch = {}
        for key, form in self._forms.items():
            values = [item[key] for item in items]
            if form is None:
                batch[key] = values
            elif form.rank == 0:
                batch[key] = _as_tensor(np.array(values, form.dtype))
            else:
                lengths = list(map(len, values))
                padded = np.zeros((len(values), max(lengths), *form.frame), form.dtype)
                if key in self._padding:
                    padded[...] = self._padding[key]
                for row, value in enumerate(values):
                    padded[row, : len(value)] = value
                batch[key] = _as_tensor(padded)
                batch[f"{key}_len"] = _as_tensor(np.array(lengths, np.int64))
        return batch, [item["seq_idx"] for item in items]


def _custom(function: Collate, items: list[Item]) -> tuple[Batch, list[int]]:
    given = [{key: value for key, value in item.items() if key != "seq_idx"} for item in items]
    numbers = {id(each): number for number, each in enumerate(given)}
    made = function(handed := list(given))
    if not isinstance(made, Mapping):
        raise EngineError(f"collate must return a mapping, such as a dict, not a {type(made).__name__}")
    # A function may sort the items. That shows in its list, or else in the tags that it returns.
    batch, order = dict(made), [numbers.get(id(each), -1) for each in handed]
    if sorted(order) != list(range(len(items))):
        order = list(range(len(items)))
    if isinstance(tags := batch.get("seq_tag"), list | tuple) and "seq_tag" in items[0]:
        by_tag = {repr(item["seq_tag"]): number for number, item in enumerate(items)}
        if len(by_tag) == len(items) and all(repr(tag) in by_tag for tag in tags):
            order = [by_tag[repr(tag)] for tag in tags]
    elif all("seq_tag" in item for item in items):
        batch.setdefault("seq_tag", [items[number]["seq_tag"] for number in order])
    return batch, [items[number]["seq_idx"] for number in order]


def _as_dtype(key: str, value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A padding value in its key's dtype. Floats are rounded, and any other change of it is refused."""
    try:
        if dtype == BFLOAT16:
            return torch.full((), value, dtype=torch.bfloat16).view(torch.int16).numpy().view(BFLOAT16)
        with np.errstate(all="raise", under="ignore"):
            converted = np.array(value).astype(dtype, casting="same_kind" if dtype.kind == "f" else "unsafe")
        if dtype.kind in "fc" or converted.item() == value:
            return converted
    except (ArithmeticError, TypeError, RuntimeError):
        pass
    name = "bfloat16" if dtype == BFLOAT16 else dtype
    raise EngineError(
        f"pad[{key!r}] is {value!r}, which its dtype {name} cannot hold; give the items another"
    )


def _as_tensor(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder()))
