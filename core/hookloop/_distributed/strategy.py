"""What ranks tell each other during a window, so that they compute what one process would.

Three small messages surround the reduction of gradients: the counts (`_exchange_counts`), the sums and
vetoes (`agree`), and stops and progress (`end_window`).
"""

from __future__ import annotations

import itertools
import math

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._api.run import Run
from .._base.buffers import Slot, slots
from .._base.errors import EngineError
from .._base.numbers import read
from .._base.ranks import Ranks
from .._base.rng import derive_seed
from .._base.shards import is_sharded
from .._base.torch_private import persistent_buffers
from .._loop.seams import Strategy
from .._loop.window import Window
from .._optim.gradients import Gradients, parameters_of
from .._step.step_function import END
from .process_group import collective_errors


class SeveralRanks(Strategy):
    """All but the gradients, which replicas and shards sum each in their own way."""

    def __init__(self, run: Run, ranks: Ranks, gradients: Gradients) -> None:
        self._run, self._ranks, self._gradients = run, ranks, gradients
        self._buffers: list[Slot] = []
        self._shared: list[Tensor] = []
        self._count = 0.0
        self._unused: list[int] = []
        """The parameters to which this rank has given no gradient, and then those to which none has."""
        self._leader = 0
        _broadcast_model(run.model, parameters_of(run.optimizers), ranks)

    def start(self) -> None:
        self._gradients.clear()
        modules = self._run.model.modules()
        self._buffers = [(module, name) for module in modules for name in persistent_buffers(module)]

    def _exchange_counts(self, window: Window, gave_up: bool = False) -> bool:
        """Agree on the turn, its count and its batches. Returns whether it has gradients to sum."""
        (count,) = read([window.count])
        mine = (window.size, count, window.turn, gave_up)
        sizes, counts, turns, failures, marks = zip(*self._ranks.gather((*mine, self._marks())), strict=True)
        window.size_on_all_ranks = sum(sizes)
        if any(failures):
            return False
        for turn in itertools.compress(turns, sizes):
            window.name_turn(turn)
        if window.turn == END:
            return False
        number = None if window.turn is None else self._run._optimizer_names.index(window.turn)
        if len({each if number is None else each[number] for each in marks}) > 1:
            raise EngineError(
                "the ranks train different parameters. Freeze, unfreeze and add groups in `report`, "
                "which also runs on a rank that has run out of data"
            )
        self._count = sum(counts)
        self._leader = next((rank for rank, each in enumerate(counts if any(counts) else sizes) if each), 0)
        return 0 < self._count < math.inf

    def _marks(self) -> tuple[int, ...]:
        """Which of each optimizer's parameters are trained."""
        flags = ([p.requires_grad for p in parameters_of([optimizer])] for optimizer in self._run.optimizers)
        return tuple(hash(tuple(each)) for each in flags)

    def agree(self, window: Window) -> None:
        buffers = self._present_buffers()
        shapes = [None if buffer is None else buffer.shape for buffer in buffers]
        mine = (window.summary(), self._unused, hash(tuple(-1 if each is None else each for each in shapes)))
        summaries, unused, layouts = zip(*self._ranks.gather(mine), strict=True)
        if len(set(layouts)) > 1:  # what a model carries from batch to batch, say
            same = [len(set(each)) == 1 for each in zip(*self._ranks.gather(shapes), strict=True)]
            buffers = list(itertools.compress(buffers, same))
        self._shared = [buffer for buffer in buffers if buffer is not None]
        window.merge(list(summaries))
        self._unused = sorted(set.intersection(*map(set, unused)))

    def sync_buffers(self) -> None:
        """Running statistics are those of the first rank that had a loss, or else a batch."""
        broadcast(self._shared, self._leader)

    def _present_buffers(self) -> list[Tensor | None]:
        return [getattr(*slot, None) for slot in self._buffers]

    def end_window(self, stop: bool, save: bool) -> tuple[bool, bool]:
        run = self._run
        mine = (stop, save, run.epoch_continuous, (run.updates, run.skipped))
        stops, saves, progress, updates = zip(*self._ranks.gather(mine), strict=True)
        if len(set(updates)) > 1:
            raise EngineError(
                "a plugin skipped an update on some ranks only; skip at Stage.INSPECT or before"
            )
        run.epoch_continuous = None if None in progress else max(progress)
        return any(stops), saves[0]


def _broadcast_model(model: nn.Module, extra: list[nn.Parameter], ranks: Ranks) -> None:
    """Refuse what cannot be replicated, and give every rank the first one's weights."""
    for name, module in model.named_modules():
        if isinstance(module, nn.SyncBatchNorm | nn.parallel.DistributedDataParallel):
            raise EngineError(
                f"{name or 'the model'} is a {type(module).__name__}, whose own collectives would hang when "
                "ranks have uneven data; give the plain module"
            )
    state = list(dict.fromkeys([*model.parameters(), *extra, *(getattr(*slot) for slot in slots(model))]))
    if any(map(nn.parameter.is_lazy, state)):
        raise EngineError("several ranks cannot start a lazy module alike; call the model once in the recipe")
    layouts = ranks.gather(derive_seed([(tuple(tensor.shape), tensor.dtype) for tensor in state]))
    if len(set(layouts)) > 1:
        raise EngineError("the ranks' models differ in the number, shapes or dtypes of their tensors")
    for tensor in itertools.filterfalse(is_sharded, state):
        broadcast([tensor], 0)


def broadcast(tensors: list[Tensor], source: int) -> None:
    """In one collective, as bytes, whatever their dtypes."""
    tensors = [tensor.data for tensor in tensors if tensor.numel() and tensor.layout == torch.strided]
    if not tensors:
        return
    pieces = [tensor.flatten().contiguous().view(torch.uint8) for tensor in tensors]
    flat = torch.cat(pieces)
    with collective_errors():
        dist.broadcast(flat, source)
    for tensor, piece in zip(tensors, flat.split([len(piece) for piece in pieces]), strict=True):
        with torch.inference_mode(tensor.is_inference()):
            tensor.copy_(piece.clone().view(tensor.dtype).view(tensor.shape))
