"""A bare scalar is the mean over its batch's examples."""

import random
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from hookloop import Engine, Mean, Recipe, hookimpl
from kit import Interrupt, Slope, assert_same_weights, cross_entropy, network, points

Pair = namedtuple("Pair", "x y")


def mean_of(batches, pick):
    engine = Engine(Recipe(model=Slope(), step=lambda model, batch: pick(batch).mean()), device="cpu")
    return engine.evaluate(batches)["loss"]


@pytest.mark.parametrize(
    ("wrap", "pick"),
    [
        (lambda x: x, lambda batch: batch),
        (lambda x: x.numpy(), lambda batch: batch),
        (lambda x: (["text"] * len(x), x), lambda batch: batch[1]),
        (lambda x: Pair(x, torch.ones(len(x), 7)), lambda batch: batch.x),
        (lambda x: {"scale": torch.tensor(2), "in": {(1, 2): x}}, lambda batch: batch["in"][1, 2]),
    ],
)
def test_the_mean_of_a_set_does_not_depend_on_the_batch_size(wrap, pick):
    data = torch.tensor([0.0, 0, 0, 0, 10])
    assert [mean_of([wrap(x) for x in data.split(size)], pick) for size in (1, 2, 4, 5)] == [2] * 4


def test_the_first_batch_decides_whether_tensors_share_an_axis_and_which_one_tells():
    def batch(rows, others, value):
        return torch.full([rows], value), torch.ones(others)

    assert mean_of([batch(3, 5, 0.0), batch(9, 9, 4.0)], lambda each: each[0]) == 2
    assert mean_of([batch(3, 3, 0.0), batch(1, 9, 4.0)], lambda each: each[0]) == 1


def test_the_count_is_taken_after_pre_step_and_before_the_step():
    class Collate:
        name = "collate"

        @hookimpl
        def pre_step(self, step):
            step.batch = {"x": torch.tensor(step.batch)}

    recipe = Recipe(
        model=Slope(), step=lambda model, batch: {"loss": batch.pop("x").mean(), "one": np.float32(1)}
    )
    assert Engine(recipe, plugins=[Collate()]).evaluate([[0.0] * 4, [10.0]]) == {"loss": 2, "one": 1}


def test_a_count_of_one_makes_batches_weigh_alike_and_a_mean_mixes_with_a_bare_scalar():
    batches = torch.tensor([0.0, 0, 0, 0, 10]).split(4)

    def step(model, x):
        return {"loss": Mean(x.mean(), 1), "mixed": x.mean() if len(x) == 4 else Mean(x.sum(), len(x))}

    assert Engine(Recipe(model=Slope(), step=step)).evaluate(batches) == {"loss": 5, "mixed": 2}


@pytest.mark.parametrize("seed", range(8))
def test_a_window_of_unequal_batches_is_one_large_batch(seed):
    draw, (inputs, labels) = random.Random(seed), points(40).tensors
    sizes = [draw.randint(1, 9) for _ in range(draw.randint(2, 4))]
    whole = inputs[: sum(sizes)].double(), labels[: sum(sizes)]
    results = []
    for data in [whole], list(zip(*(each.split(sizes) for each in whole), strict=True)):
        model = network(dropout=0).double()
        fields = {"optimizer": torch.optim.SGD(model.parameters(), 1), "accumulate": len(data)}
        (record,) = Engine(Recipe(model=model, step=cross_entropy, train_data=data, **fields)).train()
        results.append((model.state_dict(), record))
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize(("size", "window"), [(7, 1), (3, 2), (5, 4)])
def test_equal_batches_keep_the_bits_of_a_hand_written_loop(size, window):
    data, by_hand = list(DataLoader(points(2 * size * window), size)), network(dropout=0)
    optimizer = torch.optim.SGD(by_hand.parameters(), 0.1)
    for first in 0, window:
        optimizer.zero_grad()
        for batch in data[first : first + window]:
            (cross_entropy(by_hand, batch) / window).backward()
        optimizer.step()
    model = network(dropout=0)
    fields = {"optimizer": torch.optim.SGD(model.parameters(), 0.1), "accumulate": window}
    Engine(Recipe(model=model, step=cross_entropy, train_data=data, **fields), device="cpu").train()
    assert_same_weights(model, by_hand)


def test_a_resume_keeps_what_the_first_batch_decided(tmp_path):
    data = [(torch.zeros(3), torch.ones(5)), (torch.full([9], 4.0), torch.ones(9))]
    for plugins in [Interrupt(1)], []:
        recipe = Recipe(model=Slope(), step=lambda m, b: m(0.0) + b[0].mean(), train_data=data)
        history = Engine(recipe, plugins=plugins, run_dir=tmp_path).train()
    assert history[0]["train/loss"] == 2


def test_a_part_that_nothing_trains_stays_in_eval_mode_and_a_frozen_layer_further_in_does_not():
    student = nn.Sequential(network().requires_grad_(False), nn.Linear(4, 4))
    parts = nn.ModuleDict(
        {"student": student, "teacher": network().requires_grad_(False), "other": network()}
    )
    model = nn.ModuleDict({"parts": parts}).eval()
    fields = {"optimizer": torch.optim.SGD(student.parameters()), "train_data": [torch.ones(1, 5)]}
    Engine(Recipe(model=model, step=lambda _, x: student(x).sum(), **fields)).train()
    assert all(each.training for each in student.modules())
    assert not any(each.training for part in (parts.teacher, parts.other) for each in part.modules())
