"""How often the loop waits for the device."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from hookloop import Engine, Mean, Recipe
from hookloop_amp import Amp
from hookloop_gradclip import GradClip
from hookloop_progress import Progress
from kit import Events, network, points

READS = {
    "item",
    "tolist",
    "numpy",
    "cpu",
    "equal",
    "nonzero",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
}


class Reads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in READS
        return func(*args, **kwargs or {})


def step(model, batch):
    logits, count = model(batch[0]), (batch[1] >= 0).sum()
    loss = nn.functional.cross_entropy(logits, batch[1], reduction="sum")
    return {"loss": Mean(loss, count), "error": Mean((logits.argmax(1) != batch[1]).sum(), count)}


def reads_per_update(plugins, accumulate, on_nonfinite, run_dir=None):
    """The difference between a long run and a short one, which leaves out what an epoch's end reads."""
    counts = []
    for updates in 2, 4, 8:  # the first pays for what torch imports late
        model = network(batch_norm=True)
        recipe = Recipe(
            model=model,
            step=step,
            optimizer=torch.optim.SGD(model.parameters(), 0.1),
            train_data=list(DataLoader(points(4 * updates * accumulate), 4)),
            accumulate=accumulate,
            on_nonfinite=on_nonfinite,
        )
        engine = Engine(recipe, plugins=plugins(), device="cpu", run_dir=run_dir and run_dir / str(updates))
        with Reads() as reads:
            engine.train()
        assert engine.run.updates == updates
        counts.append(reads.count)
    return (counts[2] - counts[1]) / 4


def usual():
    return [GradClip(noise=0.01, value=1, norm=0.1), Progress(interval=1000)]


def scaled():
    return [Amp(dtype="float32", scaler=True), *usual()]


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize(
    ("plugins", "on_nonfinite", "expected"),
    [
        (list, "skip", 1),
        (usual, "stop", 1),
        (scaled, "skip", 1),
        (scaled, "ignore", 1),
        (list, "ignore", 0),
        (usual, "ignore", 0),
        (lambda: ["amp", "bf16"], "ignore", 0),
    ],
)
def test_reads_per_update(plugins, on_nonfinite, expected, accumulate):
    assert reads_per_update(plugins, accumulate, on_nonfinite) == expected


@pytest.mark.parametrize(("on_nonfinite", "expected"), [("skip", 1), ("ignore", 0)])
def test_lines_of_metrics_share_a_read(tmp_path, monkeypatch, on_nonfinite, expected):
    monkeypatch.setattr("hookloop._persistence.metrics_file._SECONDS", 1000)
    assert reads_per_update(usual, 2, on_nonfinite, tmp_path) == expected


def test_an_event_reads_only_when_asked():
    events = Events()
    assert reads_per_update(lambda: [events], 1, "ignore") == 0
    with Reads() as reads:
        assert events.windows[0].metrics["loss"] > 0 and events.windows[0].metrics["error"] <= 1
    assert reads.count == 1


def test_evaluation_reads_once():
    engine = Engine(Recipe(model=network(), step=step), device="cpu")
    batches = list(DataLoader(points(), 2))
    with Reads() as reads:
        engine.evaluate(batches)
    assert reads.count == 1
