"""State dicts under the keys of the plain model, whatever wrappers are inside it."""

from __future__ import annotations

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from .containers import map_tensors
from .shards import sharded_like
from .torch_private import module_versions, persistent_buffers, set_module_versions

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def plain_key(model: nn.Module, key: str) -> str:
    """`key` without the parts that wrappers add. A submodule that is merely named `module` stays."""
    if "_orig_mod" not in key and "module" not in key:
        return key
    parts, holder, previous = [], model, ""
    for part in key.split("."):
        if previous and isinstance(child := getattr(holder, previous, None), nn.Module):
            holder = child
        if part != "_orig_mod" and not (part == "module" and isinstance(holder, _PARALLEL)):
            parts.append(part)
        previous = part
    return ".".join(parts)


def plain_state(model: nn.Module) -> dict[str, Any]:
    """The model's state dict under its plain keys."""
    return _renamed(model.state_dict(), lambda key: plain_key(model, key))


def load_plain(model: nn.Module, state: dict[str, Any]) -> None:
    """Load those of the model's entries that `state` has under their plain keys."""
    for module in model.modules():
        for name, buffer in persistent_buffers(module).items():
            if buffer is not None and not nn.parameter.is_lazy(buffer) and buffer.is_inference():
                setattr(module, name, buffer.clone())  # one made in inference mode cannot be written to
    own = model.state_dict()
    names = {plain_key(model, key): key for key in [*(module_versions(own) or ()), *own]}
    state = _renamed(state, lambda key: names.get(key, key))
    for key in state.keys() & own.keys():
        state[key] = sharded_like(own[key], state[key])
    model.load_state_dict(state, strict=False)


def _renamed(state: dict[str, Any], rename: Any) -> dict[str, Any]:
    renamed: Any = OrderedDict((rename(key), value) for key, value in state.items())
    if (versions := module_versions(state)) is not None:
        set_module_versions(renamed, {rename(key): value for key, value in versions.items()})
    return renamed  # type: ignore[no-any-return]


def misfits(own: dict[str, Any], state: dict[str, Any]) -> list[str]:
    """A phrase for each tensor whose shape in `state` is not the one in `own`."""
    tensors = [key for key in own if isinstance(own[key], Tensor) and isinstance(state.get(key), Tensor)]
    return [
        f"{key} is {list(state[key].shape)} and the model's {list(own[key].shape)}"
        for key in tensors
        if not nn.parameter.is_lazy(own[key]) and own[key].shape != state[key].shape
    ]


def identity(tensor: Tensor) -> object:
    """A key that is equal for two tensors if they are tied: the same view of the same memory."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return id(tensor)
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def on_cpu(state: dict[str, Any], *, independent: bool = False) -> dict[str, Any]:
    """The state with its tensors on the CPU, where any machine can load them. Tied weights stay tied.

    With `independent`, tensors that are on the CPU already are copied too.
    """
    copies: dict[object, Tensor] = {}

    def move(tensor: Tensor) -> Tensor:
        if tensor.is_cpu or tensor.is_meta:
            return tensor
        if (key := identity(tensor)) not in copies:
            copies[key] = tensor.detach().cpu()
        return copies[key]

    moved = map_tensors(move, state)
    return copy.deepcopy(moved, {id(each): each for each in copies.values()}) if independent else moved
