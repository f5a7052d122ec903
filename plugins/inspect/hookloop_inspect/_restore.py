"""Undoing what an engine did to a recipe, so that each experiment's `setup` is like the first."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MemberDescriptorType
from typing import Any

import torch
from torch import Tensor, nn

from hookloop import Recipe


@contextmanager
def restored(recipe: Recipe) -> Iterator[None]:
    """Puts back the attributes of the plugins, the modules and a given optimizer, and the model's tensors."""
    model, given = recipe.model, recipe.optimizer
    optimizers = given.values() if isinstance(given, dict) else given if isinstance(given, list) else [given]
    owners = [*recipe.plugins, *model.modules()]
    owners += [each for each in optimizers if isinstance(each, torch.optim.Optimizer)]
    with ExitStack() as undo:
        for owner in owners:
            _keep_attributes(owner, undo)
        for tensor in (*model.parameters(), *model.buffers()):
            if not nn.parameter.is_lazy(tensor):
                value = tensor.detach().to("cpu", copy=True)
                undo.callback(_put_back, tensor, tensor.data, value, tensor.requires_grad)
        yield


def _keep_attributes(owner: Any, undo: ExitStack) -> None:
    """Have `undo` restore an object's attributes one level deep, which covers a module's hooks."""
    undo.callback(object.__setattr__, owner, "__class__", type(owner))  # parametrizations change it
    members = [each for kind in type(owner).__mro__[:-1] for each in vars(kind).values()]
    slots = [each.__name__ for each in members if isinstance(each, MemberDescriptorType)]
    in_slots = {name: getattr(owner, name) for name in slots if hasattr(owner, name)}
    for name, value in in_slots.items():
        undo.callback(object.__setattr__, owner, name, value)
    attributes = getattr(owner, "__dict__", {})
    for each in (attributes, *attributes.values(), *in_slots.values()):
        if isinstance(each, dict | list | set):
            undo.callback(_refill, each, copy.copy(each))


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(content)


def _put_back(tensor: Tensor, data: Tensor, value: Tensor, requires_grad: bool) -> None:
    if tensor.is_leaf:
        tensor.grad = None
        tensor.data = data.copy_(value).to(tensor.device)  # where the engine has moved it, it stays
        tensor.requires_grad_(requires_grad)
