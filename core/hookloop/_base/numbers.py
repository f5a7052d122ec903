"""Numbers that may still be on the device."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .containers import describe
from .device import has_float64
from .errors import EngineError

Number = float | Tensor

_PLAIN = (float, int)  # `isinstance` is slow to say that something is no tensor


def read(values: list[Any]) -> list[Any]:
    """The values with each scalar tensor as a Python number, in one read from the device."""
    places, tensors, kinds = [], [], set()
    for place, value in enumerate(values):
        if type(value) not in _PLAIN and isinstance(value, Tensor):
            places.append(place)
            tensors.append(value)
            kinds.add((value.dtype, value.is_cpu))
    if not tensors:
        return values
    if len(kinds) > 1:  # left to itself, `stack` would round a count to the dtype of a bfloat16 loss
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)
        tensors = [tensor.to(_widest(device)).to(device) for tensor in tensors]
    numbers = values.copy()
    found = [tensors[0].item()] if len(tensors) == 1 else torch.stack(tensors).tolist()
    for place, number in zip(places, found, strict=True):
        numbers[place] = number
    return numbers


def _widest(device: torch.device) -> torch.dtype:
    return torch.float64 if has_float64(device) else torch.float32


def add(first: Number, second: Number) -> Number:
    """The sum in the widest dtype, so that it does not round away, without a read from the device."""
    if type(first) in _PLAIN and type(second) in _PLAIN:
        return first + second
    if isinstance(first, Tensor):
        first = first.to(_widest(first.device))
    if isinstance(second, Tensor):
        second = second.to(_widest(second.device))
    return first + second


def multiply(value: Number, factor: float) -> Number:
    """A product without a gradient that does not round to the precision of a tensor."""
    if not isinstance(value, Tensor):
        return value * factor
    if value.is_cpu:  # reading costs less than any operator
        return value.item() * factor
    return value.detach() if factor == 1 else value.detach().to(_widest(value.device)) * factor


def scalar(value: Any, what: str) -> Number:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.reshape(()) if value.ndim else value
    if type(value) in (int, float):
        return value  # type: ignore[no-any-return]
    if isinstance(value, Real):  # numpy's, which neither JSON nor a checkpoint takes
        return float(value)
    if isinstance(value, np.ndarray | np.generic) and value.size == 1 and value.dtype.kind in "biuf":
        return float(value.item())
    raise EngineError(f"{what} must be a scalar, not {describe(value)}; reduce it with sum() or mean()")


def detached(value: Number) -> Number:
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value
