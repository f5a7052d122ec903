"""Reducing tensors, batches and other state to a checksum and a small sample, called a mark."""

import random
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from hookloop import Run, map_tensors

from ._record import Mark, Marks

_SAMPLE = 256


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """A detached tensor of real numbers, with an ordinary layout."""
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    tensor = tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def tensors_in(batch: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, batch)
    return found


def mark(value: Any) -> Mark:
    if not isinstance(value, torch.Tensor):
        number = isinstance(value, int | float)
        return Mark(zlib.crc32(ascii(value).encode()), np.array([value] if number else [], np.float64))
    if torch.nn.parameter.is_lazy(value):
        return mark(None)
    flat = dense(value).cpu().flatten()
    flat = torch.empty_like(flat, memory_format=torch.contiguous_format).copy_(flat)
    checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, len(flat) % 2**32) if len(flat) else 0
    sample = flat[:: len(flat) // _SAMPLE + 1].double().numpy().copy()
    return Mark(checksum, sample, zero=not sample.any() and not flat.count_nonzero())


def marks(node: Any, path: str = "") -> Marks:
    return {name: mark(leaf) for name, leaf in _leaves(node, path)}


def _leaves(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    if _is_plain(node):
        yield path, node
    elif isinstance(node, Mapping | list | tuple):
        for key, part in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _leaves(part, f"{path}[{key!r}]" if path else str(key))
    else:  # other objects print their addresses, which mean nothing
        for number, tensor in enumerate(tensors_in(node)):
            yield f"{path} (tensor {number})", tensor


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(each, int | float | str | bytes) for each in value)
    return isinstance(value, torch.Tensor | int | float | str | bytes | None)


def random_streams(device: torch.device) -> Marks:
    states = {"torch": torch.get_rng_state(), "Python": random.getstate()}
    numpy_state: Any = np.random.get_state()
    states["numpy"] = (numpy_state[1].tobytes(), *numpy_state[2:])
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return {f"the global random stream of {name}": mark(state) for name, state in states.items()}


def unsaved(run: Run, plugins: list[Any]) -> Marks:
    """The attributes that no checkpoint holds."""
    saved = run.model.state_dict().keys()
    found = {
        f"the buffer {name}": mark(buffer) for name, buffer in run.model.named_buffers() if name not in saved
    }
    owners = {f"model.{name}".rstrip("."): module for name, module in run.model.named_modules()}
    owners |= {f"plugin {each.name}": each for each in plugins if not hasattr(each, "state_dict")}
    for owner, holder in owners.items():
        for name, value in getattr(holder, "__dict__", {}).items():
            if (state := _state(value)) is not None:
                found[f"the attribute {name} of {owner}"] = mark(state)
    return found


def _state(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if type(value) is random.Random:
        return value.getstate()
    return value if _is_plain(value) else None
