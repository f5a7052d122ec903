"""A checksum of any value's content, by which ranks and workers compare their data."""

import os
import pickle
import zlib
from types import FunctionType
from typing import Any

import numpy as np
import torch


def digest(value: Any) -> int:
    """Equal for equal content in any process and on any device. What cannot be pickled equals nothing."""
    checksum = _Checksum()
    try:
        _ContentPickler(checksum).dump(value)
    except Exception:
        return int.from_bytes(os.urandom(8))
    return checksum.value


class _Checksum:
    """A file that keeps only the checksum of what is written to it."""

    value = 0

    def write(self, data: bytes) -> None:
        self.value = zlib.crc32(data, self.value)


class _ContentPickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        """What to write in place of a value whose pickle would depend on more than its content."""
        if isinstance(value, torch.Tensor):
            if value.is_nested:
                return list(value.unbind())
            flat = value.detach().to_dense().cpu().flatten().clone(memory_format=torch.contiguous_format)
            return f"{value.dtype}{value.shape}{zlib.crc32(flat.view(torch.uint8).numpy().data)}".encode()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return f"{value.dtype}{value.shape}{zlib.crc32(value.tobytes())}".encode()
        if isinstance(value, set | frozenset):  # their order differs between processes
            return sorted(map(digest, value))
        if isinstance(value, type | FunctionType):  # pickle refuses those that are defined in a function
            return value.__qualname__.encode()
        if isinstance(value, torch.device):
            return b"device"
        # Pickle would write a string's second occurrence differently if it is the very same object.
        return value.encode(errors="backslashreplace") if isinstance(value, str) else None
