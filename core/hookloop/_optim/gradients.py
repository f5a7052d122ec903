"""The parameters that are trained, and arithmetic on all their gradients."""

from __future__ import annotations

import math
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._base.numbers import Number, read

_FULL = {torch.float32, torch.float64, torch.complex64, torch.complex128}
_PIECE = 1 << 18
_DTYPE = attrgetter("dtype")


def parameters_of(optimizers: list[Optimizer]) -> list[nn.Parameter]:
    return [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]


class Gradients:
    def __init__(self, model: nn.Module, optimizers: list[Optimizer]) -> None:
        self._model, self._optimizers = model, optimizers
        self._size = -1
        self.trained: list[nn.Parameter] = []
        self._every: list[nn.Parameter] = []

    def clear(self) -> None:
        self.refresh()
        for parameter in self._every:
            parameter.grad = None

    def refresh(self) -> None:
        """Notice parameters that an optimizer has gained, which is how people unfreeze a layer."""
        size = 0
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                size += len(group["params"])
        if size != self._size:
            self._size = size
            self._collect()

    def _collect(self) -> None:
        owned = dict.fromkeys(parameters_of(self._optimizers))
        # In the model's order, so that the norm rounds as that of `model.parameters()` does.
        self._every = list(dict.fromkeys([*self._model.parameters(), *owned]))
        self.trained = [parameter for parameter in self._every if parameter in owned]

    def present(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.trained if parameter.grad is not None]

    def _values(self) -> list[Tensor]:
        """Dense tensors that share memory with the gradients."""
        values = []
        for parameter in self.trained:
            if (grad := parameter.grad) is None:
                continue
            if grad.is_sparse:  # repeated rows have to be added up before they are measured
                parameter.grad = grad = grad.coalesce()
                grad = grad.values()
            values.append(grad)
        return values

    def divide(self, divisor: Number) -> None:
        if (isinstance(divisor, Tensor) or divisor != 1) and (values := self._values()):
            torch._foreach_div_(values, divisor)

    def norm(self) -> Number:
        """The global L2 norm. In float32 it equals `clip_grad_norm_`'s bit for bit."""
        if not (values := self._values()):
            return 0.0
        norms: Any
        if _FULL.issuperset(map(_DTYPE, values)):
            norms = torch._foreach_norm(values)
        else:
            low = [piece for value in values if value.dtype not in _FULL for piece in _pieces(value)]
            full = [value for value in values if value.dtype in _FULL]
            norms = [
                *torch._foreach_norm(low, 2, torch.float32),
                *(torch._foreach_norm(full) if full else ()),
            ]
        norm: Tensor = torch.linalg.vector_norm(torch.stack(norms))
        return norm

    def huge_norm(self) -> float:
        """The norm when its squares overflow. Infinite only if a gradient itself is not finite."""
        values = [value for value in self._values() if value.numel()]
        peaks = read([value.abs().max() for value in values])
        if not all(map(math.isfinite, peaks)):
            return math.inf
        norms = read(
            [(value.float() / max(peak, 1)).norm() for value, peak in zip(values, peaks, strict=True)]
        )
        return math.hypot(*(norm * max(peak, 1) for norm, peak in zip(norms, peaks, strict=True)))


def _pieces(value: Tensor) -> tuple[Tensor, ...]:
    """The CPU measures a 16-bit tensor through a float32 copy, which should stay small."""
    return value.reshape(-1).split(_PIECE) if value.is_cpu and value.numel() > _PIECE else (value,)
