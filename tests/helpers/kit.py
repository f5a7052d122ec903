"""Small models, data and plugins that the tests share."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from hookloop import Engine, Recipe, hookimpl


class Slope(nn.Module):
    """A linear loss, whose gradient is the batch itself."""

    def __init__(self, size=1, start=0.0):
        super().__init__()
        self.weight = nn.Parameter(torch.full([size], float(start)))

    def forward(self, gradient):
        return torch.sum(self.weight * gradient)


def apply(model, batch):
    return model(batch)


def descent(gradients, plugins=(), *, start=0.0, rate=1.0, run_dir=None, **fields):
    """An engine that takes SGD steps along the given gradients."""
    batches = [torch.atleast_1d(torch.as_tensor(each, dtype=torch.float32)) for each in gradients]
    model = Slope(batches[0].numel(), start)
    defaults = {"step": apply, "train_data": batches, "optimizer": torch.optim.SGD(model.parameters(), rate)}
    return Engine(Recipe(model=model, **defaults | fields), plugins=plugins, device="cpu", run_dir=run_dir)


def descend(*args, **options):
    """The weights that `descent` ends with, as a list."""
    engine = descent(*args, **options)
    engine.train()
    return engine.run.model.weight.float().tolist()


def network(dropout=0.25, batch_norm=False):
    """The same small classifier each time. It also resets torch's random stream."""
    torch.manual_seed(7)
    norm = nn.BatchNorm1d(12) if batch_norm else nn.Identity()
    return nn.Sequential(nn.Linear(5, 12), norm, nn.Tanh(), nn.Dropout(dropout), nn.Linear(12, 4))


def points(count=24):
    inputs = torch.randn(count, 5, generator=torch.Generator().manual_seed(3))
    return TensorDataset(inputs, inputs[:, :4].argmax(1))


def cross_entropy(model, batch):
    inputs, labels = batch
    return nn.functional.cross_entropy(model(inputs), labels)


def assert_same_weights(found, expected):
    """Bit for bit. Each side is a model or a state dict."""
    states = [dict(each.state_dict() if isinstance(each, nn.Module) else each) for each in (found, expected)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


class Events:
    """Keeps every event."""

    name = "events"

    def __init__(self):
        self.all = []

    @hookimpl
    def report(self, event):
        self.all.append(event)

    @property
    def windows(self):
        return [event for event in self.all if (event.kind, event.mode) == ("step", "train")]

    def values(self, key):
        return [event.metrics[key] for event in self.windows]


class Interrupt(Events):
    """Asks for a stop once it has seen so many windows."""

    name = "interrupt"

    def __init__(self, after):
        super().__init__()
        self.after = after

    @hookimpl(specname="report", trylast=True)
    def stop(self, run, event):
        if len(self.windows) == self.after and event is self.windows[-1]:
            run.request_stop()
