"""What cmudict.py and speech.py share: a stack of convolutions, CTC's loss and decoding, and the recipe."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hookloop import Mean, PiecewiseLinear, Recipe
from hookloop.data import Batches
from hookloop_gradclip import GradClip

BLANK = 0


def within(lengths: Tensor, size: int) -> Tensor:
    """(batch, size): true for the frames that are not padding."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


class Convolutions(nn.Module):
    """Four pre-norm residual blocks over (batch, time, width)."""

    def __init__(self, width: int, kernel: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(4))
        self.convolutions = nn.ModuleList(nn.Conv1d(width, width, kernel, padding="same") for _ in range(4))
        self.dropout = nn.Dropout(dropout)
        self.last_norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        # With the padding zeroed, a sequence's result does not depend on what it is batched with.
        mask = within(lengths, x.shape[1])[..., None]
        for norm, convolution in zip(self.norms, self.convolutions, strict=True):
            x = x + self.dropout(functional.gelu(convolution((norm(x) * mask).mT))).mT
        normed: Tensor = self.last_norm(x)
        return normed


def decode(logits: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Each frame's best label, without repeats and blanks: padded labels, and their lengths."""
    best = logits.argmax(-1)
    keep = (best != BLANK) & (best != functional.pad(best, (1, -1))) & within(lengths, best.shape[1])
    return best.gather(1, (~keep).argsort(dim=1, stable=True)), keep.sum(1)


def edit_distance(found: list[int], wanted: list[int]) -> int:
    row = list(range(len(wanted) + 1))
    for done, label in enumerate(found, 1):
        above, row = row, [done]
        for place, target in enumerate(wanted):
            row.append(min(above[place] + (label != target), above[place + 1] + 1, row[place] + 1))
    return row[-1]


def scores(logits: Tensor, lengths: Tensor, labels: Tensor, counts: Tensor, error: bool) -> dict[str, Mean]:
    """The loss per label, and on request the label error rate."""
    log_probs = logits.float().log_softmax(-1).transpose(0, 1)
    # A sum with its count, so that a batch weighs by its labels: in the epoch's mean and over ranks.
    result = {
        "loss": Mean(functional.ctc_loss(log_probs, labels, lengths, counts, reduction="sum"), counts.sum())
    }
    if error:
        rows = zip(*(each.tolist() for each in (*decode(logits, lengths), labels, counts)), strict=True)
        result["error"] = Mean(sum(edit_distance(a[:n], b[:m]) for a, n, b, m in rows), counts.sum())
    return result


def make_recipe(
    model: nn.Module,
    step: Callable[..., Any],
    forward: Callable[..., Any],
    train: Batches,
    dev: Batches,
    epochs: int,
    lr: float,
) -> Recipe:
    return Recipe(
        model=model,
        step=step,
        forward=forward,
        train_data=train,
        eval_data=dev,
        epochs=epochs,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr, weight_decay=0.01, fused=True),
        # Up for a tenth of the run, then down. It goes by epochs, so nobody has to count the batches.
        schedule=PiecewiseLinear({0: 0.01, epochs / 10: 1.0, epochs: 0.01}),
        plugins=["progress", GradClip(norm=5.0)],
    )
