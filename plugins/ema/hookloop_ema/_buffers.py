"""Moving averages of a model's buffers, such as BatchNorm's running statistics."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


class BufferAverages:
    """Averages the floating-point buffers that the model saves. They go by name, as modules replace them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._averages: dict[str, Tensor] = {}
        self._is_saved: dict[str, bool] = {}

    def _buffers(self) -> dict[str, Tensor]:
        buffers = {
            name: buffer
            for name, buffer in self._model.named_buffers()
            if type(buffer) is Tensor and buffer.is_floating_point() and buffer.layout == torch.strided
        }
        if not buffers.keys() <= self._is_saved.keys():  # a buffer that is not saved is a cache
            saved = self._model.state_dict().keys()
            self._is_saved = {name: name in saved for name in buffers}
        return {name: buffer.detach() for name, buffer in buffers.items() if self._is_saved[name]}

    def _pairs(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Each buffer that has an average of its present shape, with that average."""
        return {
            name: (buffer, self._averages[name])
            for name, buffer in self._buffers().items()
            if name in self._averages and self._averages[name].shape == buffer.shape
        }

    def update(self, decay: float) -> None:
        averages, values = [], []
        for name, buffer in self._buffers().items():
            if (average := self._averages.get(name)) is None or average.shape != buffer.shape:
                self._averages[name] = wide_copy(buffer)
            else:
                averages.append(average)
                values.append(buffer.to(average.dtype))
        if averages:
            torch._foreach_lerp_(averages, values, 1 - decay)

    def replacements(self) -> list[tuple[Tensor, Tensor]]:
        """Each buffer, and its value for evaluation. Constant entries keep their bits, infinite ones too."""
        return [
            (buffer, torch.where(average.isfinite() & (average != buffer), average, buffer))
            for buffer, average in self._pairs().values()
        ]

    def state_dict(self) -> dict[str, Tensor]:
        """The averages that differ from their buffers."""
        return {
            name: average
            for name, (buffer, average) in self._pairs().items()
            if ((average != buffer) & buffer.isfinite()).any()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """The model has been loaded before, so an average that `state` lacks starts from its buffer."""
        self._averages = {
            name: wide_copy(state.get(name, buffer)).to(buffer.device)
            for name, buffer in (self._buffers() if state else {}).items()
        }


def wide_copy(tensor: Tensor) -> Tensor:
    """A copy in at least float32. In bfloat16, a thousandth of a difference would be rounded away."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
