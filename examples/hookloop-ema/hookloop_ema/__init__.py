"""A hookloop plugin that evaluates with a moving average of the weights."""

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import ClassVar

import torch

from hookloop import Run, Step, hookimpl


@dataclass(kw_only=True)
class Ema:
    """Uses a moving average of the weights in evaluation and forward."""

    name: ClassVar[str] = "ema"

    decay: float = field(default=0.999, metadata={"help": "The share of the average that an update keeps."})
    warmup: bool = field(default=True, metadata={"help": "Keep less during the first updates."})

    def __post_init__(self) -> None:
        if not 0 <= self.decay < 1:
            raise ValueError(f"decay must be at least 0 and less than 1, not {self.decay}")

    @hookimpl
    def setup(self, run: Run) -> None:
        self.weights: dict[str, torch.Tensor] = dict(run.model.named_parameters())
        self.averages: dict[torch.Tensor, torch.Tensor] = {}

    @hookimpl(wrapper=True)
    def optimizer_step(self, run: Run, optimizer: torch.optim.Optimizer) -> Generator[None, object, object]:
        result = yield
        decay = min(self.decay, (1 + run.updates) / (10 + run.updates)) if self.warmup else self.decay
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if weight in self.averages:
                    average = self.averages[weight]
                    average.lerp_(weight.detach().to(average.dtype), 1 - decay)
                elif weight.requires_grad:
                    # At least float32: in bfloat16 a thousandth of a difference would be rounded away.
                    dtype = torch.promote_types(weight.dtype, torch.float32)
                    self.averages[weight] = weight.detach().to(dtype, copy=True)
        return result

    @hookimpl
    def run_ctx(self, step: Step) -> AbstractContextManager[None] | None:
        return None if step.mode == "train" else self.averaged()

    @contextmanager
    def averaged(self) -> Iterator[None]:
        trained = {weight: weight.data for weight in self.averages}
        try:
            for weight, average in self.averages.items():
                weight.data = average.to(weight.dtype)
            yield
        finally:
            for weight, data in trained.items():
                weight.data = data

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {
            name: self.averages[weight] for name, weight in self.weights.items() if weight in self.averages
        }

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self.averages = {}
        for name, average in state.items():
            weight = self.weights[name]
            self.averages[weight] = average.to(weight.device, copy=True)
