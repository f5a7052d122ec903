"""Cutting examples out of a batch whose layout can only be guessed."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hookloop import map_tensors

from ._marks import tensors_in


def size_of(batch: Any) -> int:
    """The number of examples: the first dimension that most tensors share."""
    sizes = Counter(len(each) for each in tensors_in(batch) if each.ndim)
    return sizes.most_common(1)[0][0] if sizes else 0


def is_batch_first(batch: Any) -> bool:
    return len({len(each) for each in tensors_in(batch) if each.ndim} - {1}) == 1


def cut(batch: Any, start: int, stop: int, *, trim: bool = False) -> Any:
    """With `trim`, `<key>` is padded only as far as its `<key>_len` needs."""
    size = size_of(batch)
    part = map_tensors(lambda each: each[start:stop] if each.ndim and len(each) == size else each, batch)
    if isinstance(part, dict) and trim:
        for key, value in part.items():
            if isinstance(lengths := part.get(f"{key}_len"), Tensor) and isinstance(value, Tensor):
                part[key] = value[:, : int(lengths.max())].contiguous()
    # Texts and tags come as lists.
    if isinstance(part, Mapping) and hasattr(part, "__setitem__"):
        for key in [key for key in part if _is_column(part[key], size)]:
            part[key] = part[key][start:stop]
    elif type(part) in (list, tuple):
        part = type(part)(each[start:stop] if _is_column(each, size) else each for each in part)
    return part


def _is_column(value: Any, size: int) -> bool:
    return type(value) in (list, tuple) and len(value) == size and not tensors_in(value)
