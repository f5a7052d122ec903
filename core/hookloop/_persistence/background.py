"""Writing a checkpoint while training goes on."""

from __future__ import annotations

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._base.containers import map_tensors
from .._base.state_dicts import identity


class HostBuffers:
    """Host memory for copies of the state. It is reused, since fresh memory costs more than the copy."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []

    def snapshot(self, state: dict[str, Any]) -> dict[str, Any]:
        """A copy of `state` that is valid until the next call. Tied weights stay tied."""
        free: dict[object, list[Tensor]] = {}
        for buffer in self._buffers:
            free.setdefault((buffer.shape, buffer.dtype), []).append(buffer)
        self._buffers = []
        copies: dict[object, Tensor] = {}

        def take(tensor: Tensor) -> Tensor:
            if (key := identity(tensor)) in copies:
                return copies[key]
            value = tensor.detach()
            if type(value) is not Tensor:  # a quantized weight, say, which knows few operations
                copies[key] = copy.deepcopy(value.cpu())
            elif value.layout != torch.strided or value.is_nested or value.is_quantized or value.is_meta:
                copies[key] = value if value.is_meta else value.to("cpu", copy=True)
            else:
                spare = free.get((value.shape, value.dtype))
                copies[key] = spare.pop().copy_(value) if spare else value.to("cpu", copy=True)
                self._buffers.append(copies[key])
            return copies[key]

        moved = map_tensors(take, state)
        return copy.deepcopy(moved, {id(each): each for each in copies.values()})


class BackgroundWriter:
    """Runs one write at a time in a thread."""

    def __init__(self) -> None:
        self.buffers = HostBuffers()
        self._write: Future[Path] | None = None

    def start(self, write: Callable[[], Path]) -> None:
        thread = ThreadPoolExecutor(1, "hookloop-checkpoint")
        self._write = thread.submit(write)
        thread.shutdown(wait=False)

    @property
    def has_ended(self) -> bool:
        return self._write is not None and self._write.done()

    @property
    def has_failed(self) -> bool:
        return self._write is not None and self._write.done() and self._write.exception() is not None

    def wait(self) -> Path | None:
        """Wait for the write that is under way, if there is one, and return its file or raise its error."""
        if self._write is None:
            return None
        self._write.exception()  # an interrupt here leaves the write to be waited for again
        write, self._write = self._write, None
        return write.result()
