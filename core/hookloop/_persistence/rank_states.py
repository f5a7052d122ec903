"""What each rank has of its own: its RNG state and its place in the data."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._api.run import Run
from .._api.run_state import Requests
from .._base.containers import map_tensors
from .._base.ranks import Ranks
from .._feed.batch_source import BatchSource
from .._loop.seams import Stateful

log = logging.getLogger("hookloop")


class RankStates:
    """Saves every rank's own state, and gives each its share of a checkpoint."""

    def __init__(
        self,
        run: Run,
        ranks: Ranks,
        requests: Requests,
        rng: Stateful,
        source: BatchSource,
        restart_epoch: Callable[[], bool],
    ) -> None:
        self._run, self._ranks, self._rng, self._source = run, ranks, rng, source
        self._requests, self._restart_epoch = requests, restart_epoch
        self._known: dict[int, Any] = {}
        self._known_at = -1
        """The step at which the other ranks' states were those in `_known`."""

    def _own(self) -> dict[str, Any]:
        return {**self._rng.state_dict(), "data": self._source.state_dict()}

    def gather(self) -> dict[int, Any]:
        """Every rank's state. All ranks call this together."""
        states, reasons = zip(*self._ranks.gather((self._own(), self._run.finished)), strict=True)
        self._requests.finished = next(filter(None, reasons), self._run.finished)  # one rank may end the run
        self._known = dict(enumerate(states))
        self._known_at = self._run.global_train_step
        return self._known

    def state_dict(self) -> dict[int, Any]:
        """This rank's state, and the others' if training has not gone on since they were gathered."""
        others = self._known if self._known_at == self._run.global_train_step else {}
        return others | {self._run.rank: self._own()}

    def load_state_dict(self, state: dict[int, Any], world_size: int) -> None:
        run = self._run
        state = map_tensors(Tensor.cpu, state)  # `map_location` may have moved generators' states
        own = state.get(run.rank) if world_size == run.world_size else None
        if all(self._ranks.gather(own is not None)) and own:
            self._known, self._known_at = state, run.global_train_step
            self._rng.load_state_dict(own)
            self._source.load_state_dict(own["data"])
            self._warn_if_inexact(own["random"])
            return
        self._known = {}
        self._rng.load_state_dict(next(iter(state.values())) | {"shared_streams": run.world_size > 1})
        lost = "the random streams"
        if not self._source.regroup([state.get(rank, {}).get("data") for rank in range(world_size)]):
            self._source.load_state_dict(None)
            if self._restart_epoch():
                lost += f" and the position in the data, so epoch {run.epoch} starts again"
        log.warning(
            "the checkpoint has the state of %d ranks and this job has %d: weights, optimizers and counters "
            "are kept, but not %s",
            len(state),
            run.world_size,
            lost,
        )

    def _warn_if_inexact(self, streams: dict[str, Any]) -> None:
        device = self._run.device
        if device.type not in streams or (device.type == "cpu" and len(streams) > 3):
            log.warning("the checkpoint comes from another kind of device, so the resume is not exact")
        elif device.type == "cuda" and any(map(_has_cudnn_dropout, self._run.model.modules())):
            log.warning("the resume is not exact: cuDNN does not give out the state of an RNN's dropout")


def _has_cudnn_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase) and module.dropout > 0 and module.num_layers > 1
