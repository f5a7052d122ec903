"""Turning the result of a recipe's `forward` into rows, one for each sequence."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.containers import describe, named_parts
from .._base.errors import EngineError


def rows(result: Any, batch: Any) -> list[dict[str, Any]]:
    """A forward function's result as one dict per sequence, without padding."""
    if isinstance(result, Mapping):
        columns = {key: _column(repr(key), value) for key, value in (named_parts(result) or {}).items()}
    else:
        columns = {"output": _column("result", result, tensor=True)}
    for key in ("seq_tag", "seq_idx"):
        value = columns.get(key, (named_parts(batch) or {}).get(key))
        if value is not None:
            value = value.tolist() if isinstance(value, Tensor | np.ndarray) else value
            columns[key] = value if isinstance(value, list | tuple) else [value]
    sizes = {key: len(column) for key, column in columns.items()}
    if len(set(sizes.values())) != 1:
        raise EngineError(f"forward must give one row per sequence, batch first; the rows number {sizes}")
    for key in [key for key in columns if f"{key}_len" in columns]:
        columns[key] = _unpadded(key, columns[key], columns.pop(f"{key}_len"))
    # A copy, so that a row which is kept does not keep its whole batch.
    owned = [
        [np.array(v) if isinstance(v, np.ndarray | np.generic) else v for v in c] for c in columns.values()
    ]
    return [dict(zip(columns, values, strict=True)) for values in zip(*owned, strict=True)]


def _column(name: str, value: Any, tensor: bool = False) -> Any:
    """One of forward's values as something that has one element for each sequence."""
    if isinstance(value, Tensor) and value.is_nested:
        return _column(name, list(value.unbind()))
    if isinstance(value, Tensor) and value.ndim:
        value = value.detach().cpu()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, np.ndarray) and value.ndim:
        return value
    if isinstance(value, list) and not tensor:
        return [_column(name, item[None])[0] if isinstance(item, Tensor) else item for item in value]
    wanted = 'a mapping such as {"text": [...]}' if tensor else "a list"
    raise EngineError(f"forward's {name} must be a batch-first tensor or {wanted}, not {describe(value)}")


def _unpadded(key: str, column: Any, lengths: Any) -> list[Any]:
    for row, size in zip(column, lengths, strict=True):
        if np.ndim(size) or not np.ndim(row) or size != int(size) or not 0 <= size <= len(row):
            raise EngineError(
                f"forward's {key}_len is {size}, which does not fit a row of shape {np.shape(row)}"
            )
    return [row[: int(size)] for row, size in zip(column, lengths, strict=True)]
