"""The processes of a job, and passing small values between them."""

from __future__ import annotations

import atexit
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from .._base.device import collective_backend
from .._base.errors import EngineError
from .._base.ranks import Ranks
from .._base.torch_private import select_on_start

T = TypeVar("T")

_HEADER, _ROOM = 8, 1016  # bytes: a window's messages fit, so that one collective is enough


class ProcessGroup(Ranks):
    """Several processes. Their messages go through gloo, which does not wait for a GPU."""

    def __init__(self) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self._group = None if "gloo" in dist.get_backend() else dist.new_group(backend="gloo")

    def gather(self, value: T) -> list[T]:
        message = pickle.dumps(value)
        parts = self._exchange(len(message).to_bytes(_HEADER, "little") + message[:_ROOM], _HEADER + _ROOM)
        longest = max(int.from_bytes(part[:_HEADER], "little") for part in parts)
        parts = self._exchange(message, longest) if longest > _ROOM else [part[_HEADER:] for part in parts]
        return [pickle.loads(part) for part in parts]

    def _exchange(self, message: bytes, size: int) -> list[bytes]:
        mine = torch.from_numpy(np.frombuffer(bytearray(message.ljust(size, b"\0")), np.uint8))
        parts = [torch.empty_like(mine) for _ in range(self.world_size)]
        with collective_errors():
            dist.all_gather(parts, mine, self._group)
        return [part.numpy().tobytes() for part in parts]

    def on_first(self, function: Callable[[], T]) -> T:
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = function()
            except EngineError as error:
                outcome[1] = str(error)
        with collective_errors():
            dist.broadcast_object_list(outcome, 0, self._group, torch.device("cpu"))
        if outcome[1] is not None:
            raise EngineError(outcome[1])
        return outcome[0]  # type: ignore[no-any-return]


@contextmanager
def collective_errors() -> Iterator[None]:
    """A collective fails when a peer has died. That peer's error is the one to read."""
    try:
        yield
    except RuntimeError as error:
        raise EngineError(
            f"rank {dist.get_rank()} lost contact with another rank; see that rank's error"
        ) from error


def join(device: torch.device) -> Ranks:
    """Join torchrun's process group, unless the caller has."""
    if not dist.is_initialized():
        if device.type == "cpu":
            _initialize("gloo")
        elif (backend := collective_backend(device)) and dist.is_backend_available(backend):
            select_on_start(device)
            _initialize(f"cpu:gloo,{device.type}:{backend}")
        else:
            raise EngineError(f"this torch cannot join several ranks on {device.type} devices; use the CPU")
    return ProcessGroup() if dist.get_world_size() > 1 else Ranks()


def _initialize(backend: str) -> None:
    store, rank, world_size = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
    # torchrun's store outlives a restart, and still holds the addresses of the dead workers.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"hookloop/{attempt}", store)  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    if backend == "gloo":  # its threads can abort an exiting process; NCCL's could wait for a dead peer
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
