"""What the hooks `backward` and `optimizer_step` do when no plugin owns them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any

from .._api.hooks import hookimpl


def requires_closure(optimizer: Any) -> bool:
    """Whether the optimizer's `step` has a closure without a default, as LBFGS's has."""
    return _takes_closure(type(optimizer).step)


@functools.lru_cache(maxsize=32)
def _takes_closure(step: Callable[..., Any]) -> bool:
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


class Backward:
    @hookimpl
    def backward(self, run: Any, step: Any, loss: Any) -> None:
        loss.backward()


class OptimizerStep:
    @hookimpl
    def optimizer_step(self, optimizer: Any, closure: Any) -> None:
        optimizer.step(*([closure] if requires_closure(optimizer) else []))

    def unwrapped(self, run: Any, step: Any, optimizer: Any, closure: Any) -> None:
        """The whole hook when no plugin takes part in it, without the cost of pluggy's dispatch."""
        with closure:
            self.optimizer_step(optimizer, closure)


class AroundOwner:
    """Enters the closure between the wrappers of `optimizer_step` and its owner, so that they can veto."""

    @hookimpl(wrapper=True, trylast=True)
    def optimizer_step(self, closure: Any) -> Generator[None, object, object]:
        with closure:
            return (yield)
