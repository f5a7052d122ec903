"""Tensors whose rows are divided among the ranks. They are DTensors, which only a sharded run imports."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn


def is_sharded(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def shard_count(tensor: Any) -> int:
    """Among how many ranks a tensor is divided. The first so many ranks together hold all of it."""
    return tensor.device_mesh.size() if is_sharded(tensor) else 1


def rows_of(count: int, rank: int, ranks: int) -> range:
    """The rows that a rank holds. They are divided as by `torch.chunk`, so the last ranks may have none."""
    size = -(-count // ranks)
    return range(min(rank * size, count), min((rank + 1) * size, count))


def local_shard(tensor: Tensor) -> tuple[Tensor, int]:
    """This rank's rows of a sharded tensor, sharing its memory, and the number of elements before them.

    Any other tensor is its own shard, at 0.
    """
    if not is_sharded(tensor):
        return tensor, 0
    sharded: Any = tensor
    with torch.no_grad():
        rows = sharded.to_local()
    return rows, _own_rows(len(tensor), sharded.device_mesh).start * math.prod(tensor.shape[1:])


def whole(tensor: Tensor) -> Tensor:
    """The whole of a tensor that may be sharded. All ranks call this together."""
    if not is_sharded(tensor):
        return tensor
    sent: Any = tensor.int() if tensor.dtype is torch.int16 else tensor.detach()  # no backend carries int16
    return sent.full_tensor().to(tensor.dtype)  # type: ignore[no-any-return]


def from_rows(rows: Tensor, shape: torch.Size, mesh: Any) -> Tensor:
    """The sharded tensor of which `rows` are this rank's part."""
    from torch.distributed.tensor import DTensor, Shard  # noqa: PLC0415 (torch.distributed is optional)

    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(rows, mesh, [Shard(0)], shape=shape, stride=stride)


def sharded_like(model: Any, value: Any) -> Any:
    """`value` in shards if it is a whole tensor with the shape of the sharded `model`, or else as it is."""
    if not is_sharded(model) or is_sharded(value) or getattr(value, "shape", None) != model.shape:
        return value
    rows = _own_rows(len(value), model.device_mesh)
    own = value.detach()[rows.start : rows.stop].to(model.device, copy=True).contiguous()
    return from_rows(own, value.shape, model.device_mesh)


def taking_whole_tensors(model: nn.Module) -> AbstractContextManager[object]:
    """A context in which `shard.copy_(whole)` copies this rank's rows, where torch would raise."""
    return _CopyingRows() if any(map(is_sharded, model.parameters())) else nullcontext()


class _CopyingRows(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.copy_ and len(args) > 1:
            args = (args[0], sharded_like(*args[:2]), *args[2:])
        return function(*args, **kwargs or {})


def _own_rows(count: int, mesh: Any) -> range:
    return rows_of(count, mesh.get_local_rank(), mesh.size())
