"""Many parameters and few tokens, so that the update is most of the time."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from hookloop import Recipe

from ._compare import compare
from ._contenders import everyone, hand_tuned, ours, ours_unchecked
from ._work import Stopwatch, Work

SYMBOLS, TOKENS = 64, 16


def step(model: nn.Module, batch: Any) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0])[0], batch[1])


def work(device: torch.device, steps: int, width: int) -> Work:
    def recipe() -> Recipe:
        layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(4)]
        batches = [
            (torch.randint(SYMBOLS, (1, TOKENS)), torch.randint(SYMBOLS, (TOKENS,))) for _ in range(16)
        ]
        return Recipe(
            model=nn.Sequential(nn.Embedding(SYMBOLS, width), *layers, nn.Linear(width, SYMBOLS)),
            step=step,
            train_data=Stopwatch(batches, steps, device),
        )

    return Work(recipe, device, noise=0.001, value=0.05, norm=1.0)


def main(device: torch.device, rounds: int = 9, steps: int = 20, width: int = 256) -> None:
    noisy = work(device, steps, width)
    size = sum(parameter.numel() for parameter in noisy.recipe().model.parameters())
    title = f"A transformer of {size / 1e6:.1f} million parameters, AdamW, value and norm clipping"
    tuned = {"hand-tuned": hand_tuned, "hookloop": ours, "hookloop, no check": ours_unchecked}
    compare(f"{title}, with noise", noisy, tuned, rounds)
    compare(f"{title}, without noise", dataclasses.replace(noisy, noise=0.0), tuned, rounds)
    # Few steps, because they are slow.
    compare(
        f"{title}, with noise, each side's defaults",
        work(device, max(1, steps // 5), width),
        everyone(),
        rounds,
    )
