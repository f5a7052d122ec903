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

from hookloop import Run, hookimpl, local_shard


@dataclass(kw_only=True)
class Ema:
    """Keeps a moving average of the weights, which is what is evaluated and exported."""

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

    @hookimpl(wrapper=True)
    def optimizer_step(self, run: Run, optimizer: Optimizer) -> Generator[None, object, object]:
        result = yield
        decay = min(self.decay, (1 + run.updates) / (10 + run.updates)) if self.warmup else self.decay
        averages, weights = [], []
        for weight in _parameters(optimizer):
            if (average := self._average(weight)) is None:
                if weight.requires_grad and not is_lazy(weight):
                    # At least float32: in bfloat16 a thousandth of a difference would be rounded away.
                    dtype = torch.promote_types(weight.dtype, torch.float32)
                    self.averages[weight] = weight.detach().to(dtype, copy=True)
            elif average.dtype == weight.dtype:
                averages.append(average)
                weights.append(weight.detach())
            else:  # one at a time, or there would be a second copy of them all
                average.lerp_(weight.detach().to(average.dtype), 1 - decay)
        if averages:
            torch._foreach_lerp_(averages, weights, 1 - decay)
        return result

    @hookimpl
    def eval_ctx(self) -> AbstractContextManager[None] | None:
        return self.averaged() if self.averages else None

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within this, the model has the averages. The trained weights wait in the host's memory."""
        # In place, since CUDA graphs, cuDNN's LSTM and sharding all hold on to a weight's memory.
        swapped = [weight for weight in self.averages if self._average(weight) is not None]
        held = [local_shard(weight.detach())[0] for weight in swapped]
        trained = [each.to("cpu", copy=True) for each in held]
        try:
            for weight in swapped:
                weight.detach().copy_(self.averages[weight])
            yield
        finally:
            for each, value in zip(held, trained, strict=True):
                each.copy_(value)

    def _average(self, weight: Tensor) -> Tensor | None:
        """A weight that training has resized starts anew."""
        average = self.averages.get(weight)
        return average if average is not None and average.shape == weight.shape else None

    @property
    def weights(self) -> dict[str, Tensor]:
        """By name. Those that are trained outside the model, such as a loss's temperature, are numbered."""
        named: dict[str, Tensor] = dict(self._run.model.named_parameters())
        inside = set(named.values())
        outside = [w for optimizer in self._run.optimizers for w in _parameters(optimizer) if w not in inside]
        return named | {f"(outside the model) {number}": weight for number, weight in enumerate(outside)}

    def state_dict(self) -> dict[str, Tensor]:
        averages = {name: self._average(weight) for name, weight in self.weights.items()}
        return {name: average for name, average in averages.items() if average is not None}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.averages = {
            weight: _placed(state[name], weight) for name, weight in self.weights.items() if name in state
        }


def _placed(average: Tensor, weight: Tensor) -> Tensor:
    """Where the weight is, and in shards if that is."""
    if is_lazy(weight) or average.shape != weight.shape:  # the engine is yet to give the weight its shape
        return average.to(weight.device, copy=True)
    return torch.empty_like(weight, dtype=average.dtype).copy_(average)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
