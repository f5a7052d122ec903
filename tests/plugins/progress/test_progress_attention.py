"""The time remaining for real models with attention, on a clock that charges for their multiplications."""

import numpy as np
import pytest
import torch
from pytest import approx
from torch import nn

from hookloop import Engine, Recipe, hookimpl
from hookloop.data import Batches
from hookloop_progress import Progress, _attention, _cost
from kit import Events, Interrupt, assert_same_weights, descend

WIDTH = 16
GROWTH = 1 / (6 * WIDTH)  # of a transformer layer


def layer(dropout=0.0):
    return nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, dropout, batch_first=True)


def data(order="sorted", count=200):
    items = [{"x": np.ones((length, WIDTH), np.float32)} for length in np.linspace(8, 160, count, dtype=int)]
    return Batches(items, max_seqs=1, order=order)


def whole(model, batch):
    return model(batch["x"]).square().mean()


def in_chunks(model, batch):
    x = batch["x"][:, : batch["x"].shape[1] // 8 * 8]
    return model(x.reshape(-1, 8, WIDTH)).square().mean()


def after_a_prefix(model, batch):
    return model(nn.functional.pad(batch["x"], (0, 0, 200, 0))).square().mean()


def train(*plugins, step=whole, run_dir=None, **fields):
    recipe = Recipe(**{"model": layer(), "step": step, "train_data": data()} | fields)
    Engine(recipe, plugins=plugins, device="cpu", run_dir=run_dir).train()
    return recipe.model


def errors(seed, windows, growth=GROWTH, loss=whole):
    """Each step's time has noise of 10%."""
    random, ends, events = np.random.default_rng(seed), [0.0], Events()

    def step(model, batch):
        length = batch["x"].shape[1]
        ends.append(ends[-1] + (2 + length * (1 + length * growth)) * random.uniform(0.9, 1.1))
        return loss(model, batch)

    train(Progress(clock=lambda: ends[-1]), events, step=step)
    return [abs(events.windows[i].metrics["remaining"] / (ends[-1] - ends[i + 1]) - 1) for i in windows]


@pytest.fixture
def guesses(monkeypatch):
    """The first guess that each fit was given."""
    seen, fit = [], _cost.fit_prices
    monkeypatch.setattr(_cost, "fit_prices", lambda *args: seen.append(args[-1]) or fit(*args))
    return seen


def test_attention_is_foreseen_while_the_timings_cannot_show_it():
    found = [errors(seed, [20]) for seed in range(8)]
    assert np.median(found) < 0.1 and np.max(found) < 0.2


def test_the_timings_overrule_a_wrong_guess():
    assert max(errors(0, [100, 150], growth=0)) < 0.1


def test_attention_in_chunks_is_not_taken_to_grow():
    assert max(errors(0, [20], growth=0, loss=in_chunks)) < 0.15


@pytest.mark.parametrize("order", ["sorted", "sorted_reverse"])
@pytest.mark.parametrize(
    ("step", "guess"), [(whole, approx(GROWTH)), (in_chunks, None), (after_a_prefix, None)]
)
def test_the_guess_stands_only_if_it_holds_at_other_lengths(step, guess, order, guesses):
    train(Progress(), step=step, train_data=data(order, 20))
    assert guesses[-1] == guess


def test_the_guess_is_there_after_a_resume_and_in_evaluation(tmp_path, guesses):
    train(Progress(), Interrupt(190), run_dir=tmp_path, eval_data=data(count=20))
    guesses.clear()
    train(Progress(), run_dir=tmp_path, eval_data=data(count=20))
    assert guesses and guesses == approx([GROWTH] * len(guesses))


@pytest.mark.parametrize(("model", "most"), [(layer, 8), (lambda: nn.Linear(WIDTH, 1), 1)])
def test_few_graphs_are_read(model, most, monkeypatch):
    reads, read = [], _attention.attention_ratio
    monkeypatch.setattr(_attention, "attention_ratio", lambda *args: reads.append(1) or read(*args))
    train(Progress(), model=model(), train_data=data(count=40), epochs=2)
    assert 0 < len(reads) <= most


def test_a_graph_that_cannot_be_read_leaves_the_timings(monkeypatch):
    monkeypatch.setattr(_attention, "attention_ratio", lambda loss, model: loss.no_such_thing)
    assert max(errors(0, [150])) < 0.1


def test_reading_the_graph_changes_no_weight():
    models = []
    for plugins in [], [Progress()]:
        torch.manual_seed(0)
        models.append(train(*plugins, model=layer(dropout=0.1), train_data=data(count=5)))
    assert_same_weights(*models)


def test_data_without_shapes_leaves_backward_unwrapped():
    recipes = [Recipe(model=layer(), step=whole, train_data=each) for each in ([], data(count=2))]
    engines = [Engine(recipe, plugins=[Progress()], device="cpu") for recipe in recipes]
    assert [engine._plugins.backward is None for engine in engines] == [True, False]


def test_a_subclass_keeps_its_own_backward():
    class Doubling(Progress):
        @hookimpl
        def backward(self, loss):
            (2 * loss).backward()

    assert descend([1.0], [Doubling()]) == [-2.0]


def test_a_subclass_may_leave_training_untracked():
    class Silent(Progress):
        @hookimpl
        def setup(self, run):
            if self.interval:
                super().setup(run)
            run.decline(self.pre_step)
            run.decline(self.report)

    for interval in 0, 1:
        train(Silent(interval=interval), events := Events(), train_data=data(count=3))
        assert len(events.windows) == 3


def test_shapes_as_a_property_that_fails_cost_a_warning(caplog):
    class Failing(list):
        shapes = property(lambda self: 1 / 0)

    train(Progress(), train_data=Failing(data(count=3)))
    assert "shapes() failed with ZeroDivisionError" in caplog.text
