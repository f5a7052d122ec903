"""The demo: a small character model of the Python documentation that ships with Python.

It is an ordinary recipe, so a copy of this file is a good start for one's own.
"""

import math
import zlib
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hookloop import EngineError, Mean, Recipe
from hookloop.data import Batches

Item = dict[str, Any]


class Block(nn.Module):
    """A residual convolution that sees only the past."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.convolution = nn.Conv1d(width, width, 3, dilation=dilation)
        self.reach = 2 * dilation

    def forward(self, x: Tensor) -> Tensor:
        past = functional.pad(self.norm(x).transpose(1, 2), (self.reach, 0))
        return x + functional.gelu(self.convolution(past)).transpose(1, 2)


def pieces() -> tuple[list[Item], list[Item], int]:
    """Training and held-out pieces of at most 256 characters, and the size of their alphabet."""
    # A fifth of the paragraphs are repeats, which would otherwise land on both sides of the split.
    paragraphs = {
        " ".join(paragraph.split()): f"{topic}/{number}"
        for topic, text in sorted(topics.items())
        for number, paragraph in enumerate(text.split("\n\n"))
    }
    alphabet = {char: code for code, char in enumerate(sorted(set("".join(paragraphs))), 1)}  # 0 pads
    train: list[Item] = []
    dev: list[Item] = []
    for paragraph, tag in paragraphs.items():
        side = dev if zlib.crc32(paragraph.encode()) % 10 == 0 else train
        for start in range(0, len(paragraph), 256):
            codes = np.array([alphabet[char] for char in paragraph[start : start + 256]], np.int64)
            side.append({"text": codes, "seq_tag": f"{tag}/{start}"})
    return train, dev, len(alphabet) + 1


def surprise(model: nn.Module, text: Tensor) -> Tensor:
    """Nats for each character, given those before it; 0 in the padding."""
    logits = model(functional.pad(text[:, :-1], (1, 0)))
    nats = functional.cross_entropy(
        logits.flatten(0, 1).float(), text.flatten(), ignore_index=0, reduction="none"
    )
    return nats.view_as(text)


def step(model: nn.Module, batch: Item) -> dict[str, Mean]:
    nats, characters = surprise(model, batch["text"]).sum(), batch["text_len"].sum()
    return {"loss": Mean(nats, characters), "bits": Mean(nats.detach() / math.log(2), characters)}


def forward(model: nn.Module, batch: Item) -> dict[str, Tensor]:
    return {"nats": surprise(model, batch["text"]), "nats_len": batch["text_len"]}


def recipe(
    epochs: int = 1, lr: float = 0.01, width: int = 64, max_frames: int = 2000, accumulate: int = 1
) -> Recipe:
    if min(epochs, width, accumulate) < 1 or not 0 <= lr < math.inf:
        raise EngineError(
            "the demo needs epochs, width and accumulate of 1 or more, and a finite lr of 0 or more"
        )
    train, dev, symbols = pieces()
    train_data = Batches(train, max_frames=max_frames, order="laplace", seed=torch.initial_seed())
    total = epochs * math.ceil(len(train_data) / accumulate)

    def schedule(learning_rate: float, updates: int) -> float:
        return learning_rate * float(np.interp(updates / total, [0, 0.1, 1], [0.01, 1, 0.01]))

    blocks = [Block(width, dilation) for dilation in (1, 2, 4)]
    return Recipe(
        model=nn.Sequential(
            nn.Embedding(symbols, width), *blocks, nn.LayerNorm(width), nn.Linear(width, symbols)
        ),
        step=step,
        forward=forward,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=lr),
        schedule=schedule,
        train_data=train_data,
        eval_data=Batches(dev, max_frames=max_frames, order="sorted"),
        epochs=epochs,
        accumulate=accumulate,
    )
