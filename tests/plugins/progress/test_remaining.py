"""The time remaining, against what a made-up clock then shows."""

import logging
import re

import numpy as np
import pytest
from pytest import approx

from hookloop import Engine, Recipe
from hookloop_progress import Progress
from hookloop_progress._cost import Cost
from kit import Events, Interrupt, Slope

LENGTHS = np.linspace(50, 500, 200).astype(int).tolist()


class Shaped(list):
    """Batches that are their own (count, length), and the seconds that each takes."""

    def shapes(self):
        return [batch[:2] for batch in self]


def priced(lengths, prices, factors=None):
    factors = np.ones(len(lengths)) if factors is None else factors
    return Shaped(
        (8, n, float(np.dot(prices, [1, 8 * n, 8 * n * n]) * factor))
        for n, factor in zip(lengths, factors, strict=True)
    )


class Timed(Events):
    """The clock, and the time of each window's end."""

    now = 0.0

    def __init__(self):
        super().__init__()
        self.ends = []

    def __call__(self):
        return self.now

    def train(self, data, *plugins, run_dir=None, **fields):
        def step(model, batch):
            self.now += batch[-1]
            if model.training:
                self.ends.append(self.now)
            return model(1.0)

        recipe = Recipe(model=Slope(), step=step, train_data=data, **fields)
        plugins = [Progress(clock=self, interval=0), self, *plugins]
        Engine(recipe, plugins=plugins, device="cpu", run_dir=run_dir).train()
        return self

    def assert_right(self, windows, rel, size=1):
        for window in windows:
            truth = self.ends[-1] - self.ends[(window + 1) * size - 1]
            assert self.windows[window].metrics["remaining"] == approx(truth, rel=rel), window


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("prices", [(0.05, 1e-3, 0), (1, 1e-4, 0), (0.05, 1e-3, 4e-6), (0, 0, 1e-6)])
def test_a_sorted_epoch_with_a_warm_up_and_one_slow_step(prices, order):
    factors = np.ones(200)
    factors[[0, 1, 19]] = 300, 40, 50
    Timed().train(priced(LENGTHS[::order], prices, factors)).assert_right([20, 21, 50, 150], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
def test_noise_does_not_invent_a_quadratic_term(order):
    """Noise can mislead any fit, so nine estimates in ten must be right, and none far off."""
    errors = []
    for seed in range(10):
        factors = np.random.default_rng(seed).uniform(0.9, 1.1, 200)
        factors[7] = 30
        timed = Timed().train(priced(LENGTHS[::order], (0.05, 1e-3, 0), factors))
        for i in (20, 50, 150):
            errors.append(abs(timed.windows[i].metrics["remaining"] / (timed.ends[-1] - timed.ends[i]) - 1))
    assert np.quantile(errors, 0.9) < 0.1 and max(errors) < 0.25


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
def test_noise_does_not_hide_the_cost_of_attention(order):
    errors = []
    for seed in range(6):
        factors = np.random.default_rng(seed).uniform(0.9, 1.1, 1000)
        timed = Timed().train(priced(np.repeat(LENGTHS, 5).tolist()[::order], (0.05, 0, 4e-6), factors))
        errors.append(abs(timed.windows[100].metrics["remaining"] / (timed.ends[-1] - timed.ends[100]) - 1))
    assert np.median(errors) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
def test_a_drifting_speed_is_not_taken_for_the_cost_of_length(order):
    errors = []
    for seed in range(6):
        random = np.random.default_rng(seed)
        factors = np.exp(random.normal(0, 0.02, 200).cumsum() + random.normal(0, 0.02, 200))
        factors[50:] = factors[49]  # no estimate can foresee more of it
        timed = Timed().train(priced(LENGTHS[::order], (0.05, 1e-3, 0), factors))
        errors.append(abs(timed.windows[50].metrics["remaining"] / (timed.ends[-1] - timed.ends[50]) - 1))
    assert np.median(errors) < 0.1 and max(errors) < 0.25


@pytest.mark.slow
def test_spells_of_slowness_are_not_taken_for_the_cost_of_length():
    """A shared machine: about 15 steps in a row at one speed, then at another."""
    errors = []
    for seed in range(20):
        random = np.random.default_rng(seed)
        spell = (random.random(200) < 1 / 15).cumsum()
        factors = random.choice([0.8, 1, 1.25], 201)[spell] * random.uniform(0.99, 1.01, 200)
        factors[31:] = factors[:31].mean()
        timed = Timed().train(priced(LENGTHS, (0.05, 1e-3, 0), factors))
        errors.append(abs(timed.windows[30].metrics["remaining"] / (timed.ends[-1] - timed.ends[30]) - 1))
    assert np.mean(errors) < 0.2


def test_the_second_epoch_starts_with_what_the_first_has_taught():
    factors = np.random.default_rng(0).uniform(0.9, 1.1, 200)
    timed = Timed().train(priced(LENGTHS, (0.05, 1e-3, 4e-6), factors), epochs=2)
    timed.assert_right([200, 210, 220], rel=0.1)


def test_windows_of_several_batches():
    Timed().train(priced(LENGTHS, (0.05, 1e-3, 0)), accumulate=3).assert_right([7, 30], rel=0.01, size=3)


def test_after_a_resume_the_shapes_go_on_where_they_were(tmp_path):
    """The lengths turn at the stop. If they went on rising evenly, shapes from any offset would fit."""
    data = priced(LENGTHS[:120] + LENGTHS[120:][::-1], (0.05, 1e-3, 0))
    Timed().train(data, Interrupt(120), run_dir=tmp_path)
    Timed().train(data, run_dir=tmp_path).assert_right([10, 40], rel=0.01)


def test_stalls_that_recur_count():
    Timed().train([(1 if i % 5 else 11,) for i in range(400)]).assert_right([100, 200], rel=0.1)


def test_it_follows_a_change_of_speed():
    Timed().train([(1,)] * 60 + [(2,)] * 340).assert_right([250], rel=0.02)


def test_a_stream_goes_by_its_sequences():
    class Batch(dict):
        def __missing__(self, key):
            return 2

    Timed().train(Batch(seq_idx=4 * i + 3, num_seqs=200) for i in range(50)).assert_right([5, 30], rel=1e-6)


@pytest.mark.parametrize("shapes", [lambda: 1 / 0, lambda: [1, 2], lambda: [(1, 1)] * 3, lambda: None, list])
def test_shapes_that_are_no_use_leave_the_count_of_batches(shapes):
    data = Shaped([(1,)] * 20)
    data.shapes = shapes
    Timed().train(data).assert_right([10], rel=1e-6)


def test_a_stream_that_outlasts_its_shapes_costs_a_warning(caplog):
    class Stream:
        def __iter__(self):
            return iter([(1,)] * 20)

        def shapes(self):
            return [(1, 1)] * 3

    windows = Timed().train(Stream()).windows
    assert [window.metrics["remaining"] for window in windows[3:]] == [0] * 17
    assert "more batches than its length of 3" in caplog.text


def test_shapes_as_a_property_that_fails_cost_a_warning(caplog):
    class Failing(list):
        shapes = property(lambda self: 1 / 0)

    Timed().train(Failing([(1,)] * 20)).assert_right([10], rel=1e-6)
    assert "shapes() failed with ZeroDivisionError" in caplog.text


def test_a_clock_that_stands_still_gives_no_estimate():
    assert "remaining" not in Timed().train(priced(LENGTHS[:9], (0, 0, 0))).windows[5].metrics


@pytest.mark.parametrize(
    "fields",
    [
        {"epochs": 3},
        {"epochs": 4, "accumulate": 3, "eval_every": 5},
        {"epochs": 3, "eval_every": 10},
        {"max_updates": 50},
        {"epochs": 9, "max_updates": 19, "accumulate": 3, "eval_every": 4},
        {"epochs": 2, "max_updates": 1000},
    ],
)
def test_the_whole_run_includes_evaluation_and_ends_at_max_updates(fields, caplog):
    caplog.set_level(logging.INFO, "hookloop")
    timed = Timed().train([(10,)] * 20, eval_data={"a": [(40,)] * 2, "b": [(70,)]}, **fields)
    found = re.findall(
        r"^epoch 2\S*: step (\d+),.* run remaining (\d+):(\d+):(\d+)", "\n".join(caplog.messages), re.M
    )
    assert found
    for step, hours, minutes, seconds in np.array(found, int):
        assert 3600 * hours + 60 * minutes + seconds == approx(timed.now - timed.ends[step - 1], abs=1), step


def test_the_first_estimate_of_the_whole_run_includes_the_epoch(caplog):
    caplog.set_level(logging.INFO, "hookloop")
    Timed().train([(1,)] * 20, epochs=2)
    assert "remaining 0:00:18, run remaining 0:00:38" in next(x for x in caplog.messages if "remaining" in x)


def test_max_updates_ends_the_epoch_early():
    Timed().train([(1,)] * 100, max_updates=30).assert_right([9], rel=1e-6)


@pytest.mark.parametrize("data", [lambda: iter([(1,)] * 50), lambda: [(1,)]])
def test_the_whole_run_is_known_for_a_stream_and_for_epochs_of_one_batch(data, caplog):
    caplog.set_level(logging.INFO, "hookloop")
    Timed().train(data(), max_updates=12)
    assert any("step 5," in line and "run remaining 0:00:07" in line for line in caplog.messages)


def test_memory_and_fits_hardly_grow_with_the_steps(monkeypatch):
    cost, fits = Cost(), []
    monkeypatch.setattr(cost, "_fit", lambda: fits.append(len(cost._marks)))
    for step in range(100_000):
        cost.observe(step, step + 1, 2e-4)
    assert max(fits) <= 64 and len(fits) < 100
