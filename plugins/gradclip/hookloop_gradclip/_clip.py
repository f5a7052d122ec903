"""Clipping that rounds as `clip_grad_value_` and `clip_grad_norm_` do."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor, nn

from ._gradients import entries

_EPSILON = 1e-6
_FLOAT32_MAX = torch.finfo(torch.float32).max


def clip_value(gradients: list[Tensor], limit: float) -> None:
    groups = defaultdict(list)
    for gradient in gradients:
        groups[gradient.dtype].append(gradient)
    for dtype, group in groups.items():
        bound = min(limit, torch.finfo(dtype).max)
        if not group[0].is_cpu:
            torch._foreach_clamp_min_(group, -bound)
            torch._foreach_clamp_max_(group, bound)
        else:  # a CPU has no multi-tensor kernels, so one pass beats two
            for gradient in group:
                gradient.clamp_(-bound, bound)


def clip_norm(parameters: list[nn.Parameter], norm: float | Tensor, limit: float) -> None:
    if isinstance(norm, Tensor):
        # Multiplying by 1 is cheaper than waiting for the device to say that it is 1.
        factor = (limit / (norm + _EPSILON)).clamp_(max=1.0)
        if gradients := entries(parameters):
            torch._foreach_mul_(gradients, factor)
    # The margin leaves the cases that rounding decides to `_factor`.
    elif not norm + _EPSILON < limit * 0.999999 and (gradients := entries(parameters)):
        torch._foreach_mul_(gradients, _factor(norm, limit, gradients[0].dtype))


def _factor(norm: float, limit: float, dtype: torch.dtype) -> Tensor:
    """The factor by which to clip, rounded as torch rounds it, which divides through the reciprocal.

    It is a tensor because `_foreach_mul_` would round a Python number to bfloat16 first.
    """
    real = np.float64 if dtype is torch.float64 or max(limit, norm) > _FLOAT32_MAX else np.float32
    factor = real(1) / (real(norm) + real(_EPSILON)) * real(limit)
    return torch.from_numpy(np.array(min(factor, 1), real))
