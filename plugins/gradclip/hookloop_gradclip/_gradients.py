"""Sparse, complex and sharded gradients as plain tensors that can be changed in place."""

import torch
from torch import Tensor, nn

from hookloop import local_shard


def entries(parameters: list[nn.Parameter]) -> list[Tensor]:
    """The numbers that this rank holds of the gradients, as dense real tensors that share their memory."""
    return [local_shard(gradient)[0] for gradient in dense(parameters)]


def dense(parameters: list[nn.Parameter]) -> list[Tensor]:
    found = []
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if gradient.is_sparse:
            # An index may be listed several times, and its gradient is the sum.
            parameter.grad = gradient.coalesce()
            gradient = parameter.grad.values()
        if gradient.is_complex():
            gradient = torch.view_as_real(gradient.conj() if gradient.is_conj() else gradient)
        found.append(gradient)
    return found
