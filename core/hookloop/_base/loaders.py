"""What can be asked of any iterable of batches."""

import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from .containers import leaves
from .errors import EngineError
from .torch_private import end_persistent_workers


def require_iterable(label: str, data: Any) -> None:
    if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise EngineError(f"{label} must be an iterable of batches, not {type(data).__name__}")


def one_pass(iterator: Iterator[Any]) -> Iterator[Any]:
    """For `for` and `islice`, which call `iter` again and would rewind a loader that is its own iterator."""
    return map(next, itertools.repeat(iterator))


def keeps_workers(data: Any) -> bool:
    """Whether a pass goes on with the last one's workers, which `set_epoch` may have to replace."""
    return isinstance(data, DataLoader) and data.persistent_workers and not _needs_new_workers(data)


def _needs_new_workers(data: Any) -> bool:
    """Workers have copies of the dataset. Only Hugging Face's streams share their epoch with theirs."""
    dataset = data.dataset if isinstance(data, DataLoader) and data.persistent_workers else None
    return hasattr(dataset, "set_epoch") and not _is_hugging_face(dataset)


def _is_hugging_face(data: Any) -> bool:
    return any(kind.__module__.startswith("datasets.") for kind in type(data).__mro__)


def knows_its_position(data: Any) -> bool:
    """A Hugging Face stream's state leaves out its shuffle buffer, and does not tell whether it has one."""
    return hasattr(data, "state_dict") and hasattr(data, "load_state_dict") and not _is_hugging_face(data)


def set_epoch(data: Any, epoch: int) -> None:
    """Tell the data, or else the samplers and the dataset inside it."""
    if _needs_new_workers(data):
        end_persistent_workers(data)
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
