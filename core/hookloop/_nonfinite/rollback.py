"""A model's running statistics, kept so that a bad batch can be undone."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .._base.buffers import Slot, put_back
from .._base.numbers import read
from .._base.torch_private import persistent_buffers, version

_RECHECK = 100  # windows between two looks at the buffers that have seemed constant


class BufferBackup:
    """A copy of the model's buffers. Those that change are copied for each turn, and the others once."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._moving: set[Slot] = set()
        self._kept: dict[Slot, tuple[Tensor, int, Tensor]] = {}
        self._empty: list[tuple[Slot, Tensor | None]] = []
        """The buffers that were None or lazy when the others were copied."""
        self._windows = 0
        self.scan()

    def scan(self) -> None:
        modules = self._model.modules()
        self._slots = [(module, name) for module in modules for name in persistent_buffers(module)]
        self._kept = {slot: self._kept[slot] for slot in self._slots if slot in self._kept}
        # Batch norm's kernels write to their buffers without marking them as changed.
        self._moving |= {slot for slot in self._slots if getattr(slot[0], "track_running_stats", False)}

    def save(self) -> None:
        self._windows += 1
        if self._windows % _RECHECK == 2:
            self.scan()
            self._find_quiet_changes()
        copies, sources, self._empty = [], [], []
        for slot in self._slots:
            buffer, kept = getattr(*slot, None), self._kept.get(slot)
            if buffer is None or nn.parameter.is_lazy(buffer):
                self._kept.pop(slot, None)
                self._empty.append((slot, buffer))
            elif kept is None or kept[0] is not buffer or kept[2].shape != buffer.shape:
                self._kept[slot] = (buffer, _version(buffer), buffer.detach().clone())
            elif slot in self._moving or kept[1] != _version(buffer):
                self._moving.add(slot)
                copies.append(kept[2])
                sources.append(buffer.detach())
        if copies:
            torch._foreach_copy_(copies, sources)

    def _find_quiet_changes(self) -> None:
        """Find the buffers that change through `.data`, which shows only in their values."""
        quiet = {
            slot: (buffer != copy).any()
            for slot, (buffer, _, copy) in self._kept.items()
            if slot not in self._moving and buffer.shape == copy.shape and buffer.layout == torch.strided
        }
        changed = read(list(quiet.values()))
        self._moving.update(slot for slot, moved in zip(quiet, changed, strict=True) if moved)

    def restore(self) -> None:
        self._find_quiet_changes()  # or the undoing would hide them
        for slot, (buffer, _, copy) in self._kept.items():
            put_back(slot, buffer, copy)
        for (module, name), lazy in self._empty:
            if lazy is None and hasattr(module, name):
                setattr(module, name, None)
            elif callable(reset := getattr(module, "reset_running_stats", None)):
                reset()


def _version(buffer: Tensor) -> int:
    return 0 if buffer.is_inference() else version(buffer)
