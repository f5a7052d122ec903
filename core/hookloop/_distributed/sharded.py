"""Ranks that each hold a part of the model. The owner of the hook `strategy` sums their gradients."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from torch import Tensor

from .._api.run import Run
from .._base.numbers import Number, read
from .._base.ranks import Ranks
from .._base.shards import is_sharded, local_shard
from .._loop.window import Window
from .._optim.gradients import Gradients
from .strategy import SeveralRanks

if TYPE_CHECKING:
    from .._api.hooks import Piece, Sharding


class Sharded(SeveralRanks):
    def __init__(self, run: Run, ranks: Ranks, gradients: ShardedGradients, sharding: Sharding) -> None:
        super().__init__(run, ranks, gradients)
        self._sharding, self._shards = sharding, gradients
        self._has_divisor = False

    def start(self) -> None:
        super().start()
        self._has_divisor = False

    def before_backward(self, window: Window) -> None:
        if not self._has_divisor and "loss" in window.sums:
            self._agree_on_divisor(window)

    def _agree_on_divisor(self, window: Window) -> None:
        """Every backward is summed over the ranks, so they guess the window's count before the first."""
        (count,) = read([window.count])
        weight = window.running.weight if window.running else 1
        guess = sum(self._ranks.gather(count * window.size / weight))
        window.use_common_divisor(guess if 0 < guess < math.inf else 1)
        self._has_divisor = True

    def reduce(self, window: Window, gave_up: bool = False) -> None:
        if not self._has_divisor:
            self._agree_on_divisor(window)
        self._has_divisor = False
        has_gradients = self._exchange_counts(window, gave_up)
        self._sharding.reduce()
        if has_gradients:
            window.normalize(self._count)
        self.gradients_changed(window)

    def gradients_changed(self, window: Window) -> None:
        """All ranks measure the norm now, since a plugin may ask for it on one of them alone."""
        window.log.norm = self._shards.norm(by_plugin=False)

    def out_of_memory(self, window: Window, piece: Piece | None) -> list[Piece]:
        if piece:
            self.reduce(window, gave_up=True)
        return [each for each in self._ranks.gather(piece) if each]


class ShardedGradients(Gradients):
    def __init__(self, run: Run, ranks: Ranks) -> None:
        super().__init__(run.model, run.optimizers)
        self._ranks = ranks

    def _values(self) -> list[Tensor]:
        return [local_shard(value)[0] for value in super()._values()]

    def _measured(self) -> list[Tensor]:
        """A parameter that all ranks hold whole counts on the first."""
        values = [each for each in super()._values() if is_sharded(each) or self._ranks.rank == 0]
        return [local_shard(value)[0] for value in values]

    def norm(self, by_plugin: bool = True) -> Number:
        (own,) = read([super().norm()])
        return math.hypot(*self._ranks.gather(own, by_plugin=by_plugin))

    def huge_norm(self) -> float:
        return math.hypot(*self._ranks.gather(super().huge_norm()))
