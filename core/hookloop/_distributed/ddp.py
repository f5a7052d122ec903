"""Summing gradients over ranks with DistributedDataParallel, whatever each rank did in the window.

DDP wraps a stand-in that only holds the parameters, and is armed just before the window's last
backward, so that its buckets are reduced while that runs. It then waits for every parameter.
Those that the backward did not reach (all of them, on a rank without a loss) are visited by a
second, empty backward. Every window thus makes the same collectives on the same buckets.

A layer in several reentrant checkpoints gets its gradient in several parts, and DDP would send the first
alone. So the first window is summed after its backward, and the others overlap only if it had no such layer.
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
    """Sums the gradients of one fixed list of parameters over all ranks."""

    def __init__(self, model: nn.Module, parameters: list[nn.Parameter], group: Any) -> None:
        self._parameters = parameters
        # DDP would move the window's gradients so far into buckets that `_settle_buckets` overwrites.
        kept = [parameter.grad for parameter in parameters]
        self.discard(set(range(len(parameters))))
        holder = _Holder(model, parameters)
        self._sparse = {table.weight for table in holder.tables}
        self._ddp = _wrap(holder, group)
        self._ddp.register_comm_hook(group, _sum)
        # Freed after DDP's reducer. Were that the group's last owner, it would hold the GIL while
        # it waits for the group's threads, which need it.
        vars(self._ddp)["last_owner"] = self._ddp.process_group
        self._visits = _Visits()
        self._overlaps: bool | None = None
        """Whether buckets are summed during the backward pass. None until one has shown that they can be."""
        self._nodes = [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in parameters]
        self._handles = [
            node.register_hook(partial(self._visits.add, number)) for number, node in enumerate(self._nodes)
        ]
        self._settle_buckets()
        for parameter, grad in zip(parameters, kept, strict=True):
            parameter.grad = grad

    def _settle_buckets(self) -> None:
        """Run an empty backward pass, since DDP regroups its buckets by the order of its first one.

        The grouping decides how sums of three or more round, so it must not depend on which
        window comes first: after a resume that is another one.
        """
        self._visits.clear()
        self.complete()

    def covers(self, parameters: list[nn.Parameter]) -> bool:
        return list(map(id, parameters)) == list(map(id, self._parameters))

    def begin(self) -> None:
        """Get ready for the window's last backward pass."""
        self._visits.clear()
        if self._overlaps:
            self._arm()

    def _arm(self) -> None:
        self._visits.clear(armed=True)
        self._visits.used.update(n for n, each in enumerate(self._parameters) if each.grad is not None)
        self._ddp()

    def complete(self) -> list[int]:
        """Finish the reduction. Returns the parameters to which this rank gave no gradient."""
        visits = self._visits
        if not visits.armed:
            if visits.reached and self._overlaps is None:
                self._overlaps = not visits.repeated
            self._arm()
        waiting = [parameter for n, parameter in enumerate(self._parameters) if n not in visits.reached]
        for table in waiting:
            if table in self._sparse and table.grad is None:
                table.grad = table.new_zeros(0, table.shape[1]).to_sparse(1).sparse_resize_(table.shape, 1, 1)
        if waiting:
            _Touch.apply(*reversed(waiting)).backward()  # type: ignore[no-untyped-call]
        unused = [number for number in range(len(self._parameters)) if number not in visits.used]
        visits.clear()
        return unused

    def discard(self, numbers: set[int]) -> None:
        for number in numbers:
            self._parameters[number].grad = None

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        remove_reducer_hooks(self._ddp)


class _Holder(nn.Module):
    """The module that DDP wraps. It holds the parameters, and computes nothing."""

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


def _wrap(holder: _Holder, group: Any) -> DistributedDataParallel:
    if "init_sync" in inspect.signature(DistributedDataParallel).parameters:
        return DistributedDataParallel(
            holder, process_group=group, init_sync=False, gradient_as_bucket_view=True
        )
    # Torch 2.6 broadcasts the weights, which are equal already, and the waiting backward would mind.
    with ExitStack() as stack:
        for parameter in holder.parameters():
            stack.enter_context(preserving_version(parameter))
        return DistributedDataParallel(holder, process_group=group, gradient_as_bucket_view=True)


class _Touch(torch.autograd.Function):
    """Reaches parameters in backward, and gives them nothing."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        return (None,) * int(ctx.count)


class _Visits:
    """The parameters, by number, that a backward pass has reached."""

    def __init__(self) -> None:
        self.reached: set[int] = set()
        self.used: set[int] = set()
        """The parameters that have got a gradient."""
        self.repeated = self.armed = False

    def clear(self, armed: bool = False) -> None:
        self.reached, self.used, self.repeated, self.armed = set(), set(), False, armed

    def add(self, number: int, _: object, grads: tuple[Tensor | None]) -> None:
        """Note a visit. This follows DDP's hook, so a parameter whose hook has failed is still waiting."""
        self.repeated = self.repeated or number in self.reached
        if self.repeated and self.armed:
            raise EngineError(
                "a layer is in several reentrant checkpoints in this window, and was not in the first, so "
                "its gradient cannot be summed over the ranks; give use_reentrant=False to checkpoint()"
            )
        self.reached.add(number)
        if grads[0] is not None:
            self.used.add(number)


def _sum(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:  # type: ignore[name-defined]
    """Sum a bucket. DDP's own hook would divide by the ranks, and the engine divides by the count."""
    future = dist.all_reduce(bucket.buffer(), group=group, async_op=True).get_future()
    return future.then(lambda done: done.value()[0])  # type: ignore[no-any-return]
