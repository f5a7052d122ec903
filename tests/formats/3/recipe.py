"""The recipe of the run directories beside it, which are stopped in their second epoch."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from hookloop import Mean, Recipe, hookimpl
from hookloop.data import Batches


class Stop:
    name = "stop"

    @hookimpl
    def report(self, run, event):
        if event.kind == "step" and run.global_train_step == 7:
            run.request_stop()


def step(model, batch):
    x = batch["x"].flatten(0, 1)
    return {"loss": Mean((model(x) - x).square().sum(), len(x)), "level": Mean(x.float().sum(), x.numel())}


def recipe(batches: bool = True):
    items = [{"x": torch.tensor([[n / 8, 1.0], [0.0, n % 3]])} for n in range(10)]
    return Recipe(
        model=nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout(0.2), nn.Linear(3, 2)),
        step=step,
        train_data=Batches(items, max_seqs=2, order="random") if batches else DataLoader(items, 2, True),
        eval_data=Batches(items[:3], max_seqs=2),
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        epochs=2,
        plugins=[Stop()],
    )
