"""torch's transformer layers under CPU autocast.

In evaluation they take a fused path that autocast breaks, and they look only for CUDA's autocast first.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


def has_fast_path(model: nn.Module, device: torch.device) -> bool:
    return device.type == "cpu" and any(isinstance(each, nn.MultiheadAttention) for each in model.modules())


@contextmanager
def without_fast_path() -> Iterator[None]:
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)
