"""Summing many batches' gradients in 16 bits.

In bfloat16, 256 + 1 is 256. Kahan's summation carries what each addition drops over to the next,
so that `.grad` is right after every batch and nothing has to know which one is the last.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor

from hookloop import local_shard

from ._rounding import NARROW

LONG_WINDOW = 16
"""The longest window whose gradients are summed plainly, which is off by about half a percent."""


class Carries:
    def __init__(self) -> None:
        self._carries: dict[Tensor, Tensor] = {}

    def clear(self) -> None:
        self._carries.clear()

    @contextmanager
    def summing(self, parameters: list[Tensor]) -> Iterator[None]:
        """Sum with carries for the block. Lasting hooks would also fire for a user's `autograd.grad`."""
        with ExitStack() as hooks:
            for parameter in parameters:
                if parameter.grad is None:
                    self._carries.pop(parameter, None)
                elif parameter.dtype in NARROW and parameter.requires_grad and not parameter.grad.is_sparse:
                    if local_shard(parameter)[0] is parameter:
                        hooks.enter_context(parameter.register_hook(functools.partial(self._add, parameter)))
                    else:
                        hooks.enter_context(self._summing_shard(parameter))
            yield

    @contextmanager
    def _summing_shard(self, parameter: Tensor) -> Iterator[None]:
        """Set a shard's sum aside during backward, since no hook sees the collective that adds to it."""
        total, parameter.grad = parameter.grad, None
        try:
            yield
        finally:
            gradient, parameter.grad = parameter.grad, total
            if total is not None and (gradient := self._add(parameter, gradient)) is not None:
                total.add_(gradient)

    def _add(self, parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.is_sparse or (total := parameter.grad) is None:
            return None
        # In place, since the plugin's mode makes the sum of two scalars float32.
        if (carry := self._carries.get(parameter)) is not None:
            gradient = carry.add_(gradient)
        arrives = total.clone().add_(gradient).sub_(total)
        self._carries[parameter] = arrives.neg_().add_(gradient)
        return gradient
