"""No number that a step gives is dropped or mistaken for another."""

import json

import numpy as np
import pytest
import torch

from hookloop import Engine, Mean, Recipe
from kit import Events, Slope, descent


@pytest.mark.parametrize(
    "value", [torch.tensor([0.5]), torch.tensor([[0.5]]), np.array([0.5]), np.array(0.5)]
)
def test_a_metric_with_one_element_is_reported(value):
    engine = descent([1], step=lambda model, x: {"loss": model(x), "share": value, "logits": torch.ones(2)})
    assert engine.train() == [{"epoch": 1, "train/loss": 0, "train/share": 0.5}]


def test_a_metric_object_is_named_once(caplog):
    class F1:
        def compute(self): ...

    descent([1, 1], step=lambda model, x: {"loss": model(x), "f1": F1()}).train()
    assert ["'f1'" in message and "score" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("name", ["skipped", "step", "epoch", "kind", "lr", "complete"])
def test_a_metric_with_one_of_our_names_stands_beside_ours(name, tmp_path):
    def lines(folder, **extra):
        descent([1, 1], ["progress"], step=lambda m, x: {"loss": m(x), **extra}, run_dir=folder).train()
        found = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        return [{k: v for k, v in line.items() if k != "remaining"} for line in found]

    ours = lines(tmp_path / "plain")
    assert lines(tmp_path / "named", **{name: 77.0}) == [line | {f"train/{name}": 77} for line in ours]


def over_nothing(model, x):
    real = x > 0
    return Mean((model(x * real) / real.sum()) * real.sum(), real.sum())


def engine_with_empty_batches(device):
    data = [torch.tensor([value]) for value in (2.0, -1.0, -1.0, 4.0, -1.0, -1.0)]
    recipe = Recipe(
        model=Slope(),
        step=over_nothing,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 1.0),
        train_data=data,
        accumulate=2,
    )
    return Engine(recipe, plugins=[Events()], device=device)


def test_a_tensor_count_of_0_leaves_its_batch_out_as_an_int_does():
    (engine := engine_with_empty_batches("cpu")).train()
    assert (engine.run.model.weight.item(), engine.run.updates, engine.run.skipped) == (-6, 2, 0)


def test_on_a_device_counts_are_read_once_one_has_spoiled_a_window(accelerator):
    (engine := engine_with_empty_batches(accelerator)).train()
    assert (engine.run.model.weight.item(), engine.run.updates, engine.run.skipped) == (-4, 1, 1)
