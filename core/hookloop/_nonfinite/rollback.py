"""A model's running statistics, kept so that a bad batch can be undone."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .._base.buffers import Slot, slots
from .._base.numbers import read
from .._base.torch_private import version

_RECHECK = 100  # windows between two looks at the buffers that have seemed constant


class BufferBackup:
    """Copies the buffers that change before each window, and constant ones only once."""

    def __init__(self, model: nn.Module) -> None:
        self._slots = slots(model)
        # Batch norm's kernels write to their buffers without marking them as changed.
        self._moving = {slot for slot in self._slots if getattr(slot[0], "track_running_stats", False)}
        self._kept: dict[Slot, tuple[Tensor, int, Tensor]] = {}
        self._windows = 0

    def save(self) -> None:
        if not self._slots:
            return
        self._windows += 1
        if self._windows % _RECHECK == 2:
            self._find_quiet_changes()
        copies, sources = [], []
        for slot in self._slots:
            buffer, kept = getattr(*slot), self._kept.get(slot)
            if kept is None or kept[0] is not buffer or kept[2].shape != buffer.shape:
                self._kept[slot] = (buffer, version(buffer), buffer.detach().clone())
            elif slot in self._moving or kept[1] != version(buffer):
                self._moving.add(slot)
                copies.append(kept[2])
                sources.append(buffer.detach())
        if copies:
            torch._foreach_copy_(copies, sources)

    def _find_quiet_changes(self) -> None:
        """An update through `.data` shows only in the values."""
        quiet = [
            s for s in self._slots if s not in self._moving and getattr(*s).shape == self._kept[s][2].shape
        ]
        quiet = [slot for slot in quiet if getattr(*slot).layout == torch.strided]
        changed = read([(getattr(*slot) != self._kept[slot][2]).any() for slot in quiet])
        self._moving.update(slot for slot, moved in zip(quiet, changed, strict=True) if moved)

    def restore(self) -> None:
        if self._kept:
            self._find_quiet_changes()  # or the undoing would hide them
        for slot, (buffer, _, copy) in self._kept.items():
            if buffer.shape == copy.shape:
                buffer.data.copy_(copy)  # through `.data`, so that a constant still counts as one
            else:
                buffer.data = copy.clone()
            setattr(*slot, buffer)
