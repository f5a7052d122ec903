"""Ranks that each hold the whole model, and sum their gradients in the window's last backward pass."""

from __future__ import annotations

import torch

from .._api.hooks import Piece
from .._api.run import Run
from .._base.errors import EngineError
from .._base.shards import is_sharded
from .._loop.turn import Reading, Tally
from .._optim.gradients import Gradients
from .ddp import AllReduce
from .process_group import ProcessGroup, collective_errors
from .strategy import SeveralRanks


class Replicas(SeveralRanks):
    """The strategy of ranks that each hold the whole model."""

    def __init__(self, run: Run, ranks: ProcessGroup, gradients: Gradients) -> None:
        if any(map(is_sharded, run.model.parameters())):
            raise EngineError("the model is sharded already; give the plain one, and the plugin shard")
        super().__init__(run, ranks)
        self._gradients = gradients
        self._all_reduces: dict[str | None, AllReduce] = {}
        """The reducer for each turn's name."""
        self._total: Tally | None = None
        """The tally of all ranks, from when they have exchanged their own until the gradients are summed."""
        self._summed: Tally | None = None
        """The same until the next exchange, if the turn has gradients to sum."""

    def start(self) -> None:
        super().start()
        self._gradients.clear()
        self._total = None

    def before_backward(self, tally: Tally, share: float, is_last: bool) -> float | None:
        super().before_backward(tally, share, is_last)
        return self._begin_all_reduce(tally).divided_for if is_last else None

    def _begin_all_reduce(self, tally: Tally | None) -> Tally:
        self._total, self._summed = (total := self._exchange(tally)), None
        if total.loss_count is None:
            return total
        trained = [parameter for parameter in self._gradients.of_turn(total.name) if parameter.requires_grad]
        if total.name in self._all_reduces and not self._all_reduces[total.name].covers(trained):
            self._all_reduces.pop(total.name).close()
        if total.name not in self._all_reduces:
            try:
                self._all_reduces[total.name] = AllReduce(self._run.model, trained, self._ranks.device_group)
            except torch.OutOfMemoryError as error:  # smaller pieces are no remedy, as the others are waiting
                raise EngineError("out of memory for the buckets in which gradients are summed") from error
        self._all_reduces[total.name].begin()
        self._total = self._summed = total._replace(divided_for=float(total.loss_count))
        return self._total

    def reduce(self, tally: Tally) -> Tally:
        total = self._total or self._begin_all_reduce(tally)  # a rank without a batch has had no backward
        self._complete()
        return total

    def _complete(self) -> None:
        self._unused, self._total = [], None
        if self._summed:
            with collective_errors():
                self._unused = self._all_reduces[self._summed.name].complete()

    def out_of_memory(self, piece: Piece | None) -> list[Piece]:
        if piece:  # the others are waiting for this rank's tally, or for the rest of its buckets
            if not self._total:
                self._begin_all_reduce(None)
            self._complete()
        if (pieces := [each for each in self._ranks.gather(piece) if each]) and self._summed:
            self._all_reduces.pop(self._summed.name).close()  # DDP may be amid the backward that failed
        return pieces

    def agree(self, reading: Reading) -> list[Reading]:
        readings = super().agree(reading)
        if self._summed:  # a zero in place of no gradient would still decay the weight
            self._all_reduces[self._summed.name].discard(set(self._unused))
        return readings
