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
    """The examples from `start` to `stop`. With `trim`, `<key>` is cut to the longest `<key>_len`."""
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


def less_padded(part: Any, batches: list[Any]) -> Any:
    """The part with as much of its padding cut off as can be told for sure, or None if that is none."""
    tensors, size = tensors_in(part), size_of(part)
    trimmed = cut(part, 0, size, trim=True)
    if shapes(trimmed) != shapes(part):
        return trimmed
    # Without lengths: the tensors whose width varies between batches, if all their rows end in one value.
    widths = [{shape[1:2] for shape in each} for each in zip(*map(shapes, batches), strict=False)]
    padded = {each for each, seen in zip(tensors, widths, strict=False) if len(seen) > 1}
    spare = min(map(_constant_columns, padded), default=0) - 1
    if size < 2 or spare < 1:
        return None
    return map_tensors(lambda each: each[:, :-spare].contiguous() if each in padded else each, part)


def shapes(batch: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(each.shape) for each in tensors_in(batch))


def _constant_columns(tensor: Tensor) -> int:
    constant = (tensor == tensor[:1, -1:]).transpose(0, 1).flatten(1).all(1)
    return int(constant.flip(0).cumprod(0).sum())


def _is_column(value: Any, size: int) -> bool:
    return type(value) in (list, tuple) and len(value) == size and not tensors_in(value)
