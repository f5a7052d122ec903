"""Summing gradients over ranks with DistributedDataParallel, whatever each rank did in the window.

DDP wraps a stand-in that only holds the parameters, and is armed just before the window's last
backward, so that its buckets are reduced while that runs. It then waits for every parameter.
Those that the backward did not reach (all of them, on a rank without a loss) are visited by a
second, empty backward. Every window thus makes the same collectives on the same buckets.
"""

import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._base.errors import EngineError
from .._base.torch_private import preserving_version, remove_reducer_hooks


class AllReduce:
    def __init__(self, model: nn.Module, parameters: list[nn.Parameter]) -> None:
        self._parameters = parameters
        # DDP would move the window's gradients so far into buckets that `_settle_buckets` overwrites.
        kept = [parameter.grad for parameter in parameters]
        self.discard(set(range(len(parameters))))
        holder = _Holder(model, parameters)
        self._sparse = {table.weight for table in holder.tables}
        self._ddp = _wrap(holder)
        self._ddp.register_comm_hook(None, _sum)
        # Freed after DDP's reducer. Were that the group's last owner, it would hold the GIL while
        # it waits for the group's threads, which need it.
        vars(self._ddp)["last_owner"] = self._ddp.process_group
        self._reached: set[int] = set()
        self._used: set[int] = set()
        self._nodes = [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in parameters]
        self._handles = [
            node.register_hook(partial(_visit, self._reached, self._used, number))
            for number, node in enumerate(self._nodes)
        ]
        self._settle_buckets()
        for parameter, grad in zip(parameters, kept, strict=True):
            parameter.grad = grad

    def _settle_buckets(self) -> None:
        """DDP regroups its buckets after its first backward, in the order it saw.

        The grouping decides how sums of three or more round, so it must not depend on which
        window comes first: after a resume that is another one.
        """
        self.arm()
        self.complete()

    def covers(self, parameters: list[nn.Parameter]) -> bool:
        return list(map(id, parameters)) == list(map(id, self._parameters))

    def arm(self) -> None:
        self._reached.clear()
        self._used.clear()
        self._used.update(n for n, parameter in enumerate(self._parameters) if parameter.grad is not None)
        self._ddp()

    def complete(self) -> list[int]:
        """Finish the reduction. Returns the parameters to which this rank gave no gradient."""
        waiting = [parameter for n, parameter in enumerate(self._parameters) if n not in self._reached]
        for table in waiting:
            if table in self._sparse and table.grad is None:
                table.grad = table.new_zeros(0, table.shape[1]).to_sparse(1).sparse_resize_(table.shape, 1, 1)
        if waiting:
            _Touch.apply(*reversed(waiting)).backward()  # type: ignore[no-untyped-call]
        return [number for number in range(len(self._parameters)) if number not in self._used]

    def discard(self, numbers: set[int]) -> None:
        for number in numbers:
            self._parameters[number].grad = None

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        remove_reducer_hooks(self._ddp)


class _Holder(nn.Module):
    def __init__(self, model: nn.Module, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        trained = set(parameters)
        embeddings = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        tables = {m.weight: m for m in embeddings if m.sparse and m.weight in trained}
        if tables and not parameters[0].is_cpu:
            raise EngineError("NCCL cannot reduce the gradients of an Embedding with sparse=True")
        self.dense = nn.ParameterList(parameter for parameter in parameters if parameter not in tables)
        self.tables = nn.ModuleList(tables.values())  # DDP tells sparse gradients by their module

    def forward(self) -> None:
        return None


def _wrap(holder: _Holder) -> DistributedDataParallel:
    if "init_sync" in inspect.signature(DistributedDataParallel).parameters:
        return DistributedDataParallel(holder, init_sync=False, gradient_as_bucket_view=True)
    # Torch 2.6 broadcasts the weights, which are equal already, and the waiting backward would mind.
    with ExitStack() as stack:
        for parameter in holder.parameters():
            stack.enter_context(preserving_version(parameter))
        return DistributedDataParallel(holder, gradient_as_bucket_view=True)


class _Touch(torch.autograd.Function):
    """Reaches parameters in backward, and gives them nothing."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        return (None,) * int(ctx.count)


def _visit(reached: set[int], used: set[int], number: int, _: object, grads: tuple[Tensor | None]) -> None:
    """After DDP's own hook, so that a backward which fails before that leaves the parameter waiting."""
    reached.add(number)
    if grads[0] is not None:
        used.add(number)


def _sum(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:  # type: ignore[name-defined]
    """DDP's own hook would average, and the divisor here is the count."""
    future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return future.then(lambda done: done.value()[0])  # type: ignore[no-any-return]
