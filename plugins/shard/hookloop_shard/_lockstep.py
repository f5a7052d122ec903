"""Keeping the ranks' collectives in step, whatever each rank has to do.

A rank announces each of FSDP's collectives before it makes it, and says so when it has none to make. A rank
without one takes part in the others': it gathers the same block, or reduces zeros. Two different collectives
at once, for which gloo would abort and NCCL hang, are an error.
"""

import enum
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hookloop import EngineError, Run

from ._model import ShardedModel


class Next(enum.IntEnum):
    """What a rank that is between collectives will do. Those with the highest go first, together."""

    NOTHING = 0
    FORWARD = 1
    BACKWARD = 2


class Request(NamedTuple):
    unit: int
    gradients: tuple[int, ...] | None
    """The parameters to reduce, or None to gather them all."""


class Lockstep:
    def __init__(self, run: Run, model: ShardedModel, on_gather: Callable[[], None]) -> None:
        self._run, self._model, self._on_gather = run, model, on_gather
        self._talking = self._muted = False
        for number, unit in enumerate(model.units):
            unit.module.set_custom_all_gather(_Collective(partial(self._all_gather, number)))
            unit.module.set_custom_reduce_scatter(_Collective(partial(self._reduce_scatter, number)))

    def take_turn(self, mine: Next | Request) -> None:
        """Take part in the others' collectives until this rank may go on."""
        if self._talking:  # `run.gather` waits for the strategy, which is this
            return
        self._talking = True
        try:
            while not self._round(mine):
                pass
        finally:
            self._talking = False

    def _round(self, mine: Next | Request) -> bool:
        everyone = self._run.gather(mine)
        requests = {
            each: rank for rank, each in reversed([*enumerate(everyone)]) if isinstance(each, Request)
        }
        if not requests:
            return mine == max(everyone)
        if len(requests) > 1:
            raise self._different_paths(requests)
        (request,) = requests
        if request != mine:
            with _failures():
                self._follow(request)
        return request == mine

    def _follow(self, request: Request) -> None:
        unit = self._model.units[request.unit]
        if request.gradients is None:
            keep = unit.is_gathered  # for a backward that is still to come
            unit.module.reshard()
            unit.module.unshard()
            if not keep:
                unit.module.reshard()
            return
        with self.muted():
            unit.module.unshard()
            unit.add_placeholders(request.gradients)
            self._model.end_backward()

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Gathering takes no other rank, and gives parameters whose values mean nothing."""
        self._muted = True
        try:
            yield
        finally:
            self._muted = False

    def _all_gather(self, unit: int, whole: Tensor, part: Tensor, **options: Any) -> Any:
        if self._muted:
            return None
        self._on_gather()
        self.take_turn(Request(unit, None))
        with _failures():
            return _ALL_GATHER(whole, part, **options)

    def _reduce_scatter(self, unit: int, part: Tensor, whole: Tensor, **options: Any) -> Any:
        self.take_turn(Request(unit, self._model.units[unit].take_pending()))
        with _failures():
            return _REDUCE_SCATTER(part, whole, **options)

    def _different_paths(self, requests: dict[Request, int]) -> EngineError:
        doings = [
            f"rank {rank} {'needs' if request.gradients is None else 'has gradients for'} "
            + self._model.units[request.unit].name
            for request, rank in sorted(requests.items(), key=lambda pair: pair[1])
        ]
        if len({(request.unit, request.gradients is None) for request in requests}) == 1:
            name = self._model.units[next(iter(requests)).unit].name
            return EngineError(
                f"shard: the ranks train different parameters of {name}. "
                "Freeze and unfreeze in `report`, which runs on all ranks"
            )
        return EngineError(
            f"shard: the ranks took different paths through the blocks: {', while '.join(doings[:2])}. "
            "Every rank must call and train the same blocks in the same order; draw a random choice from "
            "run.generator, or name in shard.blocks only modules that every batch goes through"
        )


@contextmanager
def _failures() -> Iterator[None]:
    """The other ranks are in this collective, so not even a lack of memory can be recovered from."""
    try:
        yield
    except RuntimeError as error:
        raise EngineError(
            f"shard: a collective failed on rank {dist.get_rank()}; if another rank has died, see that "
            f"rank's error\n{error}"
        ) from error


# Torch 2.13 deprecates the older names.
_ALL_GATHER: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_REDUCE_SCATTER: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass
class _Collective:
    """A function in the form that FSDP takes for its all-gather or its reduce-scatter."""

    function: Callable[..., Any]

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        return self.function(output_tensor, input_tensor, **options)
