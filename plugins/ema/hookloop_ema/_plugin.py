"""The plugin: averaging after each update, and swapping the averages in."""

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from numbers import Real
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hookloop import Event, Run, hookimpl, local_shard

from ._buffers import BufferAverages, wide_copy


@dataclass(kw_only=True)
class Ema:
    """Keeps a moving average of the weights and buffers, which is what is evaluated and exported."""

    name: ClassVar[str] = "ema"

    decay: float = field(default=0.999, metadata={"help": "The share of the average that an update keeps."})
    warmup: bool = field(default=True, metadata={"help": "Keep less during the first updates."})

    def __post_init__(self) -> None:
        if not isinstance(self.decay, Real):
            raise TypeError(f"decay must be a number, not {self.decay!r}")
        if not 0 <= self.decay < 1:
            raise ValueError(f"decay must be at least 0 and less than 1, not {self.decay}")
        if self.warmup not in (True, False):
            raise TypeError(f"warmup must be true or false, not {self.warmup!r}")

    @hookimpl
    def setup(self, run: Run) -> None:
        self._run = run
        self.averages: dict[Tensor, Tensor] = {}  # none yet: another plugin may still cast the weights
        self._buffers = BufferAverages(run.model)
        self._updated = False
        self._decay = self.decay

    @hookimpl(wrapper=True)
    def optimizer_step(self, run: Run, optimizer: Optimizer) -> Generator[None, object, object]:
        result = yield
        decay = min(self.decay, (1 + run.updates) / (10 + run.updates)) if self.warmup else self.decay
        self._updated, self._decay = True, decay
        averages, weights = [], []
        for weight in _parameters(optimizer):
            if (average := self._average(weight)) is None:
                if weight.requires_grad and not is_lazy(weight):
                    self.averages[weight] = wide_copy(weight)
            elif average.dtype == weight.dtype:
                averages.append(average)
                weights.append(weight.detach())
            else:  # one at a time, or there would be a second copy of them all
                average.lerp_(weight.detach().to(average.dtype), 1 - decay)
        if averages:
            torch._foreach_lerp_(averages, weights, 1 - decay)
        return result

    @hookimpl
    def report(self, event: Event) -> None:
        # Not in `optimizer_step`, since the ranks' buffers are equal only once the window has ended.
        if self._updated and event.kind == "step":
            self._buffers.update(self._decay)
            self._updated = False

    @hookimpl
    def eval_ctx(self) -> AbstractContextManager[None] | None:
        return self.averaged() if self.averages else None

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the averages into the model for the block. The trained values wait in host memory."""
        # In place, since CUDA graphs, cuDNN's LSTM and sharding all hold on to a weight's memory.
        swaps = [pair for pair in self.averages.items() if self._average(pair[0]) is not None]
        swaps += self._buffers.replacements()
        held = [local_shard(tensor.detach())[0] for tensor, _ in swaps]
        trained = [each.to("cpu", copy=True) for each in held]
        try:
            for tensor, average in swaps:
                tensor.detach().copy_(average)
            yield
        finally:
            for each, value in zip(held, trained, strict=True):
                each.copy_(value)

    def _average(self, weight: Tensor) -> Tensor | None:
        """The weight's average, or None if it has none or training has resized the weight since."""
        average = self.averages.get(weight)
        return average if average is not None and average.shape == weight.shape else None

    @property
    def weights(self) -> dict[str, Tensor]:
        """The parameters by name. Those outside the model, such as a loss's temperature, are numbered."""
        named: dict[str, Tensor] = dict(self._run.model.named_parameters())
        inside = set(named.values())
        outside = [w for optimizer in self._run.optimizers for w in _parameters(optimizer) if w not in inside]
        return named | {f"(outside the model) {number}": weight for number, weight in enumerate(outside)}

    def state_dict(self) -> dict[str, Tensor]:
        averages = {name: self._average(weight) for name, weight in self.weights.items()}
        weights = {name: average for name, average in averages.items() if average is not None}
        return weights | self._buffers.state_dict()

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.averages = {
            weight: _placed(state[name], weight) for name, weight in self.weights.items() if name in state
        }
        self._buffers.load_state_dict(state)


def _placed(average: Tensor, weight: Tensor) -> Tensor:
    """A copy of a saved average on the weight's device, sharded as the weight is."""
    if is_lazy(weight) or average.shape != weight.shape:  # the engine is yet to give the weight its shape
        return average.to(weight.device, copy=True)
    return torch.empty_like(weight, dtype=average.dtype).copy_(average)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
