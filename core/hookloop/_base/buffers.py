"""A model's buffers."""

from __future__ import annotations

from torch import nn

from .torch_private import persistent_buffers

Slot = tuple[nn.Module, str]


def slots(model: nn.Module) -> list[Slot]:
    """Where the buffers that belong to the model's state are. The others are caches."""
    return [
        (module, name)
        for module in model.modules()
        for name, buffer in persistent_buffers(module).items()
        if buffer is not None
    ]
