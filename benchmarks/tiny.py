"""A model so small that the loop is most of the time."""

from typing import Any

import torch
from torch import Tensor, nn

from hookloop import Recipe

from ._compare import compare
from ._contenders import everyone, ours_bare
from ._work import Stopwatch, Work


def step(model: nn.Module, batch: Any) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def work(device: torch.device, steps: int, norm: float = 1.0) -> Work:
    def recipe() -> Recipe:
        batches = [(torch.randn(8, 32), torch.randint(10, (8,))) for _ in range(64)]
        return Recipe(
            model=nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10)),
            step=step,
            optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.01),
            train_data=Stopwatch(batches, steps, device),
        )

    return Work(recipe, device, norm=norm)


def main(device: torch.device, rounds: int = 35, steps: int = 500) -> None:
    for name, norm in ("norm clipping at 1", 1.0), ("no clipping", 0.0):
        title = f"A perceptron of width 32, batches of 8, SGD, {name}; {steps} steps"
        compare(title, work(device, steps, norm), everyone() | {"hookloop, bare": ours_bare}, rounds)
