"""Updating many small parameters as one, since on a CPU each costs more in calls than in arithmetic."""

from typing import Any

import torch
from torch import Tensor, nn

from ._optimizers import is_per_element
from ._pieces import Piece

_LARGEST = 1 << 13
# Kernels round what does not fill a whole vector differently. With none left over, joining changes no bit.
_VECTOR = 16


def is_small(parameter: Tensor) -> bool:
    size = parameter.numel()
    plain = type(parameter) is nn.Parameter  # a shard is a subclass
    return plain and parameter.is_cpu and 0 < size <= _LARGEST and size % _VECTOR == 0


def can_join(parameters: list[Tensor], gradients: list[Tensor], states: list[dict[str, Any]]) -> bool:
    """Whether they are dense and have the same dtype and kinds of state, at the same `step`."""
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


class Joined(Piece):
    """Copies of parameters of one size, end to end, with their residuals and their state."""

    def __init__(
        self,
        parameters: list[Tensor],
        residuals: list[Tensor],
        gradients: list[Tensor],
        states: list[dict[str, Any]],
    ) -> None:
        self._parameters, self._residuals, self._states = parameters, residuals, states
        self._same_shape = len({each.shape for each in parameters}) == 1
        state = {
            key: self._join([each[key] for each in states]) if value.dim() else value
            for key, value in states[0].items()
        }
        parameter, residual, gradient = map(self._join, (parameters, residuals, gradients))
        super().__init__(parameter, residual, state, dict(state), (), gradient)

    def put_back(self) -> None:
        self._split(self.parameter, self._parameters)
        self._split(self.residual, self._residuals)
        for key, value in self.state.items():
            if key not in self.before:  # the optimizer has just made it
                for parameter, state in zip(self._parameters, self._states, strict=True):
                    state[key] = value.new_empty(parameter.shape if value.dim() else ())
            targets = [state[key] for state in self._states]
            if value.dim():
                self._split(value, targets)
            else:
                torch._foreach_copy_(targets, [value] * len(targets))

    def _parts(self, tensors: list[Tensor]) -> list[Tensor]:
        """Tensors that `cat` takes. Making a view costs as much as copying, so only where it is needed."""
        return tensors if self._same_shape else [each.view(-1) for each in tensors]

    def _join(self, tensors: list[Tensor]) -> Tensor:
        return torch.cat(self._parts(tensors))

    def _split(self, whole: Tensor, tensors: list[Tensor]) -> None:
        sizes = [len(whole) // len(tensors)] * len(tensors)
        torch.split_with_sizes_copy(whole, sizes, out=self._parts(tensors))
