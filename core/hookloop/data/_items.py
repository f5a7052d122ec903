"""Items: what their keys hold, and checking each against the first."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .._base.errors import EngineError, suggest

Item = dict[str, Any]
Batch = dict[str, Any]

# numpy has no bfloat16, so its bits travel under a type of their own.
BFLOAT16 = np.dtype([("bfloat16", np.int16)])
_ARRAYS = (np.ndarray, torch.Tensor)


class Form(NamedTuple):
    """The dtype, rank and frame shape of a numeric key, and the index of the item that they come from."""

    dtype: np.dtype[Any]
    rank: int
    frame: tuple[int, ...]
    example: int


class Layout:
    """The keys of a dataset, learnt from its first item. `raw` items go to a user's `collate` unchanged."""

    def __init__(self, items: Iterable[object], length_key: str | None, raw: bool) -> None:
        self._raw = raw
        # None stands for values that are passed on in a list: strings, and all else that is not numeric.
        self.forms: dict[str, Form | None] = {}
        self.first_lengths: dict[str, int] = {}
        undecided: list[str] = []
        # An empty list has no dtype, so a later item must tell.
        for index, each in enumerate(islice(items, 100)):
            item = _mapping(each, index)
            undecided = list(item) if index == 0 else [key for key in undecided if key in item]
            for key in undecided:
                array = None if key == "seq_tag" else _as_array(item[key])
                self.forms[key] = (
                    None if array is None else Form(array.dtype, array.ndim, array.shape[1:], index)
                )
                if array is not None and array.ndim:
                    self.first_lengths[key] = len(array)
            if not (undecided := [key for key in undecided if _is_empty_list(item[key])]):
                break
        self.keys = set(self.forms)
        for key in ("seq_idx", "num_seqs"):
            self.forms.pop(key, None)
        self.sequences = [key for key, form in self.forms.items() if form and form.rank]
        self.stated_lengths = [key for key in self.sequences if f"{key}_len" in self.keys]
        for key in self.stated_lengths:
            del self.forms[f"{key}_len"]
        if length_key is not None:
            self.require("length_key", length_key)
        self.length_key = length_key or next(iter(self.sequences), None)

    def require(self, option: str, key: str) -> None:
        if key not in self.sequences:
            advice = suggest(str(key), self.sequences)
            raise EngineError(f"{option} names {key!r}, but item 0 has no array of numbers there{advice}")

    def check(self, raw: object, index: int) -> Item:
        """Check an item against the first, and turn its numeric values into arrays unless it is raw."""
        given = raw if type(raw) is dict else _mapping(raw, index)
        if self._raw:
            return self._as_given(given, index)
        if given.keys() != self.keys:
            key = min(self.keys ^ set(given), key=str)
            if key in self.keys:
                raise EngineError(f"{_name(given, index)} is missing the key {key!r}, which item 0 has")
            raise EngineError(f"{_name(given, index)} has the key {key!r}, which item 0 is missing")
        item = {}
        for key, form in self.forms.items():
            value = given[key]
            if form is not None:
                dtype, rank, frame, example = form
                if type(value) is not np.ndarray:
                    value = np.zeros((0, *frame), dtype) if _is_empty_list(value) else _as_array(value)
                if value is None or value.dtype != dtype or value.ndim != rank or value.shape[1:] != frame:
                    found = f"a {type(given[key]).__name__} that is no array of numbers"
                    if value is not None:
                        found = _form_text(value.dtype, value.ndim, value.shape[1:])
                    raise EngineError(
                        f"{_name(given, index)}: key {key!r} holds {found}, "
                        f"but in item {example} it holds {_form_text(dtype, rank, frame)}"
                    )
            elif key != "seq_tag" and isinstance(value, _ARRAYS) and _as_array(value) is not None:
                raise EngineError(f"{_name(given, index)}: key {key!r} holds an array, but not so in item 0")
            item[key] = value
        for key in self.stated_lengths:
            if not np.array_equal(stated := given[f"{key}_len"], len(item[key])):
                raise EngineError(
                    f"{_name(given, index)}: key '{key}_len' is {stated}, but {key!r} has "
                    f"{len(item[key])} frames; cut the padding off {key!r}, or rename '{key}_len'"
                )
        return item

    def _as_given(self, given: Mapping[str, Any], index: int) -> Item:
        for key in self.sequences:
            try:
                len(given[key])
            except (KeyError, TypeError):
                raise EngineError(
                    f"{_name(given, index)} has no sequence under the key {key!r}, where item 0 has one"
                ) from None
        return dict(given)


def _mapping(raw: object, index: int) -> Mapping[str, Any]:
    if not isinstance(raw, Mapping):
        raise EngineError(
            f"item {index} is a {type(raw).__name__}; Batches needs mappings, such as {{'audio': array}}"
        )
    return raw


def _is_empty_list(value: object) -> bool:
    return isinstance(value, list | tuple) and not value


def _as_array(value: object) -> NDArray[Any] | None:
    if isinstance(value, torch.Tensor):
        if value.dtype is torch.bfloat16:
            return value.detach().view(torch.int16).numpy(force=True).view(BFLOAT16)
        return value.numpy(force=True)
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
    elif isinstance(value, list | tuple | range | int | float):
        try:
            array = np.asarray(value, np.int64 if _is_empty_list(value) else None)
        except ValueError:  # rows of different lengths
            return None
        if array.dtype == np.float64:  # as torch.tensor treats Python's floats
            array = array.astype(np.float32)
    else:
        return None
    return array if array.dtype.kind in "biufc" else None


def _name(item: Mapping[str, Any], index: int) -> str:
    name = f"item {index} ({str(item['seq_tag'])!r})" if "seq_tag" in item else f"item {index}"
    return f"{name} from {item['corpus']!r}" if isinstance(item.get("corpus"), str) else name


def _form_text(dtype: np.dtype[Any], rank: int, frame: tuple[int, ...]) -> str:
    shape = ", ".join(["length", *map(str, frame)]) if rank else ""
    return f"dtype {'bfloat16' if dtype == BFLOAT16 else dtype}, rank {rank}, shape ({shape})"
