"""What ranks tell each other during a window, so that they compute what one process would.

Three small messages surround the reduction of the gradients: the tallies (`_exchange`), the sums and vetoes
(`agree`), and stops and progress (`decide`).
"""

from __future__ import annotations

import itertools
import math
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._api.run import Run
from .._base.buffers import Slot, slots
from .._base.errors import EngineError
from .._base.numbers import read
from .._base.rng import derive_seed
from .._base.shards import is_sharded
from .._base.torch_private import persistent_buffers, plain_tensors
from .._loop.seams import Decision, Strategy
from .._loop.turn import Reading, Tally
from .._optim.gradients import parameters_of
from .._step.turns import END, require_same_turn
from .collectives import OwnCollectives
from .process_group import ProcessGroup, collective_errors


class SeveralRanks(Strategy):
    """All that replicas and shards have in common, which is all but how they sum their gradients."""

    def __init__(self, run: Run, ranks: ProcessGroup) -> None:
        self._run, self._ranks = run, ranks
        self._collectives = OwnCollectives(run, ranks)
        self._buffers: list[Slot] = []
        self._shared: list[Tensor] = []
        """The buffers that have one shape on all ranks, from `agree` until they are broadcast."""
        self._unused: list[int] = []
        """The parameters to which this rank has given no gradient, and then those to which none has."""
        self._leader = 0
        """The first rank that had a loss, or else a batch. Its buffers become those of all."""
        _broadcast_model(run.model, parameters_of(run.optimizers), ranks)

    def start(self) -> None:
        modules = self._run.model.modules()
        self._buffers = [(module, name) for module in modules for name in persistent_buffers(module)]

    def before_window(self, first_index: int, batches: int) -> None:
        self._collectives.before_window(first_index, batches)

    def watching_collectives(self) -> AbstractContextManager[object]:
        return self._collectives.watching()

    def before_backward(self, tally: Tally, share: float, is_last: bool) -> float | None:
        if share != 1:
            self._collectives.refuse_pieces()
        return None

    def _exchange(self, tally: Tally | None) -> Tally:
        """The tally of all ranks, whose count is None if there are no gradients to sum.

        A rank that has run out of memory gives None, and the turn is then started over.
        """
        own = tally and (
            tally.name,
            tally.batches,
            read([0 if tally.loss_count is None else tally.loss_count])[0],
        )
        tallies, marks = zip(*self._ranks.gather((own, self._trained_marks())), strict=True)
        if None in tallies:
            return Tally(tally.name if tally else END, 0, None)
        names, sizes, counts = zip(*tallies, strict=True)
        name, *others = [*itertools.compress(names, sizes)] or [END]
        for other in others:
            require_same_turn(name, other)
        if name == END:
            return Tally(END, sum(sizes), None)
        number = None if name is None else self._run.optimizer_names.index(name)
        if len({each if number is None else each[number] for each in marks}) > 1:
            raise EngineError(
                "the ranks train different parameters. Freeze, unfreeze and add groups in `report`, "
                "which also runs on a rank that has run out of data"
            )
        self._leader = next((rank for rank, each in enumerate(counts if any(counts) else sizes) if each), 0)
        return Tally(name, sum(sizes), sum(counts) if 0 < sum(counts) < math.inf else None)

    def _trained_marks(self) -> tuple[int, ...]:
        """For each optimizer, a hash of which of its parameters require gradients."""
        flags = ([p.requires_grad for p in parameters_of([optimizer])] for optimizer in self._run.optimizers)
        return tuple(hash(tuple(each)) for each in flags)

    def agree(self, reading: Reading) -> list[Reading]:
        buffers = [getattr(*slot, None) for slot in self._buffers]
        shapes = [None if buffer is None else buffer.shape for buffer in buffers]
        layout = hash(tuple(-1 if each is None else each for each in shapes))
        readings, unused, layouts = zip(*self._ranks.gather((reading, self._unused, layout)), strict=True)
        if len(set(layouts)) > 1:  # a state that the model carries from batch to batch, say
            same = [len(set(each)) == 1 for each in zip(*self._ranks.gather(shapes), strict=True)]
            buffers = list(itertools.compress(buffers, same))
        self._shared = [buffer for buffer in buffers if buffer is not None]
        self._unused = sorted(set.intersection(*map(set, unused)))
        return list(readings)

    def sync_buffers(self) -> None:
        shared, self._shared = self._shared, []
        broadcast(shared, self._leader, self._ranks.device_group)

    def decide(self, own: Decision) -> Decision:
        message = *own, self._collectives.made, (self._run.updates, self._run.skipped)
        stops, saves, progress, made, updates = zip(*self._ranks.gather(message), strict=True)
        if len(set(updates)) > 1:
            raise EngineError(
                "a plugin skipped an update on some ranks only; skip at Stage.INSPECT or before"
            )
        self._collectives.settle(any(made) or (None if None in made else False))
        return Decision(any(stops), any(saves), None if None in progress else max(progress))

    def state_dict(self) -> dict[str, Any]:
        return {"step_makes_collectives": self._collectives.made}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._collectives.settle(state["step_makes_collectives"])


def _broadcast_model(model: nn.Module, extra: list[nn.Parameter], ranks: ProcessGroup) -> None:
    """Refuse what cannot be replicated, and give every rank the first one's weights."""
    for name, module in model.named_modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise EngineError(
                f"{name or 'the model'} is a DistributedDataParallel, and the engine sums the gradients "
                "itself; give the plain module"
            )
    state = list(dict.fromkeys([*model.parameters(), *extra, *(getattr(*slot) for slot in slots(model))]))
    if any(map(nn.parameter.is_lazy, state)):
        raise EngineError("several ranks cannot start a lazy module alike; call the model once in the recipe")
    layouts = ranks.gather(derive_seed([(tuple(tensor.shape), tensor.dtype) for tensor in state]))
    if len(set(layouts)) > 1:
        raise EngineError("the ranks' models differ in the number, shapes or dtypes of their tensors")
    for tensor in itertools.filterfalse(is_sharded, state):
        broadcast(plain_tensors(tensor), 0, ranks.device_group)


def broadcast(tensors: list[Tensor], source: int, group: Any) -> None:
    """Give every rank the values of `source`, in one collective of bytes, whatever the dtypes."""
    tensors = [tensor.data for tensor in tensors if tensor.numel() and tensor.layout == torch.strided]
    if not tensors:
        return
    pieces = [tensor.flatten().contiguous().view(torch.uint8) for tensor in tensors]
    flat = torch.cat(pieces)
    with collective_errors():
        dist.broadcast(flat, source, group)
    for tensor, piece in zip(tensors, flat.split([len(piece) for piece in pieces]), strict=True):
        with torch.inference_mode(tensor.is_inference()):
            tensor.copy_(piece.clone().view(tensor.dtype).view(tensor.shape))
