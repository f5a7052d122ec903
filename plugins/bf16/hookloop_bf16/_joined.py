"""Updating many small parameters as one, since on a CPU each costs more in calls than in arithmetic."""

from typing import Any

import torch
from torch import Tensor, nn

from ._optimizers import is_per_element
from ._segments import Segment

_LARGEST = 1 << 13
# Kernels round what does not fill a whole vector differently. With none left over, joining changes no bit.
_VECTOR = 16


def is_small(parameter: Tensor) -> bool:
    size = parameter.numel()
    plain = type(parameter) is nn.Parameter  # a shard is a subclass
    return plain and parameter.is_cpu and 0 < size <= _LARGEST and size % _VECTOR == 0


def can_join(parameters: list[Tensor], gradients: list[Tensor], states: list[dict[str, Any]]) -> bool:
    """Whether the parameters can be joined: dense, with one dtype, the same state keys and one `step`."""
    first = states[0]
    if (
        len(parameters) < 3
        or len({each.dtype for each in parameters}) > 1
        or any(each.is_sparse for each in gradients)
    ):
        return False
    if any(state.keys() != first.keys() for state in states):
        return False
    for key, example in first.items():
        values = [state[key] for state in states]
        if set(map(type, values)) != {Tensor}:
            return False
        if is_per_element(key, example, parameters[0]):
            if {each.dtype for each in values} != {torch.bfloat16} or not _contiguous(values):
                return False
        elif example.dim() or len(set(map(Tensor.item, values))) > 1:
            return False
    return _contiguous(parameters) and _contiguous(gradients)


def _contiguous(tensors: list[Tensor]) -> bool:
    return all(map(Tensor.is_contiguous, tensors))


class Joined(Segment):
    """Copies of parameters of one size, end to end, with their residuals and their state."""

    def __init__(
        self,
        parameters: list[Tensor],
        residuals: list[Tensor],
        gradients: list[Tensor],
        states: list[dict[str, Any]],
    ) -> None:
        self._shapes, self._states = [each.shape for each in parameters], states
        self._same_shape = len(set(self._shapes)) == 1
        self._weights, self._residuals = self._parts(parameters), self._parts(residuals)
        self._values = {key: self._parts([each[key] for each in states]) for key in states[0]}
        state = {key: torch.cat(parts) if parts[0].dim() else parts[0] for key, parts in self._values.items()}
        parameter, residual, gradient = map(
            torch.cat, (self._weights, self._residuals, self._parts(gradients))
        )
        super().__init__(parameter, residual, state, dict(state), (), gradient)

    def put_back(self) -> None:
        _split(self.parameter, self._weights)
        _split(self.residual, self._residuals)
        for key, value in self.state.items():
            if key not in self._values:  # the optimizer has just made it
                for shape, state in zip(self._shapes, self._states, strict=True):
                    state[key] = value.new_empty(shape if value.dim() else ())
                self._values[key] = self._parts([state[key] for state in self._states])
            if value.dim():
                _split(value, self._values[key])
            else:
                torch._foreach_copy_(self._values[key], [value] * len(self._states))

    def _parts(self, tensors: list[Tensor]) -> list[Tensor]:
        """The tensors in shapes that `cat` takes. A view is as slow as a copy, so few are made."""
        return tensors if self._same_shape or not tensors[0].dim() else [each.view(-1) for each in tensors]


def _split(whole: Tensor, parts: list[Tensor]) -> None:
    torch.split_with_sizes_copy(whole, [len(parts[0])] * len(parts), out=parts)
