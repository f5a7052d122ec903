"""Batches weigh by their counts, however they are cut."""

import random

import pytest
import torch
from pytest import approx
from torch import nn

from hookloop import Engine, Mean, Recipe, Stage, hookimpl
from kit import Events, assert_same_weights, descend, descent, network, points


def summed(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum")


def random_split(seed):
    generator = random.Random(seed)
    cuts = sorted(generator.choices(range(41), k=generator.randrange(7)))  # empty batches too
    return [points(40)[start:end] for start, end in zip([0, *cuts], [*cuts, 40], strict=True)]


@pytest.mark.parametrize("as_count", [int, float, torch.tensor])
@pytest.mark.parametrize("seed", range(12))
def test_any_split_gives_the_gradient_of_the_whole(seed, as_count):
    batches, model, events = random_split(seed), network(dropout=0), Events()
    recipe = Recipe(
        model=model,
        step=lambda model, batch: Mean(summed(model, batch), as_count(len(batch[0]))),
        optimizer=torch.optim.SGD(model.parameters(), 1),
        train_data=batches,
        accumulate=len(batches),
    )
    Engine(recipe, plugins=[events], device="cpu").train()

    whole = network(dropout=0)
    loss = summed(whole, points(40)[:]) / 40
    loss.backward()
    torch.optim.SGD(whole.parameters(), 1).step()
    torch.testing.assert_close(model.state_dict(), whole.state_dict())
    assert events.values("loss") == approx([loss.item()])

    exact = network(dropout=0)  # the provisional divisor leaves no trace, not in the last bit
    for batch in batches:
        (summed(exact, batch) / (40 if len(batches) == 1 else 1)).backward()
    for parameter in exact.parameters():
        parameter.grad /= 1 if len(batches) == 1 else 40
    torch.optim.SGD(exact.parameters(), 1).step()
    assert_same_weights(model, exact)


def test_a_short_last_window_weighs_in_full():
    assert descend([2, 4, 6, 10], accumulate=3) == approx([-14])


def test_a_batch_left_out_does_not_dilute_its_window():
    assert descend([0, 6, 0, 2], accumulate=4, step=lambda m, b: m(b) if b else None) == [-4]


@pytest.mark.parametrize(
    "result",
    [lambda loss: None, lambda loss: Mean(loss, 0), lambda loss: Mean(loss * torch.nan, torch.tensor(0))],
)
def test_a_window_with_nothing_in_it_is_neither_an_update_nor_a_skip(result):
    events = Events()
    engine = descent(
        [0, 1],
        [events],
        start=1,
        step=lambda model, batch: model(batch) if batch else result(model(batch)),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.5, weight_decay=1),
    )
    assert engine.train()[0]["train/loss"] == 1
    assert (engine.run.updates, engine.run.skipped, engine.run.global_train_step) == (1, 0, 2)
    assert engine.run.model.weight.item() == 0
    assert dict(events.windows[0].metrics) == {"lr": 0.5} and events.windows[0].skipped is None


def test_a_batch_whose_targets_are_all_padding_spoils_nothing():
    def step(model, batch):
        count = (batch[1] >= 0).sum()
        return Mean(nn.functional.cross_entropy(model(batch[0]), batch[1]) * count, count)  # NaN times 0

    def trained(batches):
        recipe = Recipe(model=network(dropout=0), step=step, train_data=batches, accumulate=2)
        return Engine(recipe, device="cpu").train(), recipe.model

    inputs, labels = points(8)[:]
    history, model = trained([(inputs, torch.full([8], -100)), (inputs, labels)])
    expected_history, expected = trained([(inputs, labels)])
    assert history == expected_history
    assert_same_weights(model, expected)


def test_a_count_is_not_rounded_to_the_dtype_of_the_loss():
    events = Events()
    descend([1], [events], start=512, step=lambda m, b: Mean(m(b).bfloat16(), torch.tensor(1001)))
    assert events.values("loss") == [512 / 1001]


def test_sparse_gradients_are_divided_and_measured():
    norms = []

    class Measure:
        name = "measure"

        @hookimpl
        def grad_transforms(self):
            return [(Stage.CLIP_NORM, lambda step, parameters: norms.append(step.grad_norm()))]

    model = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    recipe = Recipe(
        model=model,
        step=lambda model, batch: Mean(model(batch).sum(), len(batch)),
        optimizer=torch.optim.SGD(model.parameters(), 7),
        train_data=[torch.tensor([0, 0, 2]), torch.tensor([0, 2, 2, 2])],
        accumulate=2,
    )
    Engine(recipe, plugins=[Measure()], device="cpu").train()
    assert model.weight.flatten().tolist() == approx([-3, 0, -4]) and norms == approx([5 / 7])
