"""Giving every rank the first one's value, such as a checkpoint, without a second copy of its tensors."""

from __future__ import annotations

import io
import pickle
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .._base.state_dicts import identity

T = TypeVar("T")

_LEAST = 1 << 16  # bytes of a tensor that is worth a broadcast of its own


def from_first(value: T, group: Any) -> T:
    first, file = dist.get_rank() == 0, io.BytesIO()
    packer = _Packer(file)
    if first:
        packer.dump(value)
    message: list[Any] = [file.getvalue(), [(each.shape, each.dtype) for each in packer.tensors]]
    dist.broadcast_object_list(message, 0, group, torch.device("cpu"))
    pickled, forms = message
    tensors = (
        packer.tensors if first else [torch.empty(size, dtype=kind, device="cpu") for size, kind in forms]
    )
    for tensor in tensors:
        dist.broadcast(tensor.view(-1).view(torch.uint8), 0, group)
    return value if first else _Unpacker(pickled, tensors).load()


class _Packer(pickle.Pickler):
    """A pickler that leaves large tensors out, and lists them to be sent by themselves."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self._numbers: dict[object, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        plain = type(value) is Tensor and value.is_cpu and value.layout == torch.strided
        if not plain or value.is_quantized or value.requires_grad or not value.is_contiguous():
            return None
        if value.nbytes < _LEAST:
            return None
        if (number := self._numbers.setdefault(identity(value), len(self.tensors))) == len(self.tensors):
            self.tensors.append(value)
        return number


class _Unpacker(pickle.Unpickler):
    """An unpickler that puts the large tensors back."""

    def __init__(self, pickled: bytes, tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def persistent_load(self, number: int) -> Tensor:
        return self._tensors[number]
