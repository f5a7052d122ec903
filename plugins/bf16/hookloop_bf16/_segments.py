"""Cutting parameters into segments that are small enough to lift to float32."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hookloop import local_shard

Index = tuple[Any, ...]


def cut(shape: Sequence[int], limit: int) -> Iterator[Index]:
    """Indices of views, of at most `limit` elements each, that cover a tensor whatever its strides."""
    if math.prod(shape) <= limit:
        yield ()
    elif (row := math.prod(shape[1:])) > limit:
        for start in range(shape[0]):
            for inner in cut(shape[1:], limit):
                yield (start, *inner)
    else:
        rows = limit // row
        for start in range(0, shape[0], rows):
            yield (slice(start, start + rows),)


@dataclass(slots=True)
class Segment:
    """A part of a parameter that is updated in one go, with the matching parts of its state."""

    parameter: Tensor
    residual: Tensor
    state: dict[str, Any]
    """The parameter's optimizer state."""
    before: dict[str, Any]
    """The parameter's optimizer state before this update."""
    index: Index
    gradient: Tensor
    gathered: bool = False
    """Whether the index lists the rows of a sparse gradient, and so gives copies and not views."""
    _copies: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def of(self, tensor: Tensor) -> Tensor:
        """This segment of a tensor that has the parameter's shape. Writes to it count after `put_back`."""
        tensor = local_shard(tensor)[0]
        part = tensor[self.index] if self.index else tensor
        if self.gathered:
            self._copies.append((tensor, part))
        return part

    def put_back(self) -> None:
        for tensor, part in self._copies:
            tensor[self.index] = part

    def scalar(self, key: str) -> Any:
        """Every segment of a parameter has to count on from the same `step`."""
        value = self.before[key]
        return value.clone() if self.index and isinstance(value, Tensor) else value


def segments_of(
    parameter: Tensor, residual: Tensor, state: dict[str, Any], gradient: Tensor, limit: int
) -> Iterator[Segment]:
    """A parameter's segments. With a sparse gradient they cover only the rows that have one."""
    segment = partial(Segment, parameter, residual, state, dict(state))
    if not gradient.is_sparse:
        gradient = local_shard(gradient)[0]
        for index in cut(gradient.shape, limit):
            yield segment(index, gradient[index] if index else gradient)
        return
    gradient = gradient.coalesce()
    rows = max(1, limit // max(1, math.prod(gradient.values().shape[1:])))
    for places, values in zip(gradient.indices().split(rows, 1), gradient.values().split(rows), strict=True):
        yield segment(tuple(places), values, gathered=True)


def as_sparse(rows: Tensor) -> Tensor:
    """A sparse tensor that lists every row, also the rows of zeros that `to_sparse` would leave out."""
    places = torch.arange(len(rows), device=rows.device)[None]
    return torch.sparse_coo_tensor(places, rows, rows.shape, is_coalesced=True, check_invariants=False)
