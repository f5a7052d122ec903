"""Training as an iterator that its caller takes one window at a time."""

from __future__ import annotations

import atexit
import inspect
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager

import torch

from ._api.run import Event
from ._base.device import as_current


class ThreadModes:
    """The modes of torch that belong to a thread, as training needs them, whatever its caller has set since.

    Gradients are on, the run's device is the current one, and autocast is as it was when this was made.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        kinds = filter(torch.amp.is_autocast_available, {"cpu", device.type})
        self._autocast = {kind: _autocast(kind) for kind in kinds}

    @contextmanager
    def in_force(self) -> Iterator[None]:
        with as_current(self._device), torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
            for kind, (enabled, dtype) in self._autocast.items():
                if (enabled, dtype) != _autocast(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled))
            torch.clear_autocast_cache()  # the caller's casts of the weights may lack their gradients
            yield


def _autocast(kind: str) -> tuple[bool, torch.dtype]:
    return torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)


def stepwise(windows: Generator[Event], modes: ThreadModes, stop: Callable[[], None]) -> Generator[Event]:
    """The events of `windows`, which runs under `modes`. Closing this calls `stop` and lets it end."""
    atexit.register(windows.close)  # that saves nothing, which would not be safe while Python shuts down
    try:
        while True:
            with modes.in_force():
                event = next(windows, None)
            if event is None:
                return
            yield event
    finally:
        atexit.unregister(windows.close)
        if inspect.getgeneratorstate(windows) == inspect.GEN_SUSPENDED:
            stop()
            with modes.in_force():
                next(windows, None)
