"""Ranks that each hold the whole model, and sum their gradients in the window's last backward."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .._api.run import Run
from .._base.errors import EngineError
from .._base.ranks import Ranks
from .._base.shards import is_sharded
from .._loop.window import Window
from .._optim.gradients import Gradients
from .ddp import AllReduce
from .process_group import collective_errors
from .strategy import SeveralRanks

if TYPE_CHECKING:
    from .._api.hooks import Piece


class Replicas(SeveralRanks):
    def __init__(self, run: Run, ranks: Ranks, gradients: Gradients) -> None:
        if any(map(is_sharded, run.model.parameters())):
            raise EngineError("the model is sharded already; give the plain one, and the plugin shard")
        super().__init__(run, ranks, gradients)
        self._all_reduces: dict[str | None, AllReduce] = {}
        """By turn."""
        self._armed: AllReduce | None = None
        self._exchanged = False

    def start(self) -> None:
        super().start()
        self._exchanged = False

    def before_backward(self, window: Window) -> None:
        if window.is_full:
            self._arm(window)

    def _arm(self, window: Window, gave_up: bool = False) -> None:
        has_gradients = self._exchange_counts(window, gave_up)
        self._exchanged, self._armed = True, None
        if not has_gradients:
            return
        trained = [parameter for parameter in self._gradients.trained if parameter.requires_grad]
        if window.turn in self._all_reduces and not self._all_reduces[window.turn].covers(trained):
            self._all_reduces.pop(window.turn).close()
        if window.turn not in self._all_reduces:
            try:
                self._all_reduces[window.turn] = AllReduce(self._run.model, trained)
            except torch.OutOfMemoryError as error:  # smaller pieces are no remedy, as the others are waiting
                raise EngineError("out of memory for the buckets in which gradients are summed") from error
        window.use_common_divisor(self._count)
        self._armed = self._all_reduces[window.turn]
        self._armed.arm()

    def reduce(self, window: Window) -> None:
        if not window.size:
            self._arm(window)
        self._unused, self._exchanged = [], False
        if self._armed:
            with collective_errors():
                self._unused = self._armed.complete()
            window.normalize(self._count)

    def out_of_memory(self, window: Window, piece: Piece | None) -> list[Piece]:
        if piece:  # the others are waiting for this rank's count, or for the rest of its buckets
            if not self._exchanged:
                self._arm(window, gave_up=True)
            elif self._armed:
                with collective_errors():
                    self._armed.complete()
            self._exchanged = False
        if (pieces := [each for each in self._ranks.gather(piece) if each]) and self._armed:
            self._all_reduces.pop(window.turn).close()  # DDP may be amid the backward that failed
        return pieces

    def agree(self, window: Window) -> None:
        super().agree(window)
        if self._armed:  # a zero in place of no gradient would still decay the weight
            self._armed.discard(set(self._unused))
