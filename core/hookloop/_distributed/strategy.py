"""What ranks tell each other during a window, so that they compute what one process would.

Three small messages surround the one reduction of gradients: the counts before the last backward
(`begin`), the sums and vetoes after it (`agree`), and stops and progress after `report` (`end`).
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._api.metrics import Sums, read
from .._api.run import Run, derive_seed
from .._base.buffers import slots
from .._base.errors import EngineError
from .._loop.window import Window
from .._optim.gradients import Gradients
from .ddp import Reduction
from .process_group import Ranks, in_contact


class Solo:
    """One process, which has nobody to agree with."""

    def prepare(self) -> None:
        """Before training."""

    def begin(self, window: Window, batches: int) -> int:
        """Before the window's last backward. Returns the number of batches on all ranks."""
        return batches

    def finish(self, window: Window) -> bool:
        """Leave the gradients of the window's mean. False if there is plainly nothing to learn from."""
        window.correct(window.count)
        return not window.empty

    def agree(self, window: Window) -> None:
        """Make the window's sums, norm and vetoes those of all ranks."""

    def share_buffers(self) -> None:
        """After a window."""

    def end(self, stop: bool, save: bool) -> tuple[bool, bool]:
        """Whether to stop, and whether to save."""
        return stop, save


class Replicas(Solo):
    def __init__(self, run: Run, ranks: Ranks, gradients: Gradients) -> None:
        self._run, self._ranks, self._gradients = run, ranks, gradients
        self._reduction: Reduction | None = None
        self._buffers = slots(run.model)
        self._count = 0.0
        self._elsewhere = 0
        self._unused: list[int] = []
        self._leader = 0

    def prepare(self) -> None:
        self._gradients.clear()
        self._buffers = slots(self._run.model)

    def begin(self, window: Window, batches: int) -> int:
        (count,) = read([window.count])
        trained = [parameter for parameter in self._gradients.trained if parameter.requires_grad]
        frozen = hash(tuple([parameter.requires_grad for parameter in self._gradients.trained]))
        sizes, counts, marks = zip(*self._ranks.gather((batches, count, frozen)), strict=True)
        if len(set(marks)) > 1:
            raise EngineError(
                "the ranks train different parameters. Freeze, unfreeze and add groups in `report`, "
                "which also runs on a rank that has run out of data"
            )
        self._count, self._elsewhere = sum(counts), sum(sizes) - batches
        self._leader = next((rank for rank, each in enumerate(counts if any(counts) else sizes) if each), 0)
        if 0 < self._count < math.inf:
            if self._reduction is None or not self._reduction.covers(trained):
                if self._reduction:
                    self._reduction.close()
                self._reduction = Reduction(self._run.model, trained)
            window.settle_divisor(self._count)
            self._reduction.arm()
        return int(sum(sizes))

    def finish(self, window: Window) -> bool:
        self._run.global_train_step += self._elsewhere
        self._unused = []
        if not (0 < self._count < math.inf and self._reduction):
            return False
        with in_contact():
            self._unused = self._reduction.complete()
        window.correct(self._count)
        return True

    def agree(self, window: Window) -> None:
        window.fetch()
        mine = (window.sums.plain(), window.logs, window.combiners, window.veto, window.norm, self._unused)
        sums, logs, combiners, vetoes, norms, unused = zip(*self._ranks.gather(mine), strict=True)
        window.sums = Sums()
        for part in sums:
            window.sums.include(part)
        window.logs = {key: value for part in [*reversed(logs), window.logs] for key, value in part.items()}
        for key, combine in {key: f for part in combiners for key, f in part.items()}.items():
            window.logs[key] = combine([part[key] for part in logs if key in part])
        window.vetoes = [(reason, True) for reason in vetoes if reason]
        window.norm = next((norm for norm in norms if norm and not math.isfinite(norm)), norms[0])
        if self._reduction:  # a zero in place of no gradient would still decay the weight
            self._reduction.discard(set.intersection(*map(set, unused)))

    def share_buffers(self) -> None:
        """Running statistics are those of the first rank that had a loss, or else a batch."""
        broadcast([getattr(*slot) for slot in self._buffers], self._leader)

    def end(self, stop: bool, save: bool) -> tuple[bool, bool]:
        run = self._run
        mine = (stop, save, run.epoch_continuous, run.updates)
        stops, saves, progress, updates = zip(*self._ranks.gather(mine), strict=True)
        if len(set(updates)) > 1:
            raise EngineError(
                "a plugin skipped an update on some ranks only; skip at Stage.INSPECT or before"
            )
        run.epoch_continuous = None if None in progress else max(progress)
        return any(stops), saves[0]


def start_equal(model: nn.Module, extra: list[nn.Parameter], ranks: Ranks) -> None:
    """Refuse what cannot be replicated, and give every rank the first one's weights."""
    for name, module in model.named_modules():
        if isinstance(module, nn.SyncBatchNorm | nn.parallel.DistributedDataParallel):
            raise EngineError(
                f"{name or 'the model'} is a {type(module).__name__}, whose own collectives would hang when "
                "ranks have uneven data; give the plain module"
            )
    state = list(dict.fromkeys([*model.parameters(), *extra, *(getattr(*slot) for slot in slots(model))]))
    layouts = ranks.gather(derive_seed([(tuple(tensor.shape), tensor.dtype) for tensor in state]))
    if len(set(layouts)) > 1:
        raise EngineError("the ranks' models differ in the number, shapes or dtypes of their tensors")
    for tensor in state:
        broadcast([tensor], 0)


def part_ways(run: Run) -> None:
    """Give this rank a torch stream of its own, so that dropout differs between ranks."""
    drawn: Any = torch.randint(2**62, (), device="cpu").item()
    torch.manual_seed(derive_seed(drawn, run.rank, run.global_train_step))


def broadcast(tensors: list[Tensor], source: int) -> None:
    """In one collective, as bytes, whatever their dtypes."""
    tensors = [tensor.data for tensor in tensors if tensor.numel() and tensor.layout == torch.strided]
    if not tensors:
        return
    pieces = [tensor.flatten().contiguous().view(torch.uint8) for tensor in tensors]
    flat = torch.cat(pieces)
    with in_contact():
        dist.broadcast(flat, source)
    for tensor, piece in zip(tensors, flat.split([len(piece) for piece in pieces]), strict=True):
        tensor.copy_(piece.clone().view(tensor.dtype).view(tensor.shape))
