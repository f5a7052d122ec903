"""Keeping the ranks in step when the step function makes collectives of its own."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from .._api.run import Run
from .._base.errors import EngineError
from .._loop.seams import UnevenWindow
from .process_group import Interrupted, ProcessGroup

log = logging.getLogger("hookloop")

_COLLECTIVES = tuple(
    function
    for name, function in vars(dist).items()
    if name.startswith(("all_", "broadcast", "gather", "reduce", "scatter")) and callable(function)
)


class OwnCollectives:
    """Notices a step function that makes collectives, and then lets only even windows through.

    Every rank has to call such a function equally often. Until the first window has shown whether it makes
    any, an uneven window runs under a guard that stops the first collective before it is sent.
    """

    def __init__(self, run: Run, ranks: ProcessGroup) -> None:
        self._run, self._ranks = run, ranks
        self.made: bool | None = None
        """Whether the step function makes collectives. None until a window has been run."""
        self._guarded: tuple[int, int] | None = None
        """In an uneven window under the guard: its first index, and the batches that would be left out."""
        self._before = 0

    def before_window(self, first_index: int, batches: int) -> None:
        self._guarded = None
        if self.made is False:
            return
        length = self._run.data_lengths[self._run.rank]
        rest = batches if length is None else max(batches, length - first_index)
        sizes, indices, rests = zip(*self._ranks.gather((batches, first_index, rest)), strict=True)
        if len(set(sizes)) == 1:
            return
        self._guarded = max(indices), sum(rests)
        if self.made:
            raise self._left_out()

    def _left_out(self) -> Exception:
        """What to raise for the uneven window. The log is told what that leaves out."""
        assert self._guarded
        (first_index, rest), self.made = self._guarded, True
        cause = "the step function makes collectives, so all ranks have to call it equally often"
        if not first_index:
            return EngineError(
                f"{cause}, but train_data does not fill one window on every rank. "
                "Give it more batches, or use fewer ranks or a smaller accumulate"
            )
        left = "batch" if rest == 1 else f"{rest} batches"
        left += " or more" * (None in self._run.data_lengths)
        log.info("%s: epoch %d leaves out its last %s", cause, self._run.epoch, left)
        return UnevenWindow()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._before = self._ranks.users_collectives()
        try:
            with _Guard(self._ranks.users_groups()) if self._guarded else nullcontext():
                yield
        except _Caught:
            self._ranks.interrupt_others()
            raise self._left_out() from None
        except Interrupted:
            raise self._left_out() from None
        self.made = self.made or self._ranks.users_collectives() != self._before

    def refuse_pieces(self) -> None:
        """Called after the forward pass of a piece of a batch."""
        if self.made or self._ranks.users_collectives() != self._before:
            raise EngineError(
                "the step function makes collectives, so a plugin cannot cut its batches into pieces: each "
                "rank would call it a different number of times. Leave the plugin out"
            )

    def settle(self, made: bool | None) -> None:
        """Take on what all ranks have agreed, or what a checkpoint remembers."""
        self.made = made


class _Caught(BaseException):
    """The guard has stopped a collective. It is no `Exception`, so that no step function catches it."""


class _Guard(TorchFunctionMode):
    def __init__(self, groups: list[Any]) -> None:
        super().__init__()
        self._groups = [None, *groups]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _COLLECTIVES and kwargs.get("group") in self._groups:
            raise _Caught
        return function(*args, **kwargs)
