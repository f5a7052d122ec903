"""Batches in any container: mapping over them, moving them and describing them."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .device import ask, has_float64

Batch = TypeVar("Batch")

_HOST_KEYS = frozenset({"seq_idx", "num_seqs"})  # progress reads these without waiting for the device
_SINGLE = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_ATOMS = frozenset({Tensor, str, int, float, bool, type(None)})


def map_tensors(function: Callable[[Tensor], Any], batch: Batch, *, keep: Collection[str] = ()) -> Batch:
    """A copy of `batch`, in containers of the same types, with `function` applied to each tensor.

    What is under a key or a field named in `keep` is left alone, at any depth.
    """
    mapped: Batch = map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, batch, keep)
    return mapped


def as_plain(value: Any) -> Any:
    """A copy of `value` with Python's numbers and lists in place of numpy's."""
    return map_leaves(
        lambda leaf: leaf.tolist() if isinstance(leaf, np.ndarray | np.generic) else leaf, value
    )


def map_leaves(function: Callable[[Any], Any], node: Any, keep: Collection[str] = ()) -> Any:
    """Like `map_tensors`, but `function` is applied to everything that is not a container."""
    if type(node) in _ATOMS:
        return function(node)
    if type(node) in (list, tuple):
        return type(node)([map_leaves(function, item, keep) for item in node])
    if _is_tensordict(node):  # a copy that named the same device would move each tensor back there
        return node.named_apply(lambda key, leaf: leaf if key in keep else function(leaf), device=None)
    if isinstance(node, PackedSequence):
        keep = {*keep, "batch_sizes"}  # torch needs these on the CPU
    if (parts := named_parts(node)) is not None:
        mapped = {
            key: part if key in keep else map_leaves(function, part, keep) for key, part in parts.items()
        }
        return mapped if type(node) is dict else rebuild(node, mapped)
    if isinstance(node, list | tuple):
        return type(node)([map_leaves(function, item, keep) for item in node])
    return function(node)


def _is_tensordict(node: Any) -> bool:
    return hasattr(type(node), "named_apply")


def named_parts(node: Any) -> Mapping[Any, Any] | None:
    """The parts of a container that names them, or None for anything else."""
    if isinstance(node, Mapping):  # a TensorDict itself has no truth value
        return {key: node[key] for key in node.keys()} if _is_tensordict(node) else node  # noqa: SIM118
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return dict(zip(node._fields, node, strict=True))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {f.name: getattr(node, f.name) for f in dataclasses.fields(node) if hasattr(node, f.name)}
    return vars(node) if isinstance(node, SimpleNamespace) else None


def rebuild(node: Any, parts: dict[Any, Any]) -> Any:
    """A copy of the container `node` with other parts. Its constructor may need more, so is not called."""
    if isinstance(node, tuple):
        return node._make(parts.values())  # type: ignore[attr-defined]
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return type(node)(parts)  # type: ignore[call-arg]
    twin = copy.copy(node)
    if not isinstance(node, Mapping):
        for name, part in parts.items():
            object.__setattr__(twin, name, part)  # also when frozen
        return twin
    attributes = getattr(node, "__dict__", {})
    if attributes is node:  # a dict whose keys are its attributes
        twin.__dict__ = twin
    else:  # a wrapper, whose shallow copy still shares the dict inside
        for name, value in attributes.items():
            if isinstance(value, dict):
                vars(twin)[name] = copy.copy(value)
    for key, part in parts.items():
        twin[key] = part
    return twin


def mover(device: torch.device) -> Callable[[Any], Any]:
    """A function that copies a batch to the device, turning numeric arrays into tensors."""
    # Without streams to order it, a copy may outlive its source.
    non_blocking = device.type != "cpu" and ask(device, "Stream") is not None
    narrower = {} if has_float64(device) else _SINGLE

    def move(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            leaf = torch.from_numpy(np.array(leaf, dtype=leaf.dtype.newbyteorder("=")))
        if isinstance(leaf, Tensor):
            if narrower and leaf.dtype in narrower:
                leaf = leaf.to(narrower[leaf.dtype])
            return leaf if leaf.device == device else leaf.to(device, non_blocking=non_blocking)
        if device.type != "cpu" and callable(getattr(leaf, "to", None)):  # a graph batch, say
            return copy.copy(leaf).to(device)
        return leaf

    return lambda batch: map_leaves(move, batch, _HOST_KEYS)


def leaves(batch: Any) -> list[Any]:
    """Everything in a batch that is not a container, in order."""
    found: list[Any] = []

    def collect(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(collect, batch)
    return found


def seq_tags(batch: Any) -> list[Any]:
    """A batch's `seq_tag`s as a list, which is empty if it has none."""
    tags = (named_parts(batch) or {}).get("seq_tag", [])
    tags = tags.tolist() if isinstance(tags, Tensor | np.ndarray) else tags
    return list(tags) if isinstance(tags, list | tuple) else [tags]


def describe(node: Any) -> str:
    """Shapes and dtypes, and the `seq_tag`s, on one line."""
    if isinstance(node, Tensor | np.ndarray):
        shape = "nested" if getattr(node, "is_nested", False) else list(node.shape)
        return f"{str(node.dtype).removeprefix('torch.')}{shape}"
    if (parts := named_parts(node)) is not None:
        texts = (
            f"{key}: {listing(seq_tags(node)) if key == 'seq_tag' else describe(part)}"
            for key, part in parts.items()
        )
        return "{" + ", ".join(texts) + "}"
    if isinstance(node, list | tuple):
        return listing(node, describe, most=8)
    return repr(node) if isinstance(node, int | float | None) else type(node).__name__


def listing(items: list[Any] | tuple[Any, ...], show: Callable[[Any], str] = repr, most: int = 32) -> str:
    more = [f"and {len(items) - most} more"] if len(items) > most else []
    return "[" + ", ".join([*map(show, items[:most]), *more]) + "]"
