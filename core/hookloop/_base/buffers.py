"""A model's buffers."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .torch_private import persistent_buffers

Slot = tuple[nn.Module, str]


def slots(model: nn.Module) -> list[Slot]:
    """The module and the name of each buffer that is in the model's state dict. The others are caches."""
    return [
        (module, name)
        for module in model.modules()
        for name, buffer in persistent_buffers(module).items()
        if buffer is not None
    ]


def put_back(slot: Slot, buffer: Tensor, copy: Tensor) -> None:
    """Make the slot hold `buffer` again, with the values of `copy`."""
    with torch.inference_mode(buffer.is_inference()):
        if buffer.shape == copy.shape:
            buffer.data.copy_(copy)  # through `.data`, so that a constant still counts as one
        else:
            buffer.data = copy.to(buffer.device, copy=True)
    setattr(*slot, buffer)
