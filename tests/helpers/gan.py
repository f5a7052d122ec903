"""A small GAN whose batches say which turns to take, and the hand-written loop that it has to equal."""

import math
import random

import torch
from torch import nn
from torch.nn.functional import softplus

from hookloop import Mean, Recipe


def build(dropout=0.2):
    torch.manual_seed(0)
    generator = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
    critic = nn.Sequential(nn.Linear(2, 8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 1))
    return nn.ModuleDict({"g": generator, "d": critic})


def adams(model):
    return {name: torch.optim.AdamW(model[name].parameters(), 0.01, weight_decay=0.1) for name in "dg"}


def decay(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def step(model, batch):
    """Each turn leaves gradients on the other network too."""
    for name, factor in batch["turns"]:
        real, fake = model.d(batch["real"]), model.d(model.g(batch["noise"]))
        losses = softplus(-real) + softplus(fake) if name == "d" else softplus(-fake)
        yield name, None if factor is None else Mean(losses.sum() * factor, len(losses))


def windows(seed, count, size):
    """Lists of `size` batches that agree on their turns. Some sit a turn out, and some spoil it."""
    draw, noise = random.Random(seed), torch.Generator().manual_seed(seed)

    def batch(names):
        rows = draw.randint(1, 5)
        return {
            "turns": [(name, draw.choices([1.0, None, math.nan], [10, 2, 1 / size])[0]) for name in names],
            "real": torch.randn(rows, 2, generator=noise),
            "noise": torch.randn(rows, 3, generator=noise),
        }

    orders = [draw.choices("dg", k=draw.randint(1, 4)) for _ in range(count)]
    return [[batch(names) for _ in range(size)] for names in orders]


def recipe(model, data, accumulate):
    return Recipe(
        model=model, step=step, optimizer=adams, lr_scheduler=decay, train_data=data, accumulate=accumulate
    )


def by_hand(model, all_windows, limit=None):
    """Returns the numbers of updates and of skipped turns."""
    optimizers = adams(model)
    schedulers = {name: decay(optimizer) for name, optimizer in optimizers.items()}
    updates = skipped = 0
    for window in all_windows:
        steps, applied = [step(model, batch) for batch in window], False
        for name, _ in window[0]["turns"]:
            model.zero_grad()
            count, total = 0, 0.0
            for each in steps:
                if mean := next(each)[1]:
                    (mean.total / mean.count if len(window) == 1 else mean.total).backward()
                    count, total = count + mean.count, total + mean.total.item()
            skipped += math.isnan(total)
            if count and not math.isnan(total):
                for parameter in model[name].parameters():
                    parameter.grad /= 1 if len(window) == 1 else count
                if limit:
                    nn.utils.clip_grad_value_(model[name].parameters(), limit)
                optimizers[name].step()
                schedulers[name].step()
                applied = True
        updates += applied
    return updates, skipped
