"""Recurrent layers, which autocast gets wrong.

cuDNN runs them in float16 even under bfloat16 autocast, where no scaler keeps small gradients from
vanishing. Other kernels sum a weight's gradient over the time steps in 16 bits, and it stops growing.
On some CPUs, oneDNN has no 16-bit LSTM and raises.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from hookloop import map_tensors


def unsafe_layers(model: nn.Module, device: torch.device, dtype: torch.dtype) -> list[nn.Module]:
    if dtype is torch.float32:
        return []
    # With float16 on an accelerator, cuDNN does what was asked for, sums in float32, and is fast.
    fused = dtype is torch.float16 and device.type != "cpu"
    kinds = nn.RNNCellBase if fused else (nn.RNNCellBase, nn.RNNBase)
    return [module for module in model.modules() if isinstance(module, kinds)]


class WithoutAutocast:
    """Runs layers in the dtype of their weights."""

    def __init__(self, layers: list[nn.Module], device: torch.device) -> None:
        self._forwards = {layer: _without_autocast(layer, device.type) for layer in layers}

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Replace the layers' `forward` for the block only, so that the model can still be pickled."""
        own = {layer: vars(layer).get("forward") for layer in self._forwards}
        try:
            for layer, forward in self._forwards.items():
                vars(layer)["forward"] = forward
            yield
        finally:
            for layer, before in own.items():
                del vars(layer)["forward"]
                if before is not None:
                    vars(layer)["forward"] = before


def _without_autocast(layer: nn.Module, device_type: str) -> Callable[..., Any]:
    forward = layer.forward

    def call(*args: Any, **kwargs: Any) -> Any:
        dtype = next(layer.parameters()).dtype
        args, kwargs = map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs))
        with torch.autocast(device_type, enabled=False):
            return forward(*args, **kwargs)

    return call
