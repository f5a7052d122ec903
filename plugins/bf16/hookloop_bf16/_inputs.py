"""Casting a batch's floating-point tensors to the plugin's dtype."""

import logging
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from hookloop import map_tensors

log = logging.getLogger("hookloop.bf16")


class Inputs:
    def __init__(self, dtype: torch.dtype, keep: Collection[str], *, quiet: bool) -> None:
        self._dtype = dtype
        self._keep = frozenset({*keep, "seq_idx", "num_seqs"})
        self._has_positions = any(key.isdecimal() for key in keep)
        self._unchecked = [] if quiet else list(keep)

    def cast(self, batch: Any) -> Any:
        while self._unchecked:  # only a warning, because another kind of batch may have the key
            key = self._unchecked.pop()
            if not _holds(batch, key):
                log.warning("bf16: keep_inputs names %r, but the first batch has no tensor there", key)
        if self._has_positions and type(batch) in (list, tuple):
            by_position = {str(position): item for position, item in enumerate(batch)}
            return type(batch)(map_tensors(self._cast, by_position, keep=self._keep).values())
        return map_tensors(self._cast, batch, keep=self._keep)

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor


def _holds(batch: Any, key: str) -> bool:
    if key.isdecimal() and type(batch) in (list, tuple):
        return int(key) < len(batch)
    return _count(batch, {key}) < _count(batch, ())


def _count(batch: Any, keep: Collection[str]) -> int:
    seen: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        seen.append(tensor)
        return tensor

    map_tensors(note, batch, keep=keep)
    return len(seen)
