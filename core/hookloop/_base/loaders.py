"""What can be asked of any iterable of batches."""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from .containers import leaves
from .errors import EngineError


def require_iterable(label: str, data: Any) -> None:
    if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise EngineError(f"{label} must be an iterable of batches, not {type(data).__name__}")


def set_epoch(data: Any, epoch: int) -> None:
    """Tell the data, or else the samplers and the dataset inside it."""
    if hasattr(data, "set_epoch"):
        data.set_epoch(epoch)
        return
    batch_sampler = getattr(data, "batch_sampler", None)
    inner = [getattr(data, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]
    for part in {id(part): part for part in [*inner, getattr(data, "dataset", None)]}.values():
        if part is not None and hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def length(data: Any) -> int | None:
    try:
        return len(data)
    except Exception:  # streams raise TypeError, NotImplementedError and worse
        return None


def fingerprint(batch: Any) -> int:
    checksum = 0
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            leaf = leaf.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            leaf = leaf.view(torch.uint8).numpy()
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            checksum = zlib.crc32(leaf.tobytes(), checksum)
        elif isinstance(leaf, str | bytes | int | float):
            checksum = zlib.crc32(ascii(leaf).encode(), checksum)
    return checksum
