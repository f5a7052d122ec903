"""A hookloop plugin that adds Lookahead (Zhang et al., 2019) to any optimizer."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar

import torch

from hookloop import Run, hookimpl


@dataclass(kw_only=True)
class Lookahead:
    """Every few updates, moves slow weights towards the trained ones, and goes on from there."""

    name: ClassVar[str] = "lookahead"

    every: int = field(default=5, metadata={"help": "Updates between two moves of the slow weights."})
    alpha: float = field(default=0.5, metadata={"help": "The share of the way that they move."})

    def __post_init__(self) -> None:
        if self.every < 1:
            raise ValueError(f"every must be at least 1, not {self.every}")
        if not 0 < self.alpha <= 1:
            raise ValueError(f"alpha must be more than 0 and at most 1, not {self.alpha}")

    @hookimpl
    def setup(self, run: Run) -> None:
        self.weights: dict[str, torch.Tensor] = dict(run.model.named_parameters())
        self.slow: dict[torch.Tensor, torch.Tensor] = {}

    @hookimpl(wrapper=True)
    def optimizer_step(self, run: Run, optimizer: torch.optim.Optimizer) -> Generator[None, object, object]:
        weights = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
        self.slow |= {weight: weight.detach().clone() for weight in weights if weight not in self.slow}
        result = yield
        if (run.updates + 1) % self.every == 0:
            for weight in weights:
                weight.detach().copy_(self.slow[weight].lerp_(weight.detach(), self.alpha))
        return result

    @hookimpl
    @contextmanager
    def eval_ctx(self) -> Iterator[None]:
        fast = {weight: weight.detach().clone() for weight in self.slow}
        try:
            for weight, value in self.slow.items():
                weight.detach().copy_(value)
            yield
        finally:
            for weight, value in fast.items():
                weight.detach().copy_(value)

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {name: self.slow[weight] for name, weight in self.weights.items() if weight in self.slow}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self.slow = {}
        for name, value in state.items():
            weight = self.weights[name]
            self.slow[weight] = value.to(weight, copy=True)
