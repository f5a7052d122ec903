"""One form for every kind of gradient."""

import torch
from torch import Tensor, nn


def entries(parameters: list[nn.Parameter]) -> list[Tensor]:
    """The numbers that the gradients hold, as dense real tensors that share their memory."""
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
