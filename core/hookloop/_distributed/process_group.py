"""The processes of a job, and passing small values between them."""

from __future__ import annotations

import atexit
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist

from .._base.device import collective_backend
from .._base.errors import EngineError
from .._base.ranks import Ranks
from .._base.torch_private import collectives_made, process_groups, select_on_start
from .transfer import from_first

T = TypeVar("T")

_HEADER, _ROOM = 8, 1016  # bytes: a window's messages fit, so that one collective is enough
_TIMEOUT, _LONGEST = "HOOKLOOP_TIMEOUT_MINUTES", 30_000  # some backends count milliseconds in 32 bits


_own_groups: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()
"""For a default process group, the engine's groups for messages and for tensors. All engines share them."""


class Interrupted(BaseException):
    """Another rank has called `interrupt_others` where this one expected a message."""


class ProcessGroup(Ranks):
    """Several processes. The engine has process groups of its own, so the default one is the user's."""

    def __init__(self) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        if dist.group.WORLD not in _own_groups:
            with _connecting():
                tensors = messages = dist.new_group(timeout=_timeout())
                if "gloo" not in dist.get_backend():  # messages go through gloo, which waits for no GPU
                    messages = dist.new_group(backend="gloo", timeout=_timeout())
            _own_groups[dist.group.WORLD] = messages, tensors
        self._group, self.device_group = own = _own_groups[dist.group.WORLD]
        self._users = [group for group in process_groups() if group not in own]
        self._carry: Callable[[Any], list[Any]] = self._wait_and_send

    def users_groups(self) -> list[Any]:
        """The default process group, and the others that the program had made before it built the engine."""
        return self._users

    def users_collectives(self) -> int:
        return sum(map(collectives_made, self._users))

    def note_failure(self) -> None:
        if dist.get_backend() != "gloo":  # NCCL's teardown could wait for a rank that is stuck or dead
            atexit.unregister(_leave)

    def interrupt_others(self) -> None:
        """Make the other ranks raise `Interrupted` from the `gather` in which they wait for this one."""
        with suppress(Interrupted):
            self.gather(Interrupted)

    def wait(self) -> None:
        if self.sharding:
            self.sharding.wait()

    def connect(self, sharding: Any) -> None:
        """Let a sharding that can do so carry the engine's messages inside its own, which halves them."""
        if hasattr(sharding, "connect"):
            self._carry = sharding.connect(self._send, self.users_collectives)

    def gather(self, value: T, *, by_plugin: bool = False) -> list[T]:
        senders, values = zip(*self._carry((by_plugin, value)), strict=True)
        if any(each is Interrupted for each in values):
            raise Interrupted
        if len(set(senders)) > 1:
            raise EngineError(
                "a plugin has called run.gather, or step.grad_norm before the gradients were ready, on rank "
                f"{senders.index(True)} but not on rank {senders.index(False)}; call it on all or on none"
            )
        return list(values)

    def _wait_and_send(self, value: Any) -> list[Any]:
        self.wait()
        return self._send(value)

    def _send(self, value: Any) -> list[Any]:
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
        self.wait()
        result = problem = None
        if self.rank == 0:
            try:
                result = function()
            except EngineError as error:
                problem = str(error)
        with collective_errors():
            result, problem = from_first((result, problem), self._group)
        if problem is not None:
            raise EngineError(problem)
        return result  # type: ignore[return-value]


@contextmanager
def collective_errors() -> Iterator[None]:
    """Say why a collective has failed, in the backend's words too."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        said, rank = _gist(error), dist.get_rank()
        if re.search(r"(?i)timed? ?out", said):
            problem = (
                f"rank {rank} waited too long for another rank; if that one is only slow, raise {_TIMEOUT}"
            )
        elif re.search(r"(?i)(closed|reset) by peer|broken pipe|remote process exited", said):
            problem = f"rank {rank} lost contact with another rank; see that rank's error"
        else:
            problem = f"a collective failed on rank {rank}"
        raise EngineError(f"{problem}\n{said}") from error


@contextmanager
def _connecting() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        advice = (
            "Gloo, which carries the ranks' messages beside NCCL too, listens at the address of the host's "
            "name. On nodes with several interfaces, set GLOO_SOCKET_IFNAME to one that all of them reach"
            if "gloo" in str(error).lower()
            else "Check that every rank has started, and can reach MASTER_ADDR at MASTER_PORT"
        )
        raise EngineError(f"the ranks could not connect. {advice}\n{_gist(error)}") from error


def _gist(error: Exception) -> str:
    return str(error).partition("\nException raised from")[0].strip()  # what follows is a C++ stack


def _timeout() -> timedelta:
    text = os.environ.get(_TIMEOUT) or "30"
    with suppress(ValueError):
        if 0 < float(text) <= _LONGEST:
            return timedelta(minutes=float(text))
    raise EngineError(f"{_TIMEOUT} must be a number above 0 and at most {_LONGEST}, not {text!r}")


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
    timeout = _timeout()
    with _connecting():
        store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))  # type: ignore[attr-defined]
    # torchrun's store outlives a restart, and still holds the addresses of the dead workers.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"hookloop/{attempt}", store)  # type: ignore[attr-defined]
    with _connecting():
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    atexit.register(_leave)


def _leave() -> None:
    """Destroy the process groups, since gloo's threads can abort an exiting process, and NCCL warns.

    After an uncaught exception NCCL is left alone, as in `note_failure`.
    """
    _own_groups.clear()
    if dist.is_initialized() and (dist.get_backend() == "gloo" or not hasattr(sys, "last_value")):
        dist.destroy_process_group()
