"""Ranks that each hold a part of the model. The owner of the hook `strategy` sums their gradients."""

from __future__ import annotations

import math

from torch import Tensor

from .._api.hooks import Piece, Sharding
from .._api.run import Run
from .._base.numbers import Number, read
from .._base.ranks import Ranks
from .._base.shards import local_shard, shard_count
from .._loop.turn import Tally
from .._optim.gradients import Gradients
from .process_group import ProcessGroup
from .strategy import SeveralRanks


class Sharded(SeveralRanks):
    """The strategy of ranks that each hold some rows of every parameter."""

    def __init__(
        self, run: Run, ranks: ProcessGroup, gradients: ShardedGradients, sharding: Sharding
    ) -> None:
        ranks.connect(sharding)
        super().__init__(run, ranks)
        self._gradients, self._sharding = gradients, sharding
        self._guess: float | None = None
        """The turn's count as all ranks have guessed it, from then until its gradients are summed."""

    def start(self) -> None:
        super().start()
        self._gradients.clear()

    def before_window(self, first_index: int, batches: int) -> None:
        self._guess = None
        super().before_window(first_index, batches)

    def before_backward(self, tally: Tally, share: float, is_last: bool) -> float | None:
        super().before_backward(tally, share, is_last)
        return (
            self._agree_on_guess(tally, share)
            if self._guess is None and tally.loss_count is not None
            else None
        )

    def _agree_on_guess(self, tally: Tally | None, share: float = 1) -> float:
        """Guess the turn's count together. FSDP sums every backward pass, so all need one divisor."""
        own = (
            read([tally.loss_count])[0] * tally.batches / share
            if tally and tally.loss_count is not None
            else 0
        )
        guess = sum(self._ranks.gather(own))
        self._guess = guess if 0 < guess < math.inf else 1.0
        return self._guess

    def reduce(self, tally: Tally | None) -> Tally:
        guess, self._guess = self._guess or self._agree_on_guess(tally), None
        total = self._exchange(tally)
        self._sharding.reduce()
        return total._replace(divided_for=guess)

    def out_of_memory(self, piece: Piece | None) -> list[Piece]:
        if piece:
            self.reduce(None)
        return [each for each in self._ranks.gather(piece) if each]


class ShardedGradients(Gradients):
    """Gradients of which this rank holds some rows. Their norm is that of all rows on all ranks."""

    def __init__(self, run: Run, ranks: Ranks) -> None:
        super().__init__(run)
        self._ranks = ranks

    def _values(self) -> list[Tensor]:
        return [local_shard(value)[0] for value in super()._values()]

    def _measured(self) -> list[Tensor]:
        """This rank's part of the norm. What several ranks hold counts on the first of them."""
        values = [each for each in super()._values() if self._ranks.rank < shard_count(each)]
        return [local_shard(value)[0] for value in values]

    def norm(self, by_plugin: bool = True) -> Number:
        (own,) = read([super().norm()])
        return math.hypot(*self._ranks.gather(own, by_plugin=by_plugin))

    def norm_if_sharded(self) -> Number:
        return self.norm(by_plugin=False)

    def huge_norm(self) -> float:
        return math.hypot(*self._ranks.gather(super().huge_norm()))
