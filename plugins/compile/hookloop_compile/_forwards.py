"""Compiling a model without wrapping it or leaving anything on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

Function = Callable[..., Any]


class CompiledForwards:
    """Compiled `forward` methods that the model has only while the recipe's function and backward run.

    At other times it is as the user made it, to be saved, copied, or given to another engine.
    """

    def __init__(self, model: nn.Module, compile: Callable[[Function], Function]) -> None:
        self._forwards = {module: compile(module.forward) for module in _callable_parts(model)}

    @contextmanager
    def installed(self) -> Iterator[None]:
        own = {module: vars(module).get("forward") for module in self._forwards}
        try:
            for module, forward in self._forwards.items():
                vars(module)["forward"] = forward
            yield
        finally:
            for module, before in own.items():
                if before is None:
                    vars(module).pop("forward", None)
                else:
                    vars(module)["forward"] = before


def _callable_parts(module: nn.Module) -> list[nn.Module]:
    """The module, or for a container without a `forward`, such as `nn.ModuleDict`, what it holds."""
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return []  # one kernel already, and the amp plugin has a `forward` of its own for it
    if getattr(module.forward, "__func__", None) is not nn.Module.forward:
        return [module]
    return [part for child in module.children() for part in _callable_parts(child)]
