"""The private names of torch that this package needs: the two kernels of `torch.amp.GradScaler`.

They give its arithmetic bit for bit on every device, and check and unscale in one pass.
"""

import torch
from torch import Tensor


def unscale(gradients: list[Tensor], overflow: Tensor, inverse: Tensor) -> None:
    """Multiply the gradients by `inverse`, and set `overflow` to 1 if one of them is not finite."""
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, overflow, inverse)


def update_scale(
    scale: Tensor, good_updates: Tensor, overflow: Tensor, growth: float, backoff: float, interval: int
) -> None:
    torch._amp_update_scale_(scale, good_updates, overflow, growth, backoff, interval)
