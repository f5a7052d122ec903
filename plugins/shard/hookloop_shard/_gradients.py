"""The collectives that FSDP leaves to the plugin: those of whole parameters, and those across groups."""

import functools
import operator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from hookloop import Run, local_shard

from ._model import ShardedModel
from ._unit import bits


def share_first_group(model: ShardedModel) -> None:
    """Give every group the first group's shards. The recipe's `init` may have drawn others on each rank."""
    if replicas := model.groups.replicas:
        for shard in model.shards.values():
            if (rows := local_shard(shard.detach())[0]).numel():
                dist.broadcast(rows.view(-1).view(torch.uint8), model.mesh.get_local_rank(), replicas)


def finish_sums(run: Run, model: ShardedModel) -> None:
    """Make each gradient the sum over all ranks, or None if no rank had one.

    FSDP has summed the gradients of the sharded parameters within each group.
    """
    trained = [p for optimizer in run.optimizers for group in optimizer.param_groups for p in group["params"]]
    whole = [parameter for parameter in trained if not isinstance(parameter, DTensor)]
    mine = [*(unit.take_used() for unit in model.units), bits(each.grad is not None for each in whole)]
    *used, reached = (functools.reduce(operator.or_, each) for each in zip(*run.gather(mine), strict=True))
    in_optimizers = set(trained)
    for unit, flags in zip(model.units, used, strict=True):
        for number, shard in enumerate(unit.shards):
            if not flags >> number & 1:  # a zero in place of no gradient would still decay the weight
                shard.grad = None
        if model.groups.replicas:
            shards = [each for n, each in enumerate(unit.shards) if flags >> n & 1 and each in in_optimizers]
            _sum([local_shard(_gradient(shard))[0] for shard in shards], model.groups.replicas)
    for number, parameter in enumerate(whole):
        if reached >> number & 1:
            dist.all_reduce(_gradient(parameter), group=model.groups.everyone)


def _gradient(parameter: Tensor) -> Tensor:
    """The parameter's gradient, which is first made dense, or made of zeros if there is none."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    elif parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()
    return parameter.grad


def _sum(tensors: list[Tensor], group: dist.ProcessGroup) -> None:
    """Sum tensors of one dtype over a process group, in place and in one collective."""
    if not (tensors := [each for each in tensors if each.numel()]):
        return
    dist.all_reduce(flat := torch.cat([each.flatten() for each in tensors]), group=group)
    for tensor, total in zip(tensors, flat.split([each.numel() for each in tensors]), strict=True):
        tensor.copy_(total.view_as(tensor))
