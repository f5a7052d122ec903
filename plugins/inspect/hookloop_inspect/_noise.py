"""Giving every example the same noise, so that a part of a batch draws what it draws within the whole."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_NORMAL = (torch.randn, torch.randn_like)
_DRAWS = (*_NORMAL, torch.rand, torch.rand_like, torch.randint, torch.randint_like)


class SharedNoise(TorchFunctionMode):
    """Repeats the first row of each draw. That row depends only on how many draws came before."""

    def __init__(self) -> None:
        super().__init__()
        self._draws = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in _DRAWS:
            return func(*args, **kwargs or {})
        self._draws += 1
        torch.manual_seed(self._draws)
        noise = func(*args, **kwargs or {})
        if noise.ndim:
            row = noise.data[:1].clone()
            if func in _NORMAL:  # whose first values depend on how many there are
                torch.manual_seed(self._draws)
                row.normal_()
            noise.data.copy_(row)
        return noise
