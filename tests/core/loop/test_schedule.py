"""Learning rates."""

import math

import pytest
import torch
from pytest import approx
from torch.optim import lr_scheduler

from hookloop import EngineError, PiecewiseLinear
from kit import Events, descend, descent


def rates(gradients, plugins=(), **fields):
    events = Events()
    descend(gradients, [events, *plugins], **fields)
    return events.values("lr")


def test_a_schedule_sees_the_progress_made_before_each_update():
    seen = []

    def schedule(**inputs):
        seen.append(
            tuple(inputs[key] for key in ("epoch", "epoch_continuous", "global_train_step", "updates"))
        )
        return inputs["learning_rate"] / 2

    assert rates([1, math.nan], ["progress"], epochs=2, schedule=schedule) == [0.5] * 4
    assert seen == [(1, 0, 0, 0), (1, 0.5, 1, 1), (1, 1, 2, 1), (2, 1, 2, 1), (2, 1.5, 3, 2), (2, 2, 4, 2)]


def test_each_group_is_scheduled_from_its_own_rate():
    def optimizer(model):
        return torch.optim.SGD([{"params": [model.weight]}, {"params": [torch.zeros(1)], "lr": 3}], 1)

    engine = descent(
        [1, 1], optimizer=optimizer, schedule=lambda learning_rate, updates: learning_rate * updates
    )
    engine.train()
    assert [group["lr"] for group in engine.run.optimizers[0].param_groups] == [2, 6]


def test_a_rate_that_is_a_tensor_is_changed_in_place():
    rate = torch.tensor(1.0)
    fields = {"optimizer": lambda model: torch.optim.SGD(model.parameters(), rate), "on_nonfinite": "ignore"}
    assert rates([1, 1], schedule=lambda learning_rate, updates: learning_rate + updates, **fields) == [1, 2]
    assert rate == 3


def test_piecewise_linear_interpolates_and_stays_level_beyond_its_points():
    schedule = PiecewiseLinear({1.5: 0.5, 0.25: 0, 0.75: 1})
    found = rates([1] * 4, ["progress"], epochs=2, rate=6, schedule=schedule)
    assert found == approx([0, 0, 3, 6, 5, 4, 3, 3])


def test_an_unknown_length_gives_none_and_piecewise_linear_says_what_to_do():
    seen = []

    def schedule(epoch_continuous):
        seen.append(epoch_continuous)
        return 1

    descend([1], ["progress"], train_data=iter([1, 1]), schedule=schedule)
    assert seen == [0, None, None]
    with pytest.raises(EngineError, match=r"length.*unknown.*num_seqs"):
        descend([1], ["progress"], train_data=iter([1, 1]), schedule=PiecewiseLinear({0: 1}))


@pytest.mark.parametrize("plugins", [[], ["bf16"]])
def test_naming_epoch_continuous_without_a_provider_is_refused_before_any_update(plugins):
    engine = descent([1, 1], plugins, schedule=PiecewiseLinear({0: 1}))
    with pytest.raises(EngineError, match=r"epoch_continuous.*progress"):
        engine.train()
    assert engine.run.model.weight.item() == 0


def test_a_schedule_that_takes_everything_needs_no_provider():
    assert rates([1, 1], schedule=lambda **inputs: 1 + inputs["updates"]) == [1, 2]


@pytest.mark.filterwarnings("error")
def test_a_torch_scheduler_counts_applied_updates():
    found = rates([math.inf, 1, 1, math.nan, 1], lr_scheduler=lambda each: lr_scheduler.StepLR(each, 1, 0.5))
    assert found == [1, 1, 0.5, 0.25, 0.25]


def test_a_plateau_is_judged_once_per_evaluation():
    def plateau(optimizer):
        return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)

    found = rates([1] * 4, lr_scheduler=plateau, eval_data={"held": [-torch.ones(1)]}, eval_every=2, epochs=2)
    assert found == [1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"schedule": lambda update: 1}, "did you mean 'updates'"),
        ({"schedule": lambda: None}, "finite rate"),
        ({"schedule": lambda: 1e300}, "at most 3.4e.38"),
        ({"optimizer": lambda model: torch.optim.SGD(model.parameters(), 1e300)}, "at most 3.4e.38"),
        ({"schedule": lambda: -1}, "finite rate"),
        ({"schedule": lambda: math.nan}, "finite rate"),
        ({"schedule": lambda: 1, "lr_scheduler": lr_scheduler.ConstantLR}, "give one of them"),
        ({"lr_scheduler": lambda optimizer: 0.1}, "must return a torch scheduler"),
        ({"lr_scheduler": lr_scheduler.ReduceLROnPlateau}, "needs eval_data"),
    ],
)
def test_a_bad_schedule_is_named(fields, message):
    with pytest.raises(EngineError, match=message):
        descend([1], **fields)


@pytest.mark.parametrize("points", [{}, {0: -1}, {math.nan: 1}])
def test_bad_points_are_refused(points):
    with pytest.raises(EngineError, match="PiecewiseLinear"):
        PiecewiseLinear(points)
