"""Moving to an accelerator what the recipe uses outside its model."""

import functools
import inspect
import logging
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from .errors import EngineError

log = logging.getLogger("hookloop")

# Far enough for a helper's loss in an object's dict, and not through a data set.
_DEPTH, _ITEMS = 4, 50


def move_trained(tensors: list[Any], device: torch.device) -> None:
    """Move trained tensors to the device in place, since the optimizers and the step function hold them."""
    nn.ParameterList(each for each in tensors if isinstance(each, nn.Parameter)).to(device)
    for tensor in tensors:
        if tensor.device != device:
            moved = tensor.detach().to(device).requires_grad_(tensor.requires_grad)
            vars(moved).update(vars(tensor))
            try:
                torch.utils.swap_tensors(tensor, moved)
            except RuntimeError:
                raise EngineError(
                    f"the optimizer trains a tensor of shape {list(tensor.shape)} on {tensor.device}, which "
                    f"cannot move because other tensors refer to it; make it with device={str(device)!r}"
                ) from None


def move_modules(functions: list[Any], trained: set[Any], device: torch.device) -> None:
    """Move the modules that the functions refer to, such as a loss with class weights.

    One with parameters that nobody trains may be on the CPU on purpose, so it gets only a warning.
    """
    seen: set[int] = set()
    for name, module in chain(*[_modules("step", function, seen, _DEPTH) for function in functions]):
        parameters = list(module.parameters())
        if not any(tensor.is_cpu for tensor in (*parameters, *module.buffers())):
            continue
        if not parameters or not trained.isdisjoint(parameters):
            module.to(device)
        else:
            log.warning(
                "the recipe uses the module %r, which is outside its model and stays on the CPU; if it gets "
                "tensors on %s, make it a part of the model or call its .to()",
                name,
                device,
            )


def _modules(name: str, value: Any, seen: set[int], depth: int) -> Iterator[tuple[str, nn.Module]]:
    if id(value) in seen:
        return
    if isinstance(value, nn.Module):
        seen.add(id(value))
        yield name, value
    elif depth:
        for key, part in _references(value):
            yield from _modules(key if isinstance(key, str) else name, part, seen, depth - 1)


def _references(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, functools.partial):
        return [*enumerate((value.func, *value.args)), *value.keywords.items()]
    if inspect.ismethod(value):
        return list(enumerate((value.__self__, value.__func__)))
    if inspect.isfunction(value):
        return _variables(value)
    if isinstance(value, dict | list | tuple):
        return list(islice(value.items() if isinstance(value, Mapping) else enumerate(value), _ITEMS))
    if isinstance(value, type | Tensor) or inspect.ismodule(value):
        return []
    return list(islice(getattr(value, "__dict__", {}).items(), _ITEMS))


def _variables(function: Any) -> list[tuple[Any, Any]]:
    try:
        variables = inspect.getclosurevars(function)
    except ValueError:  # one of them has no value yet
        return []
    defaults = [*enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()]
    return [*variables.nonlocals.items(), *variables.globals.items(), *defaults]
