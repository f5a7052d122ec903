"""What the engine can ask of any iterable of batches, and of the loaders and datasets inside it."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from .containers import leaves
from .errors import EngineError
from .torch_private import end_persistent_workers

_DEEPEST = 6
_COLLECTIONS = ("datasets", "loaders", "samplers")  # attributes that hold several, as in a ConcatDataset


def require_iterable(label: str, data: Any) -> None:
    if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise EngineError(f"{label} must be an iterable of batches, not {type(data).__name__}")


def one_pass(iterator: Iterator[Any]) -> Iterator[Any]:
    """Wrap an iterator for `for` and `islice`, whose call of `iter` would rewind some loaders."""
    return map(next, itertools.repeat(iterator))


def length(data: Any) -> int | None:
    """`len(data)`, or None for data that has no length."""
    try:
        return len(data)
    except Exception:  # streams raise TypeError, NotImplementedError and worse
        return None


def is_indexed_loader(data: Any) -> bool:
    """Whether the data is a DataLoader that reads a dataset at the indices that a sampler gives."""
    return isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset)


def outermost(data: Any, wanted: str | type) -> list[Any]:
    """`data` if it has this attribute or type, or else the outermost loaders and datasets in it that do."""

    def fits(part: Any) -> bool:
        return hasattr(part, wanted) if isinstance(wanted, str) else isinstance(part, wanted)

    found, seen, level = list[Any](), {id(data)}, [data]
    for _ in range(_DEEPEST):
        found += filter(fits, level)
        inner = {id(each): each for part in level if not fits(part) for each in _wrapped(part)}
        level = [each for key, each in inner.items() if key not in seen]
        seen.update(inner)
    return found


def _wrapped(wrapper: Any) -> Iterator[Any]:
    """The attributes of an object that look like a loader, a sampler or a dataset."""
    for name, value in getattr(wrapper, "__dict__", {}).items():
        values: Iterable[Any] = [value]
        if isinstance(value, list | tuple | dict) and str(name).endswith(_COLLECTIONS):
            values = value.values() if isinstance(value, dict) else value
        for each in values:
            gives_data = any(hasattr(type(each), method) for method in ("__iter__", "__getitem__"))
            if gives_data and not isinstance(each, Mapping | torch.Tensor | torch.nn.Module):
                yield each


def set_epoch(data: Any, epoch: int, *, legacy: bool = False) -> None:
    """Call `set_epoch` on the data, or else on the samplers and datasets inside it.

    With `legacy` it reaches only a loader's own sampler and dataset, as it did before checkpoint format 3.
    """
    for loader in filter(_needs_new_workers, outermost(data, DataLoader)):
        end_persistent_workers(loader)
    parts = outermost(data, "set_epoch")
    if legacy:
        near = [data, *(getattr(data, name, None) for name in ("sampler", "batch_sampler", "dataset"))]
        near.append(getattr(near[2], "sampler", None))
        parts = [part for part in parts if any(part is each for each in near)]
    for part in parts:
        part.set_epoch(epoch)


def keeps_workers(data: Any) -> bool:
    """Whether the data is a DataLoader whose next pass uses the worker processes of its last one."""
    return isinstance(data, DataLoader) and data.persistent_workers and not _needs_new_workers(data)


def _needs_new_workers(loader: DataLoader[Any]) -> bool:
    """Persistent workers' copies of a dataset miss `set_epoch`, unless it is a Hugging Face stream."""
    datasets = outermost(loader.dataset, "set_epoch") if loader.persistent_workers else []
    return not all(map(_is_hugging_face, datasets))


def _is_hugging_face(data: Any) -> bool:
    return any(kind.__module__.startswith("datasets.") for kind in type(data).__mro__)


def knows_its_position(data: Any) -> bool:
    """Whether the data's `state_dict` can resume it. A Hugging Face stream's omits its shuffle buffer."""
    return hasattr(data, "state_dict") and hasattr(data, "load_state_dict") and not _is_hugging_face(data)


def fingerprint(batch: Any) -> int:
    """A checksum of a batch's tensors, numbers and strings. Checkpoints hold it, so it must not change."""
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
