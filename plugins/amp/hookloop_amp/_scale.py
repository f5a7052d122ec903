"""Dynamic loss scaling with the kernels of `torch.amp.GradScaler`, which give the same bits.

GradScaler itself does not fit. It tells of an overflow only by not stepping, at one read from
the device per optimizer, and it cannot unscale bfloat16 gradients on CUDA.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hookloop import Run, local_shard

from . import _torch_private


class LossScale:
    value: Tensor
    _good_updates: Tensor

    def __init__(self, device: torch.device, initial: float, interval: int, growth: float, backoff: float):
        self._device = device
        self._interval, self._growth, self._backoff = int(interval), float(growth), float(backoff)
        self.load_state_dict({"scale": initial, "good_updates": 0})

    def unscale(self, parameters: list[nn.Parameter], run: Run) -> Tensor:
        """Divide the gradients by the scale, adapt the scale, and tell whether one of them overflowed."""
        inverse = self.value.reciprocal()  # GradScaler goes through float64, to the same bits
        overflow = torch.zeros_like(self.value)
        for dtype, gradients in _by_dtype(parameters).items():
            if dtype is torch.bfloat16 and self._device.type != "cpu":
                _unscale_portably(gradients, overflow, inverse)
            else:
                _torch_private.unscale(gradients, overflow, inverse)
        if any(local_shard(parameter)[0] is not parameter for parameter in parameters):
            overflow.fill_(max(run.gather(overflow.item())))  # it may be in another rank's shard
        # A new tensor, because the last window's event may not have read the old one yet.
        self.value = self.value.clone()
        _torch_private.update_scale(
            self.value, self._good_updates, overflow, self._growth, self._backoff, self._interval
        )
        return overflow

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.value.item(), "good_updates": self._good_updates.item()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.value = torch.tensor(state["scale"], dtype=torch.float32, device=self._device)
        # The kernel waits for the count to equal the interval, which may have been longer when it was saved.
        good_updates = min(state["good_updates"], self._interval - 1)
        self._good_updates = torch.tensor(good_updates, dtype=torch.int32, device=self._device)


def _by_dtype(parameters: list[nn.Parameter]) -> dict[torch.dtype, list[Tensor]]:
    """The gradients by dtype, each as a dense real tensor that shares its memory."""
    groups = defaultdict(list)
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if gradient.is_sparse:
            # Finite entries for one index can still overflow when they are summed.
            parameter.grad = gradient.coalesce()
            gradient = parameter.grad.values()
        if gradient.is_complex():
            gradient = torch.view_as_real(gradient.conj() if gradient.is_conj() else gradient)
        groups[gradient.dtype].append(local_shard(gradient)[0])
    return groups


def _unscale_portably(gradients: list[Tensor], overflow: Tensor, inverse: Tensor) -> None:
    """What GradScaler's kernel does, for dtypes that it lacks."""
    if gradients := [gradient for gradient in gradients if gradient.numel()]:
        largest = torch.stack(torch._foreach_norm(gradients, torch.inf))
        overflow.masked_fill_(~largest.isfinite().all(), 1.0)
        torch._foreach_mul_(gradients, inverse)
