"""A bad batch changes nothing, and explains itself."""

import math

import pytest
import torch
from pytest import approx
from torch import nn

from hookloop import Engine, EngineError, Recipe
from hookloop_amp import Amp
from hookloop_gradclip import GradClip
from kit import Events, assert_same_weights, cross_entropy, descend, descent, network, points


class Averaging(nn.Module):
    """Running statistics, kept in each of the ways that people write them."""

    def __init__(self):
        super().__init__()
        for name in "in_place", "through_data", "replaced", "constant":
            self.register_buffer(name, torch.zeros(()))

    def forward(self, x):
        mean = x.detach().mean()
        self.in_place.lerp_(mean, 0.1)
        self.through_data.data.lerp_(mean, 0.1)
        self.replaced = self.replaced.lerp(mean, 0.1)
        return x + self.constant


@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_batch_might_as_well_not_have_come(place, value):
    def trained(batches):
        model = nn.Sequential(Averaging(), network(dropout=0, batch_norm=True))
        engine = Engine(Recipe(model=model, step=cross_entropy, train_data=batches), device="cpu")
        return engine.train(), engine.state_dict()

    good = [points()[start : start + 8] for start in (0, 8, 16)]
    bad = (torch.full([8, 5], value), good[0][1])
    history, state = trained([*good[:place], bad, *good[place:]])
    expected_history, expected = trained(good)
    assert history == [expected_history[0] | {"skipped": 1}] and state["counters"]["skipped"] == 1
    assert_same_weights(state["model"], expected["model"])
    torch.testing.assert_close(
        state["optimizers"][0]["state"], expected["optimizers"][0]["state"], rtol=0, atol=0
    )


@pytest.mark.parametrize("gradients", [[math.nan, 1, 1, math.nan], [0] * 5 + [1] * 100 + [math.nan]])
def test_a_buffer_that_seemed_constant_at_first_loses_only_the_bad_batch(gradients):
    def step(model, batch):
        model.total.data.add_(batch.sum())
        return model(batch)

    engine = descent(gradients, step=step)
    engine.run.model.register_buffer("total", torch.zeros(()))
    engine.train()
    assert engine.run.model.total == gradients.count(1)


def test_the_warning_names_the_step_and_the_batch_that_was_not_finite(caplog):
    data = [{"x": x, "seq_tag": [f"{n}%s"]} for n, x in enumerate([1, 1, math.nan, 1])]
    descend([1], train_data=data, step=lambda model, batch: model(batch["x"]), accumulate=2)
    assert caplog.messages == ["non-finite loss in epoch 1, step 4, batch 3, seq_tag ['2%s']: update skipped"]


def test_a_finite_loss_with_a_bad_gradient_is_skipped():
    events = Events()
    assert descend([1], [events, GradClip(value=1)], step=lambda model, batch: model(batch).sqrt()) == [0]
    assert events.windows[0].skipped == "non-finite gradient"


def test_a_huge_gradient_is_not_mistaken_for_an_infinite_one():
    assert descend([(3e30, 4e30)], [GradClip(norm=1)]) == approx([-0.6, -0.8])


def test_ignore_checks_nothing():
    assert math.isnan(descend([math.nan], on_nonfinite="ignore")[0])


def test_a_scalers_overflow_does_not_stop_a_strict_run():
    engine = descent([4, 4, 4], [Amp(dtype="float32", scaler=True, init_scale=2.0**127)], on_nonfinite="stop")
    engine.train()
    assert (engine.run.skipped, engine.run.model.weight.item()) == (2, -4)


def test_the_25th_skip_in_a_row_stops_the_run():
    assert descend(([math.nan] * 24 + [1]) * 2) == [-2]
    with pytest.raises(EngineError, match=r"25 updates in a row.*step 26"):
        descend([1] + [math.nan] * 25)


def test_a_search_that_diverges_is_undone():
    def step(model, batch):
        return model(batch) if model.weight == 1 else model(batch) * math.nan

    engine = descent([1], start=1, step=step, optimizer=lambda model: torch.optim.LBFGS(model.parameters()))
    engine.train()
    assert (engine.run.model.weight.item(), engine.run.skipped) == (1, 1) and not engine.run.optimizers[
        0
    ].state


class Logarithm(nn.Module):
    def forward(self, x):
        return x.log()


def test_stopping_saves_the_batch_and_names_the_module(tmp_path):
    model = nn.Sequential(
        nn.Dropout(0.02), nn.Sequential(Logarithm()), nn.Linear(1, 1)
    )  # only a dropped 1 is bad
    data = [{"x": torch.ones(1), "seq_tag": [f"s{n}"]} for n in range(1000)]
    recipe = Recipe(model=model, step=lambda m, b: m(b["x"]).sum(), train_data=data, on_nonfinite="stop")
    engine = Engine(recipe, device="cpu", run_dir=tmp_path)
    with pytest.raises(
        EngineError, match=r"first module whose output is not finite is '1.0' \(Logarithm\)"
    ) as caught:
        engine.train()
    (path,) = tmp_path.glob("nonfinite-*.pt")
    saved = torch.load(path, weights_only=True)
    assert str(path) in str(caught.value) and saved["batches"] == [data[engine.run.updates]]
    assert_same_weights(saved["model"], model)


@pytest.mark.parametrize(
    ("gradient", "step", "finding"),
    [
        (math.inf, lambda m, b: m(b), "batch itself has non-finite values"),
        (1, lambda m, b: m(b).log(), "step function's own arithmetic"),
        (1, lambda m, b: m(b).sqrt(), "backward spoils the gradient of 'weight'"),
    ],
)
def test_stopping_says_where_else_to_look(gradient, step, finding):
    with pytest.raises(EngineError, match=finding):
        descend([gradient], step=step, on_nonfinite="stop")


def test_evaluation_does_not_hide_a_non_finite_loss(caplog):
    assert math.isnan(descent([1]).evaluate([1, math.nan])["loss"]) and "no finite loss" in caplog.text
