"""What training can change about a model and its optimizers, besides their values."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer


class Layout(NamedTuple):
    requires_grad: dict[str, bool]
    buffer_shapes: dict[str, list[int] | None]
    """None for one that is lazy."""
    groups: list[int]

    @classmethod
    def of(cls, model: nn.Module, optimizers: list[Optimizer]) -> Layout:
        buffers = model.named_buffers(remove_duplicate=False)
        return cls(
            {name: parameter.requires_grad for name, parameter in model.named_parameters()},
            {name: None if nn.parameter.is_lazy(buffer) else list(buffer.shape) for name, buffer in buffers},
            [len(optimizer.param_groups) for optimizer in optimizers],
        )
